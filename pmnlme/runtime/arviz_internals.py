"""All that pmnlme uses of ArviZ beyond its public interface. Importing this imports arviz-stats."""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from arviz_base import convert_to_dataset, extract, utils


@cache
def leave_out_unless_named(mark: str) -> None:
    """Make ArviZ's summaries and plots skip the variables with this attribute, unless named.

    PyMC needs every variable in the posterior group, where ArviZ shows them all. It has no setting
    for that, so the two functions through which those pick their variables are wrapped. Other data
    pass as they are, and ``az.extract`` still gives everything.
    """
    resolve = utils._var_names

    def shown(var_names: Any, data: Any) -> Any:
        variables = getattr(data, "data_vars", {})
        unmarked = [name for name, each in variables.items() if mark not in each.attrs]
        return unmarked if var_names is None and 0 < len(unmarked) < len(variables) else var_names

    def for_tables(
        data: Any, *, var_names: Any = None, group: str = "posterior", **options: Any
    ) -> Any:
        names = shown(var_names, convert_to_dataset(data, group=group))
        return extract(data, var_names=names, group=group, **options)

    def for_plots(var_names: Any, data: Any, *args: Any, **options: Any) -> Any:
        return resolve(shown(var_names, data), data, *args, **options)

    for name in ("summary", "psense"):
        vars(import_module(f"arviz_stats.{name}"))["extract"] = for_tables
    # The plots are slow to import. If that is yet to come, they take the wrapper from its source.
    vars(sys.modules.get("arviz_plots.plots.utils", utils))["_var_names"] = for_plots
