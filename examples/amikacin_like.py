"""Choose covariates and random effects together, in a simulated infusion study.

The study is shaped like that of amikacin by Burdet et al. (2015): 53 patients, 247 samples and 12
covariates. None of its data are used; every value here is simulated.
"""

import numpy as np
import pandas as pd

import pmnlme as nl
from model_templates import two_compartment_iv

CANDIDATES = [
    *("log(CRCL/80)", "log(WT/75)", "AGE", "SEX", "HEIGHT", "SAPS", "SOFA"),
    *("ALBUMIN", "BILIRUBIN", "PAO2_FIO2", "SHOCK", "OEDEMA"),
]
TRUE_COVARIATES = {"CL": ["log(CRCL/80)"], "V1": ["log(WT/75)"]}
TRUE_CURVE = two_compartment_iv.replace(Q=nl.Param(None, "log", random=False))
TRUE_VALUES = {
    **{"CL": 4.3, "V1": 16, "Q": 12, "V2": 21, "sigma_add": 0.2, "sigma_prop": 0.1},
    **{"beta[CL, log(CRCL/80)]": 0.7, "beta[V1, log(WT/75)]": 0.9},
    **{"omega[CL]": 0.3, "omega[V1]": 0.22, "omega[V2]": 0.45},
}


def simulate_study(seed=1, count=53, samples=247):
    """Event records: one half-hour infusion and four or five samples for each patient."""
    rng = np.random.default_rng(seed)
    patients = pd.DataFrame(
        {
            "ID": np.arange(1, count + 1),
            "CRCL": rng.lognormal(np.log(80), 0.5, count).round(),
            "WT": rng.lognormal(np.log(75), 0.22, count).round(),
            "AGE": rng.integers(25, 85, count),
            "SEX": rng.choice(["F", "M"], count),
            "HEIGHT": rng.normal(170, 9, count).round(),
            "SAPS": rng.integers(20, 80, count),
            "SOFA": rng.integers(2, 17, count),
            "ALBUMIN": rng.normal(22, 5, count).round(),
            "BILIRUBIN": rng.lognormal(2.6, 0.6, count).round(),
            "PAO2_FIO2": rng.normal(190, 50, count).round(),
            "SHOCK": rng.integers(0, 2, count),
            "OEDEMA": rng.integers(0, 2, count),
        }
    )
    doses = patients.assign(TIME=0.0, AMT=20 * patients["WT"], DUR=0.5)
    taken = patients.merge(pd.DataFrame({"TIME": [0.5, 1, 3, 8, 24]}), how="cross").sample(
        samples, random_state=rng
    )
    taken = taken.assign(TIME=(taken["TIME"] * rng.uniform(1, 1.2, samples)).round(2), DV=1.0)
    design = nl.Data.from_nonmem(
        pd.concat([doses, taken], ignore_index=True).sort_values(["ID", "TIME"])
    )
    return nl.simulate(true_model(design), params=TRUE_VALUES, random_seed=rng).drop(
        columns="replicate"
    )


def true_model(data):
    return nl.Model(TRUE_CURVE, data, covariates=TRUE_COVARIATES, residual="combined")


def search_model(data):
    candidates = dict.fromkeys(two_compartment_iv.params, CANDIDATES)
    return nl.Model(two_compartment_iv, data, candidates=candidates, residual="combined")


if __name__ == "__main__":
    data = nl.Data.from_nonmem(simulate_study())
    print(nl.stepwise(search_model(data), random_seed=1))
    print(f"\nThe true model has bic_hybrid {nl.fit(true_model(data)).criteria['bic_hybrid']:.2f}")
