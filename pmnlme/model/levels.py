"""Levels of random effects above the subject: what the user states, and its check against data."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd

from pmnlme.curves.params import Param
from pmnlme.data.columns import sort_labels
from pmnlme.data.limits import check_size
from pmnlme.data.table import Data
from pmnlme.model.arguments import read_blocks
from pmnlme.population.grouping import Grouping, Nesting
from pmnlme.population.kinship import Kinship
from pmnlme.population.random_term import RandomTerm, canonical
from pmnlme.runtime.messages import listing
from pmnlme.runtime.partition import Partition


@dataclass(frozen=True, eq=False)
class Level:
    """Random effects that the subjects with one value of a column share.

    The effects are ``u ~ N(0, K (x) Omega)``, and add to each subject's own on the working scale.
    K is the identity unless a kinship is given. Levels may be nested or crossed.

    Parameters
    ----------
    by
        A column with one label for each subject. A label means one group wherever it appears, so
        plots that are numbered within each site need labels of their own.
    params
        The parameters that vary between the groups. One with ``random=False`` may too.
    kinship
        A square table with the labels as its index and columns, such as `kinship` gives. It is
        used as given. It may be singular, and may hold labels with no observations. With a
        kinship, `by` may be the subject column.
    covariance
        ``"diagonal"``, ``"full"``, or a list of blocks of correlated parameters.
    """

    by: str
    params: Sequence[str]
    _: KW_ONLY
    kinship: pd.DataFrame | None = field(default=None, repr=False)
    covariance: str | Sequence[Sequence[str]] = "diagonal"
    checked_kinship: Kinship | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.by, str | int):
            raise ValueError(
                f"A Level is by the name of one column, not {type(self.by).__name__}. For groups "
                "within groups, give a Level for each, with a column of labels of its own."
            )
        params = [self.params] if isinstance(self.params, str) else self.params
        params = tuple(params) if pd.api.types.is_list_like(params) else ()
        if not params or len(set(params)) < len(params):
            raise ValueError(
                f"The level {self.by!r} must list its parameters, each once; not {self.params!r}."
            )
        checked = None if self.kinship is None else Kinship(self.kinship)
        for name, value in (("by", str(self.by)), ("params", params), ("checked_kinship", checked)):
            object.__setattr__(self, name, value)

    def on(self, params: Sequence[str]) -> Self:
        """The same level on other parameters, which does not check its kinship again."""
        other = copy.copy(self)
        object.__setattr__(other, "params", tuple(params))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kinship": None}  # which the checked one holds too

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (own := state["checked_kinship"]) is not None:
            state["kinship"] = pd.DataFrame(own.matrix, own.labels, own.labels, copy=False)
        vars(self).update(state)


def read_levels(
    given: Any, data: Data, curve: Mapping[str, Param], params: Mapping[str, Param]
) -> tuple[RandomTerm, ...]:
    """A term for each level. Those with one column and one kinship are joined."""
    if not isinstance(given, list | tuple) or not all(isinstance(x, Level) for x in given):
        raise ValueError("levels must be a list such as [Level('site', ['CL'])].")
    terms: list[RandomTerm] = []
    for level in given:
        if wrong := [name for name in level.params if name not in curve]:
            raise ValueError(
                f"The level {level.by!r} names {listing(wrong)}, but the curve's parameters are "
                f"{listing(curve)}."
            )
        own = {k: replace(x, random=k in level.params, omega=None) for k, x in params.items()}
        blocks = read_blocks(level.covariance, own, data.n_subjects)
        at = next((at for at, x in enumerate(terms) if _is_of(x.grouping, level)), len(terms))
        if at == len(terms):
            terms.append(RandomTerm.level(list(params), blocks, _grouping(level, data, terms)))
        elif twice := [x for j, x in enumerate(params) if j in terms[at].random and own[x].random]:
            raise ValueError(f"The level {terms[at].name!r} is given twice for {listing(twice)}.")
        else:
            terms[at] = terms[at].with_blocks(canonical([*terms[at].blocks, *blocks]))
    if terms:
        _check_size(terms, params)
        _check_apart(terms, params)
    return tuple(terms)


def _is_of(grouping: Grouping, level: Level) -> bool:
    one, other = grouping.kinship, level.checked_kinship
    if grouping.by != level.by or one is None or other is None:
        return grouping.by == level.by and one is other
    return one.labels.equals(other.labels) and np.array_equal(one.matrix, other.matrix)


def _grouping(level: Level, data: Data, earlier: Sequence[RandomTerm]) -> Grouping:
    by, kinship, covariates = level.by, level.checked_kinship, data.covariates
    if by == data.names["subject"]:
        labels = pd.Series(data.subjects)
    elif covariates.varies(by):
        raise ValueError(
            f"The level {by!r} changes within subjects, which would make it one of occasions; "
            "those are not supported. If two groups use the same subject labels, give each subject "
            "a label of its own."
        )
    else:
        labels = covariates.labels(by)
    distinct = sort_labels(labels)
    if len(distinct) < 2:
        raise ValueError(
            f"The level {by!r} has only one group, {listing(distinct)}, so its variance cannot be "
            "estimated. Leave it out."
        )
    if kinship is not None:
        if ((rows := kinship.find(distinct)) < 0).any():
            raise ValueError(
                f"The kinship lacks {by} {listing(distinct[rows < 0])}. It holds "
                f"{listing(kinship.labels)}."
            )
        if kinship.numbered and rows.min() > 0:
            warnings.warn(
                f"The kinship has only its row numbers as labels, so its first row is {by} 0, "
                "which the data lack. Give it labels, as in pd.DataFrame(values, labels, labels).",
                stacklevel=6,
            )
        if np.allclose(np.diag(kinship.matrix)[rows], kinship.matrix[rows[0], rows], 1e-9, 0):
            raise ValueError(
                f"The kinship makes every {by} the same individual, so there is only one group."
            )
    taken, stem = [each.name for each in earlier], by if kinship is None else "kinship"
    names = (stem, *(f"{stem} {number + 2}" for number in range(len(taken))))
    groups = Partition(distinct.get_indexer(pd.Index(labels)))
    return Grouping(next(x for x in names if x not in taken), by, distinct, groups, kinship)


def _alike(one: Grouping, other: Grouping) -> bool:
    """Whether two levels give the subjects the same covariance, up to a factor."""
    if len(one.groups) == len(other.groups) and one.kinship is other.kinship is None:
        return one.groups.determines(other.groups.index)
    probe = np.random.default_rng(0).standard_normal(len(one.groups.index))
    first, second = (x.spread(probe) / x.scale for x in (one, other))
    return bool(np.linalg.norm(first - second) < 1e-6 * np.linalg.norm(first))


def _check_apart(terms: Sequence[RandomTerm], params: Mapping[str, Param]) -> None:
    """Refuse two variances of which only the sum could be estimated."""
    names, count = np.array(list(params)), len(terms[0].grouping.groups.index)
    subject = Grouping("", "", pd.RangeIndex(count), Partition(np.arange(count)))
    for term in terms:
        if not _alike(term.grouping, subject):
            continue
        own = [
            name for name in names[term.random] if params[name].random and not params[name].omega
        ]
        if term.grouping.kinship is None:
            raise ValueError(
                f"The level {term.name!r} has one subject in each group, so it cannot be told from "
                "the subject's own random effect. Leave it out, or give it a kinship."
            )
        if own:
            raise ValueError(
                "The kinship leaves the subjects unrelated, so it cannot be told from the "
                f"subject's own random effect on {listing(own)}. Leave one of them out."
            )
    for one, other in combinations(terms, 2):
        shared = np.intersect1d(one.random, other.random)
        if len(shared) and _alike(one.grouping, other.grouping):
            raise ValueError(
                f"The levels {one.name!r} and {other.name!r} group the subjects alike, so their "
                f"effects on {listing(names[shared])} cannot be told apart. Leave one out."
            )


def _check_size(terms: Sequence[RandomTerm], params: Mapping[str, Param]) -> None:
    varying = {j for term in terms for j in term.random.tolist()}
    check_size(
        "random effects", sum(x.random or j in varying for j, x in enumerate(params.values()))
    )
    nesting = Nesting.of([each.grouping for each in terms])
    dense = sum(len(terms[at].random) * len(nesting.within[at]) for at in nesting.dense)
    check_size("effects of kinships and crossed levels", dense)
    rows = len(nesting.cells) * sum(len(each.random) for each in terms)
    check_size("entries in the dense part of the levels", rows * dense)
