"""Fit, sample, save, load and plot, to show that the lowest declared versions can."""

from pathlib import Path
from tempfile import TemporaryDirectory

import arviz as az
import numpy as np
import pandas as pd

import pmnlme as nl
from model_templates import one_compartment_oral

table = nl.load_data("theophylline").query("Time > 0")
data = nl.Data(table, subject="Subject", time="Time", response="conc", dose="Dose")
model = nl.Model(one_compartment_oral, data)
brief = {"draws": 200, "tune": 200, "chains": 2, "random_seed": 1}
fit = nl.fit(model, random_seed=1)
posteriors = [nl.sample(model, target_accept=0.9, **brief)]  # a setting of NUTS calls for nutpie
posteriors += [
    nl.sample(each, **brief) for each in (model, model.replace(candidates={"V": ["Wt"]}))
]
assert fit.converged and posteriors[0]["posterior"].attrs["inference_library"] == "nutpie"

with TemporaryDirectory() as folder:
    for result in (fit, *posteriors):
        nl.save(result, Path(folder, "result.nc"))
        loaded = nl.load(Path(folder, "result.nc"), one_compartment_oral)
        pd.testing.assert_frame_equal(nl.summary(loaded), nl.summary(result))
        clearance = [nl.summary(each).loc["CL", "estimate"] for each in (loaded, fit)]
        np.testing.assert_allclose(*clearance, rtol=0.1)
        nl.plot_vpc(loaded).savefig(Path(folder, "vpc.png"))

part = loaded.sel(chain=[1], draw=slice(50, None))
print(az.summary(part, kind="stats"), nl.inclusion_groups(part), nl.predict(part, times=[2]))
