"""A list of terms, as a matrix with one row for each subject."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.covariates import Covariates
from pmnlme.data.limits import check_candidates
from pmnlme.data.terms import Term
from pmnlme.runtime.arrays import Array, ranges
from pmnlme.runtime.messages import listing
from pmnlme.runtime.partition import Partition


@dataclass(frozen=True, eq=False)
class Design:
    """Terms and their columns; a factor is one term with several columns.

    `values` keeps the compact type of the user's table. Term ``t`` owns columns
    ``bounds[t]:bounds[t + 1]``. `formulas` holds the terms that are not plain numeric columns.
    Its rows are units: the subjects, or their `groups` if the terms are held once for each.
    """

    terms: pd.Index
    labels: pd.Index
    bounds: Array
    values: Array
    formulas: Mapping[str, Term]
    groups: Partition | None = None

    @classmethod
    def compact(cls, covariates: Covariates, names: pd.Index) -> Self:
        """As `build`; but if tables of groups hold some columns, with a row for each unit.

        A unit is then the subjects of one group that agree in all the other terms.
        """
        keyed = covariates.held_by_group(names)
        check_candidates(len(covariates.subjects), (~keyed).sum())
        rest = cls.build(covariates, names[~keyed])
        if not keyed.any():
            return rest
        alike = np.unique(rest.values, axis=0, return_inverse=True)[1]
        units, groups = covariates.by_group(names[keyed], alike)
        check_candidates(len(groups), len(names))
        own = replace(cls.build(units, names[keyed]), groups=groups)
        if keyed.all():
            return own
        terms, bounds = (
            own.terms.append(rest.terms),
            [own.bounds[:-1], own.bounds[-1] + rest.bounds],
        )
        values = np.hstack([own.values, rest.values[groups.first]])
        parts = own.labels.append(rest.labels), np.concatenate(bounds), values
        both = cls(terms, *parts, {**own.formulas, **rest.formulas}, groups)
        return both.take(terms.get_indexer(names.astype("str")))

    @classmethod
    def build(
        cls,
        covariates: Covariates,
        names: Sequence[str] | pd.Index,
        coding: Mapping[str, Term] | None = None,
    ) -> Self:
        """Evaluate `names`, reusing the levels and centres in `coding`."""
        terms = pd.Index(names).astype("str")
        if terms.has_duplicates:
            raise ValueError(f"{listing(terms[terms.duplicated()])} is listed more than once.")
        # A term that was fitted as a factor or a formula is one still, whatever its column's type.
        uncoded = np.flatnonzero(~terms.isin(list(coding or ())))
        plain, block = covariates.numeric_block(terms[uncoded])
        plain = uncoded[plain]
        widths = np.ones(len(terms), dtype=np.int64)
        owners, blocks, labels, formulas = [plain], [block], [terms[plain]], {}
        for position in np.setdiff1d(np.arange(len(terms)), plain, assume_unique=True):
            name = terms[position]
            if coding is None:
                formulas[name] = Term(name)
            else:
                formulas[name] = deepcopy(coding.get(name)) or Term(name, {"factor": False})
            columns, values = formulas[name].evaluate(covariates)
            widths[position] = len(columns)
            owners.append(np.full(len(columns), position))
            blocks.append(values)
            labels.append(pd.Index(columns))
        owner = np.concatenate(owners)
        values = np.hstack(blocks) if formulas else block
        label = labels[0].append(labels[1:])
        if (np.diff(owner) < 0).any():
            order = np.argsort(owner, kind="stable")
            values, label = values[:, order], label[order]
        return cls(terms, label, np.concatenate([[0], np.cumsum(widths)]), values, formulas)

    @cached_property
    def widths(self) -> Array:
        """The number of columns of each term."""
        return np.diff(self.bounds)

    @cached_property
    def term_of(self) -> Array:
        """The term of each column."""
        return np.repeat(np.arange(len(self.terms)), self.widths)

    @property
    def columns_read(self) -> list[str]:
        """The data columns that the terms are made from."""
        inside = {name for term in self.formulas.values() for name in term.columns}
        return [*self.terms.difference(list(self.formulas)), *sorted(inside)]

    def columns(self, terms: Sequence[int] | Array) -> Array:
        """The columns of these terms, in the order given."""
        at = np.asarray(terms, dtype=int)
        if len(self.labels) == len(self.terms):
            return at
        return ranges(self.bounds[at], self.widths[at])

    def by_subject(self, columns: Array | slice) -> Array:
        """These columns, with a row for each subject."""
        values = self.values[:, columns]
        return values if self.groups is None else values[self.groups.index]

    def between_units(self, columns: Array) -> int:
        """How many of these columns (subject, k) are constant within each unit."""
        return sum(self.groups is None or self.groups.determines(each) for each in columns.T)

    def take(self, terms: Sequence[int] | Array) -> Self:
        """The design of these terms alone."""
        at, columns = np.asarray(terms, dtype=int), self.columns(terms)
        names = self.terms[at]
        bounds = np.concatenate([[0], np.cumsum(self.widths[at])])
        formulas = {name: term for name, term in self.formulas.items() if name in names}
        return type(self)(
            names, self.labels[columns], bounds, self.values[:, columns], formulas, self.groups
        )
