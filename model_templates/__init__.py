"""Ready curves, each written as a user of pmnlme would write it."""

from model_templates.dose_response import emax, sigmoid_emax
from model_templates.growth import (
    asymptotic,
    biexponential,
    four_parameter_logistic,
    gompertz,
    logistic,
)
from model_templates.pharmacokinetics import (
    michaelis_menten,
    one_compartment_iv,
    one_compartment_oral,
    two_compartment_iv,
    two_compartment_oral,
)

__all__ = [
    "asymptotic",
    "biexponential",
    "emax",
    "four_parameter_logistic",
    "gompertz",
    "logistic",
    "michaelis_menten",
    "one_compartment_iv",
    "one_compartment_oral",
    "sigmoid_emax",
    "two_compartment_iv",
    "two_compartment_oral",
]
