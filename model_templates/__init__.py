"""Ready curves, each written as a user of pmnlme would write it."""

from model_templates.growth import logistic
from model_templates.pharmacokinetics import one_compartment_oral

__all__ = ["logistic", "one_compartment_oral"]
