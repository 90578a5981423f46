"""Read and check the arguments of a `Model`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.curves.params import Param
from pmnlme.data.design import Design
from pmnlme.data.limits import check_size
from pmnlme.data.table import Data
from pmnlme.population.inclusion import Inclusion, check_params, for_param, variances
from pmnlme.population.population_model import Blocks, Effects, canonical
from pmnlme.population.priors import Priors
from pmnlme.runtime.messages import listing


def by_param(
    what: str, given: Mapping[str, Any] | None, names: Mapping[str, Param]
) -> dict[str, Any]:
    """Each parameter's terms, in the order of the parameters."""
    if given is not None and not isinstance(given, Mapping):
        raise ValueError(f"{what} must map a parameter to its terms: {{'V': ['Wt']}}.")
    found: dict[str, Any] = {}
    for name, terms in (given or {}).items():
        if name not in names:
            raise ValueError(f"{what} names {name!r}, but the parameters are {listing(names)}.")
        if isinstance(terms, pd.DataFrame) or not isinstance(terms, Iterable):
            raise ValueError(
                f"{what}[{name!r}] must list column names. Pass tables as Data(covariates=)."
            )
        if isinstance(terms, Mapping):
            found[name] = MappingProxyType(dict(terms))
        elif isinstance(terms, pd.Index):
            found[name] = terms
        else:
            listed = sorted(terms) if isinstance(terms, set | frozenset) else terms
            found[name] = (listed,) if isinstance(listed, str) else tuple(listed)
    return {name: found[name] for name in names if name in found}


def read_blocks(given: Any, params: Mapping[str, Param], subjects: int) -> Blocks:
    """The groups of correlated random effects; one that is not listed stands alone."""
    names, random = list(params), [name for name, param in params.items() if param.random]
    check_size("random effects", len(random))
    if random and subjects < 2:
        raise ValueError("Random effects need at least two subjects; use Param(random=False).")
    if isinstance(given, str) and given in ("diagonal", "full"):
        given = [random] if given == "full" else []
    elif not isinstance(given, list | tuple) or not all(
        isinstance(block, list | tuple) for block in given
    ):
        raise ValueError(
            "covariance must be 'diagonal', 'full' or a list of blocks such as "
            f"[['CL', 'V']], not {given!r}."
        )
    listed = [name for block in given for name in block]
    if wrong := [name for name in listed if name not in random or listed.count(name) > 1]:
        raise ValueError(
            f"covariance lists {listing(dict.fromkeys(wrong))}, but each name must appear "
            f"once and have a random effect: {listing(random)}."
        )
    blocks = [*given, *([name] for name in random if name not in listed)]
    return canonical([names.index(name) for name in block] for block in blocks)


def read_held(terms: Any, design: Design) -> dict[str, float]:
    """The effects that a mapping of terms holds at a number."""
    held = {k: v for k, v in terms.items() if v is not None} if isinstance(terms, Mapping) else {}
    for term, value in held.items():
        if term not in design.labels or not (isinstance(value, Real) and math.isfinite(value)):
            raise ValueError(
                f"Only a numeric term can be held, at a finite number: {term!r}: {value!r}."
            )
    return held


def read_candidates(given: Mapping[str, Any], data: Data) -> dict[str, Design]:
    """The designs of the candidates; parameters with the same list share one."""
    designs: dict[str, Design] = {}
    for name, listed in given.items():
        if isinstance(listed, Mapping):
            raise ValueError("Candidates cannot be held at a value; list their names.")
        check_size("candidates", len(listed))
        terms = pd.Index(listed).astype("str")
        shared = [design for design in designs.values() if design.terms.equals(terms)]
        if len(terms):
            designs[name] = shared[0] if shared else Design.compact(data.covariates, terms)
    return designs


def read_priors(
    given: Mapping[str, Any] | None,
    params: Mapping[str, Param],
    labels: Sequence[str],
    candidates: Mapping[str, Design],
) -> Priors:
    """The priors, with those on candidates checked against them."""
    if given is not None and not isinstance(given, Mapping):
        raise ValueError("priors must be a mapping, such as {'omega[V]': pm.HalfNormal.dist(1)}.")
    priors = Priors.read(given or {}, params, labels)
    for what, setting in (("inclusion", priors.inclusion), ("slab", priors.slab)):
        check_params(f"priors[{what!r}]", setting, candidates)
    for name, design in candidates.items():
        if (inclusion := for_param(priors.inclusion, name)) is not None:
            Inclusion.read(inclusion, design.terms, design.terms)
        if (slab := for_param(priors.slab, name)) is not None:
            variances("slab", slab)
    return priors


def check_rank(param: str, effects: Effects, intercept: bool) -> None:
    """Refuse always-in columns that are constant or collinear."""
    values = effects.values.astype(float)
    if not values.size:
        return
    flat = np.ptp(values, axis=0) == 0 if intercept else ~values.any(axis=0)
    if flat.any():
        raise ValueError(
            f"{listing(np.array(effects.labels)[flat])} on {param} is the same for every "
            "subject, so its effect cannot be estimated. Leave it out."
        )
    values -= values.mean(axis=0) * intercept
    values /= np.linalg.norm(values, axis=0)
    eigenvalues, directions = np.linalg.eigh(values.T @ values)
    tied = (np.abs(directions[:, eigenvalues < 1e-11]) > 1e-4).any(axis=1)
    if tied.any():
        raise ValueError(
            f"The covariates {listing(np.array(effects.labels)[tied])} on {param} are collinear. "
            "Leave one out."
        )
