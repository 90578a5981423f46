"""Nonlinear mixed-effects models on PyMC, with covariate selection among thousands."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pmnlme.bayes.verbs import sample, to_pymc
from pmnlme.curves.dosing import Doses
from pmnlme.curves.ode import ode_template
from pmnlme.curves.params import Param
from pmnlme.curves.template import Template, template
from pmnlme.data.examples import load_data
from pmnlme.data.genotype_files import read_plink, read_vcf
from pmnlme.data.genotype_tables import read_genotypes, read_hapmap
from pmnlme.data.genotypes import Genotypes
from pmnlme.data.relatedness import kinship, principal_components
from pmnlme.data.table import Data
from pmnlme.likelihood.bootstrap import Bootstrap, bootstrap
from pmnlme.likelihood.fit import fit
from pmnlme.likelihood.result import Convergence, Fit
from pmnlme.model.levels import Level
from pmnlme.model.model import Model
from pmnlme.observations.custom import Observation
from pmnlme.observations.event import Event
from pmnlme.observations.gaussian import Gaussian
from pmnlme.observations.ordinal import Ordinal
from pmnlme.report.cross_validation import loo
from pmnlme.report.exposure import exposure
from pmnlme.report.level_tables import group_effects, variance_shares
from pmnlme.report.loci import loci, scores
from pmnlme.report.prediction import predict, simulate
from pmnlme.report.tables import (
    commonest_supports,
    inclusion_groups,
    inclusion_probabilities,
    summary,
)
from pmnlme.selection.comparison import compare, random_effect_test
from pmnlme.selection.result import Selection
from pmnlme.selection.scan import scan
from pmnlme.selection.select import select
from pmnlme.selection.stepwise import stepwise

if TYPE_CHECKING:
    from pmnlme.bayes.sampler.spike_slab_step import SpikeSlabStep
    from pmnlme.report.checks import residuals
    from pmnlme.report.plots.convergence import plot_convergence
    from pmnlme.report.plots.diagnostics import plot_diagnostics
    from pmnlme.report.plots.effects import plot_effects
    from pmnlme.report.plots.genome import plot_inclusion, plot_manhattan, plot_qq
    from pmnlme.report.plots.locus import plot_locus
    from pmnlme.report.plots.prior import plot_prior
    from pmnlme.report.plots.profiles import plot_data, plot_fit
    from pmnlme.report.plots.selection import plot_compare, plot_selection
    from pmnlme.report.plots.vpc import plot_vpc
    from pmnlme.storage.files import load, save

# These need PyMC, ArviZ or xarray, which are slow to import, so they load on first use.
_LAZY = {
    "bayes.sampler.spike_slab_step": ("SpikeSlabStep",),
    "report.checks": ("residuals",),
    "report.plots.convergence": ("plot_convergence",),
    "report.plots.diagnostics": ("plot_diagnostics",),
    "report.plots.effects": ("plot_effects",),
    "report.plots.vpc": ("plot_vpc",),
    "report.plots.genome": ("plot_inclusion", "plot_manhattan", "plot_qq"),
    "report.plots.locus": ("plot_locus",),
    "report.plots.prior": ("plot_prior",),
    "report.plots.profiles": ("plot_data", "plot_fit"),
    "report.plots.selection": ("plot_compare", "plot_selection"),
    "storage.files": ("load", "save"),
}

__all__ = [
    "Bootstrap",
    "Convergence",
    "Data",
    "Doses",
    "Event",
    "Fit",
    "Gaussian",
    "Genotypes",
    "Level",
    "Model",
    "Observation",
    "Ordinal",
    "Param",
    "Selection",
    "SpikeSlabStep",
    "Template",
    "bootstrap",
    "commonest_supports",
    "compare",
    "exposure",
    "fit",
    "group_effects",
    "inclusion_groups",
    "inclusion_probabilities",
    "kinship",
    "load",
    "load_data",
    "loci",
    "loo",
    "ode_template",
    "plot_compare",
    "plot_convergence",
    "plot_data",
    "plot_diagnostics",
    "plot_effects",
    "plot_fit",
    "plot_inclusion",
    "plot_locus",
    "plot_manhattan",
    "plot_prior",
    "plot_qq",
    "plot_selection",
    "plot_vpc",
    "predict",
    "principal_components",
    "random_effect_test",
    "read_genotypes",
    "read_hapmap",
    "read_plink",
    "read_vcf",
    "residuals",
    "sample",
    "save",
    "scan",
    "scores",
    "select",
    "simulate",
    "stepwise",
    "summary",
    "template",
    "to_pymc",
    "variance_shares",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"pmnlme.{module}"), name)
    raise AttributeError(f"module 'pmnlme' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
