"""End an interrupted run with the draws so far, or else with the interrupt.

The samplers swallow it. nutpie then pads its shorter chains with NaN. PyMC goes on to the next
chain if it runs them in turn, and complains of too few samples if it was still tuning.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmnlme.bayes.processes import without_script
from pmnlme.runtime.pymc_internals import STILL_TUNING

INTERRUPTED = "interrupted"  # the attribute of the draws that are fewer than were asked for


def sample_until_interrupted(
    model: pm.Model, rng: np.random.Generator, given: Mapping[str, Any]
) -> tuple[xr.DataTree, dict[int, Any]]:
    """``pm.sample``, whose chains are all of one length and hold only real draws.

    Also returns each chain's last point, unless the sampler is an external one.
    """
    chains, draws, last = given["chains"], given["draws"], dict[int, Any]()
    # PyMC spawns its chains' generators, which not every generator allows.
    settings = {
        **given,
        "cores": min(given["cores"], chains),
        "random_seed": int(rng.integers(2**62)),
    }
    if settings["nuts_sampler"] == "pymc":
        settings["callback"] = _watch(settings.get("callback"), draws, settings["cores"], last)
    try:
        with model, without_script():
            idata = pm.sample(**settings)
    except ValueError as error:
        if STILL_TUNING in str(error):
            raise KeyboardInterrupt from None
        raise
    if "posterior" not in idata.children or not idata["posterior"].sizes.get("draw"):
        raise KeyboardInterrupt
    first = next(each for each in idata["posterior"].data_vars.values() if each.dtype.kind == "f")
    lengths = first.notnull().any(first.dims[2:]).sum("draw").to_numpy()
    # As in PyMC: the chains and the length that keep the most draws.
    length = max(np.sort(lengths), key=lambda each: each * (lengths >= each).sum())
    kept = np.flatnonzero(lengths >= length)
    if not length:
        raise KeyboardInterrupt
    if (len(kept), length) != (chains, draws):
        idata.attrs[INTERRUPTED] = 1
        for name, group in list(idata.children.items()):
            part = {"chain": kept} | ({} if name.startswith("warmup") else {"draw": slice(length)})
            idata[name] = group.to_dataset().isel(part, missing_dims="ignore")
    return idata, last


def _watch(
    callback: Callable[..., None] | None, draws: int, cores: int, last: dict[int, Any]
) -> Callable[..., None]:
    """A callback that stops any chain which takes the place of an unfinished one."""
    counts: Counter[int] = Counter()

    def watch(trace: Any, draw: Any) -> None:
        counts[draw.chain] += not draw.tuning
        last[draw.chain] = draw.point
        if not draw.draw_idx and sum(count < draws for count in counts.values()) > cores:
            raise KeyboardInterrupt
        if callback is not None:
            callback(trace=trace, draw=draw)

    return watch
