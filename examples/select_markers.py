"""Find the markers that shift leaf senescence, in a simulated wheat trial.

220 varieties are scored on 18 days and typed at 1,119 linked markers. Three markers act on the
day by which half of the leaf has senesced.
"""

import numpy as np
import pandas as pd

import pmnlme as nl
from model_templates import logistic


def simulate_trial(seed=1, varieties=220, count=1119, effects=(1.6, -1.4, 1.2)):
    """The scores, the 0/1 markers and the names of the true ones."""
    rng = np.random.default_rng(seed)
    # Each marker copies its neighbour's random draw in most varieties, which links them.
    genotypes, draw = np.empty((count, varieties), dtype=np.int8), rng.random(varieties)
    for at, frequency in enumerate(rng.uniform(0.25, 0.5, count)):
        draw = np.where(rng.random(varieties) < 0.7, draw, rng.random(varieties))
        genotypes[at] = draw < frequency
    names = [f"V{at:03}" for at in range(varieties)]
    markers = pd.DataFrame(genotypes.T, names, [f"snp{at:04}" for at in range(count)])
    true = sorted(rng.choice(markers.columns, len(effects), replace=False))

    midpoint = 16 + markers[true].to_numpy() @ effects + rng.normal(0, 1, varieties)
    scale, days = rng.normal(2.7, 0.4, varieties), np.arange(0, 36, 2)
    senescence = 100 / (1 + np.exp(-(days - midpoint[:, None]) / scale[:, None]))
    scores = pd.DataFrame(
        {
            "variety": np.repeat(names, len(days)),
            "day": np.tile(days, varieties),
            "senescence": senescence.ravel() + rng.normal(0, 4, senescence.size),
        }
    )
    return scores, markers, true


def trial_model(scores, markers):
    data = nl.Data(scores, subject="variety", time="day", response="senescence", covariates=markers)
    curve = logistic.replace(asymptote=100, midpoint=nl.Param(), scale=nl.Param())
    return nl.Model(curve, data, candidates={"midpoint": markers.columns})


if __name__ == "__main__":
    scores, markers, true = simulate_trial()
    selection = nl.select(trial_model(scores, markers), random_seed=1)
    print(nl.summary(selection).round(3))
    print("\nchosen:", *selection.selected["midpoint"], "\ntrue:  ", *true)
    nl.plot_selection(selection).savefig("selection_path.png")
    print("\nThe path is in selection_path.png")
