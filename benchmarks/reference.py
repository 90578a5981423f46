"""Models of real and published data, with their maxima found by independent quadrature.

The wheat data of Naveau et al., the rice data of Campbell et al., the examples of the R packages
saemvs and nlmixr2data, and a simulated oral study are not part of this project. They are read from
`FOLDER`.
"""

import os
from pathlib import Path

import pandas as pd
import pytensor.tensor as pt

import model_templates as templates
import pmnlme as nl
from benchmarks.designs import oral_model

FOLDER = Path(
    os.environ.get("PMNLME_REFERENCE_DATA", Path(__file__).parents[2] / "shared" / "data")
)
COMPONENTS = [f"pc{at}" for at in range(1, 6)]
COMMON = nl.Param(None, "log", random=False)


def theophylline(template=templates.one_compartment_oral, limit=None, **options):
    table, names = nl.load_data("theophylline").query("Time > 0"), {}
    if limit:
        table, names = (
            table.assign(low=table["conc"] < limit, conc=table["conc"].clip(lower=limit)),
            {"censored": "low"},
        )
    return nl.Model(
        template,
        nl.Data(table, subject="Subject", time="Time", response="conc", dose="Dose", **names),
        **options,
    )


def orange():
    data = nl.Data(nl.load_data("orange"), subject="Tree", time="age", response="circumference")
    common = nl.Param(random=False)
    return nl.Model(
        templates.logistic.replace(asymptote=nl.Param(), midpoint=common, scale=common), data
    )


def soybean(template=templates.logistic, **options):
    data = nl.Data(nl.load_data("soybean"), subject="Plot", time="Time", response="weight")
    return nl.Model(template, data, **{"residual": "proportional"} | options)


def soybean_search():
    return soybean(candidates=dict.fromkeys(templates.logistic.params, ("Variety", "C(Year)")))


def phenobarbital(**options):
    return nl.Model(
        templates.one_compartment_iv, nl.Data.from_nonmem(nl.load_data("phenobarbital")), **options
    )


def wheat(*markers):
    tables = [
        pd.read_csv(FOLDER / f"wheat_{name}.csv")
        for name in ("senescence", "structure", "chr6A_markers")
    ]
    data = nl.Data(
        tables[0], subject="variety", time="day", response="senescence", covariates=tables[1:]
    )
    curve = templates.logistic.replace(asymptote=100, midpoint=nl.Param(), scale=nl.Param())
    candidates = None if markers else {"midpoint": tables[2].columns[1:]}
    return nl.Model(
        curve, data, covariates={"midpoint": [*COMPONENTS, *markers]}, candidates=candidates
    )


def wheat_with_kinship():
    markers = pd.read_csv(FOLDER / "wheat_chr6A_markers.csv", index_col="variety")
    level = nl.Level("variety", ["midpoint"], kinship=nl.kinship(markers))
    return wheat().replace(covariates=None, candidates=None, levels=[level])


def autocorrelated_soybean():
    residual = nl.Gaussian("lognormal", autocorrelated=True)
    return soybean(templates.logistic.replace(scale=COMMON), residual=residual)


@nl.template(
    size=nl.Param(100, "log"), rate=nl.Param(0.2, "log"), slow=nl.Param(0.03, "log", random=False)
)
def slowing_growth(day, size, rate, slow):
    return size * pt.exp(rate / slow * (1 - pt.exp(-slow * (day - 10))))


ACCESSIONS = (nl.Level("accession", ["size", "rate"]),)


def rice(table=None, markers=None, levels=ACCESSIONS, **options):
    table = pd.read_csv(FOLDER / "rice_growth.csv") if table is None else table
    tables = None if markers is None else {"accession": markers}
    data = nl.Data(table, subject="plant", time="day", response="area", covariates=tables)
    terms = dict.fromkeys(["size", "rate"], ("experiment",))
    return nl.Model(
        slowing_growth, data, covariates=terms, residual="lognormal", levels=levels, **options
    )


@nl.template(a=nl.Param(1000), b=nl.Param(150), c=nl.Param(450))
def step(time, a, b, c):
    return b + a * pt.sigmoid(time - c)


def step_curve():
    covariates = pd.read_csv(FOLDER / "step_curve_covariates.csv")
    data = nl.Data(
        pd.read_csv(FOLDER / "step_curve.csv"),
        subject="id",
        time="time",
        response="y",
        covariates=covariates,
    )
    return nl.Model(step, data, candidates=dict.fromkeys("ac", covariates.columns.drop("id")))


def infusion(template=templates.two_compartment_iv):
    return nl.Model(
        template, nl.Data.from_nonmem(FOLDER / "infusion_2cpt.csv"), residual="proportional"
    )


def michaelis_menten():
    return nl.Model(
        templates.michaelis_menten,
        nl.Data.from_nonmem(FOLDER / "bolus_michaelis_menten.csv"),
        residual="proportional",
    )


def oral_1000():
    return oral_model(pd.read_csv(FOLDER / "oral_1000.csv"))


BOTH = ["Variety", "C(Year)"]
# name: (the model, its maximum log-likelihood)
MAXIMA = {
    "theophylline": (theophylline, -172.392),
    "theophylline, proportional": (lambda: theophylline(residual="proportional"), -176.392),
    "theophylline, combined": (lambda: theophylline(residual="combined"), -170.706),
    "theophylline, weight on V": (
        lambda: theophylline(
            templates.one_compartment_oral.replace(ka=COMMON),
            residual="proportional",
            covariates={"V": ["Wt - 70"]},
        ),
        -204.621,
    ),
    "theophylline, censored": (lambda: theophylline(limit=2), -165.900),
    "orange": (orange, -131.572),
    "soybean": (soybean, -371.783),
    "soybean, covariates": (
        lambda: soybean(
            templates.logistic.replace(midpoint=COMMON, scale=COMMON),
            covariates={"asymptote": BOTH, "midpoint": ["C(Year)"], "scale": BOTH},
        ),
        -309.737,
    ),
    "phenobarbital": (phenobarbital, -504.127),
    "phenobarbital, weight": (
        lambda: phenobarbital(covariates=dict.fromkeys(["V", "CL"], ("log(WT)",))),
        -437.840,
    ),
    "wheat": (wheat, -11646.50),
    "wheat, the authors' marker": (lambda: wheat("cfn2905337"), -11639.80),
    "wheat, a rare marker": (lambda: wheat("cfn0321327"), -11620.22),
    "wheat, two rare markers": (lambda: wheat("cfn0321327", "cfn0825747"), -11609.81),
    "wheat, two markers": (lambda: wheat("cfn2854038", "cfn2854899"), -11613.29),
}
# The same, with how far below and above a fit may end. The last climb may have stopped short.
LEVEL_MAXIMA = {
    "rice": (rice, -95258.46, 0.2, 0.2),
    "wheat, kinship": (wheat_with_kinship, -11628.54, 0.2, 0.2),
    "soybean, autocorrelated": (autocorrelated_soybean, -361.78, 0.3, 0.7),
}
