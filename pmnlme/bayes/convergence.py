"""Whether the chains of a posterior have converged, judged on the rows of `summary`."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from pmnlme.bayes.posterior import rows_of_summary
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

if TYPE_CHECKING:
    from xarray import DataTree

# The limits of Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021).
R_HAT, EFFECTIVE = 1.01, 400
UNCHECKED = "convergence_unchecked"  # the attribute of a posterior whose user wants no warnings


def effective_sizes(draws: Array) -> Array:
    """The bulk ESS of each series (series, chain, draw); 1 for a series that never moved."""
    from arviz_stats.base import array_stats

    found = np.ones(len(draws))
    if (moved := np.ptp(draws, axis=(1, 2)) > 0).any():
        found[moved] = array_stats.ess(draws[moved], method="bulk")
    return np.nan_to_num(found, nan=1.0)


def unconverged(idata: "DataTree", margin: float = 1.0) -> list[str]:
    """What shows that more draws are needed. A `margin` over 1 makes the limits stricter.

    A candidate's row is judged on whether it is in, as well as on its effect.
    """
    from arviz_stats.base import array_stats

    rows = rows_of_summary(idata)
    chains, length = next(iter(rows.values())).shape
    if length < 8:
        return [f"there are only {length} draws in a chain"]
    if "effects" in idata.children:
        rows |= {
            f"the inclusion of {k}": 1.0 * (x != 0)
            for k, x in rows.items()
            if k.startswith("beta[")
        }
    # A value that is the same in every draw is held, unless all of them are.
    rows = {name: x for name, x in rows.items() if np.ptp(x) > 0}
    if not rows:
        return ["the chains never moved"]
    names, draws, found = np.array(list(rows)), np.array(list(rows.values())), []
    halves = draws if chains > 1 else draws[..., : length // 2 * 2].reshape(len(draws), 2, -1)
    with np.errstate(all="ignore"):
        r_hat, sizes = array_stats.rhat(halves), array_stats.ess(draws, method="bulk")
    if (high := r_hat > 1 + (R_HAT - 1) / margin).any():
        found.append(
            f"R-hat is up to {np.nanmax(r_hat):.3f}, above {R_HAT} for {listing(names[high])}"
        )
    if (low := sizes < EFFECTIVE * margin).any():
        least = np.nanmin(sizes)
        found.append(
            f"the bulk ESS is down to {least:.0f}, under {EFFECTIVE} for {listing(names[low])}"
        )
    return found


def warn_if_unconverged(idata: "DataTree", stacklevel: int) -> None:
    """Say what is wrong with these draws, if anything."""
    if idata.attrs.get(UNCHECKED):
        return
    stats: Any
    found, stats = (
        unconverged(idata),
        idata["sample_stats"] if "sample_stats" in idata.children else {},
    )
    if "diverging" in stats and (count := int(stats["diverging"].sum())):
        found.append(f"there were {count} divergences, for which try target_accept=0.95")
    if (
        "support_accepted" in stats
        and np.mean(stats["support_accepted"].to_numpy(), axis=-1).min() < 0.05
    ):
        found.append("the candidates' effects barely moved")
    if found:
        warnings.warn(
            f"This posterior has not converged: {'; '.join(found)}. Do not rely on it; sample "
            "with more draws, or simplify the model.",
            stacklevel=stacklevel + 1,
        )
