"""Evaluate one formula term, such as ``log(WT/70)`` or ``C(Year)``, without running code."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.data.columns import is_factor, is_text, sort_labels, to_labels, to_numbers
from pmnlme.data.covariates import Covariates
from pmnlme.data.labels import TRUTH, recode
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_FUNCTIONS: Mapping[str, Callable[[Array], Array]] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "I": np.asarray,
}
OPERATORS: Mapping[type, Callable[..., Array]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}


@dataclass
class Term:
    """One term, which remembers its levels and centres so that new subjects are coded alike."""

    text: str
    learnt: dict[str, Any] = field(default_factory=dict)
    columns: set[str] = field(default_factory=set)

    def evaluate(self, covariates: Covariates) -> tuple[list[str], Array]:
        """The labels of the term's columns and their values, one row for each subject."""
        reading = _Reading(self, covariates)
        if covariates.spelling(self.text) in covariates:
            return reading.column(self.text)
        tree = reading.parse()
        match tree:
            case ast.Name():
                return reading.column(reading.name(tree))
            case ast.Call(func=ast.Name("C"), args=[ast.Name() as name, *rest], keywords=named):
                given = rest + [k.value for k in named if k.arg == "reference"]
                if len(rest) + len(named) > min(len(given), 1):
                    raise reading.unsupported(tree)
                reference = reading.literal(given[0]) if given else None
                return reading.factor(reading.read(reading.name(name), "levels"), reference)
            case ast.BinOp(left=left, op=ast.Add() | ast.Mult(), right=right) if all(
                any(isinstance(node, ast.Name) for node in ast.walk(side)) for side in (left, right)
            ):
                raise ValueError(
                    f"Term {self.text!r} is ambiguous. List each covariate as its own item, or "
                    f"write I({self.text}) for the arithmetic."
                )
        with np.errstate(all="ignore"):
            values = np.broadcast_to(reading.number(tree), len(covariates.subjects))
        if not self.columns:
            raise covariates.unknown(self.text)
        if not np.isfinite(values).all():
            raise covariates.blank(self.text, ~np.isfinite(values))
        return [self.text], values[:, None].astype(float)


class Formula(ABC):
    """Arithmetic on columns, as terms and conditions share it."""

    def __init__(self, text: str) -> None:
        self.text, self.quoted = text, re.findall(r"`([^`]*)`", text)
        source = re.sub(r"`([^`]*)`", lambda m: f"_q{self.quoted.index(m[1])}_", text)
        self.source = source.replace("^", "**").strip()

    @abstractmethod
    def values(self, name: str) -> Array:
        """A column as numbers."""

    @abstractmethod
    def unsupported(self, node: ast.expr) -> ValueError:
        """The error for a part that is not allowed."""

    def name(self, node: ast.Name) -> str:
        """The column that a name stands for."""
        quoted = re.fullmatch(r"_q(\d+)_", node.id)
        return self.quoted[int(quoted[1])] if quoted else node.id

    def number(self, node: ast.expr) -> Array:
        """The value of a part."""
        match node:
            case ast.Constant(value=int() | float() as value):
                return np.asarray(float(value))
            case ast.Name():
                return self.values(self.name(node))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
                return OPERATORS[type(op)](self.number(operand))
            case (
                ast.BinOp(left=left, op=sign, right=right)
                | ast.Compare(left=left, ops=[sign], comparators=[right])
            ) if type(sign) in OPERATORS:
                return OPERATORS[type(sign)](self.number(left), self.number(right)) * 1.0
            case ast.Call(
                func=ast.Name(function) | ast.Attribute(ast.Name("np"), function),
                args=[argument],
                keywords=[],
            ) if function in _FUNCTIONS:
                return _FUNCTIONS[function](self.number(argument))
        raise self.unsupported(node)


def _as_numbers(column: pd.Series) -> Array:
    if is_text(column) and column.str.lower().isin(TRUTH).all():
        column = column.str.lower().map(TRUTH)
    return to_numbers(column, f"If {column.name} is a factor, use C({column.name}).")


class _Reading(Formula):
    """The evaluation of a term on one set of subjects."""

    def __init__(self, term: Term, covariates: Covariates) -> None:
        super().__init__(term.text)
        self.learnt, self.columns, self.covariates = term.learnt, term.columns, covariates

    def read(self, name: str, coding: str = "") -> pd.Series:
        """A column, in which the levels learnt under the key `coding` are not missing."""
        name = self.covariates.spelling(name)
        self.columns.add(name)
        return self.covariates.by_subject(name, self.learnt.get(coding, ()))

    def values(self, name: str) -> Array:
        return _as_numbers(self.read(name))

    def parse(self) -> ast.expr:
        try:
            return ast.parse(self.source, mode="eval").body
        except SyntaxError:
            if ":" in self.source:
                raise ValueError(
                    f"There is no column {self.text!r}. For an interaction write I(a * b)."
                ) from None
            raise self.covariates.unknown(self.text) from None

    def literal(self, node: ast.expr) -> str:
        try:
            return str(self.labels(pd.Index([ast.literal_eval(node)]))[0])
        except ValueError:
            raise self.unsupported(node) from None

    def labels(self, values: pd.Series | pd.Index) -> pd.Series:
        return to_labels(values, exact=self.covariates.verbatim)

    def column(self, name: str) -> tuple[list[str], Array]:
        column, fitted = self.read(name, "levels"), "factor" in self.learnt
        if self.learnt.setdefault("factor", is_factor(column)):
            return self.factor(column, None)
        values = _as_numbers(column)
        if is_text(column) and not fitted and not self.covariates.verbatim:
            quoted = name if name.isidentifier() else f"`{name}`"
            raise ValueError(
                f"Column {name!r} holds numbers as text, such as {column.iloc[0]!r}, which is "
                f"ambiguous. Write C({quoted}) for a factor. For a slope, write I({quoted}) or "
                "turn the column into numbers with pandas.to_numeric."
            )
        return [self.text], values[:, None]

    def coded(self, labels: pd.Series, levels: list[str]) -> pd.Series:
        """The labels as the fit spelt them, whatever the type of their column."""
        if labels.isin(levels).all():
            return labels
        labels = recode(labels, levels)
        if len(new := labels[~labels.isin(levels)].unique()):
            raise ValueError(
                f"{self.text!r} was fitted with {listing(levels)}, not {listing(new)}."
            )
        return labels

    def factor(self, column: pd.Series, reference: str | None) -> tuple[list[str], Array]:
        labels = self.labels(column)
        if "levels" not in self.learnt:
            found = sort_labels(labels)
            if isinstance(column.dtype, pd.CategoricalDtype):
                used = column.cat.remove_unused_categories().cat.categories
                found = pd.Index(self.labels(used)).unique()
            if reference is not None:
                reference = recode(pd.Series([reference]), found)[0]
                if reference not in found:
                    raise ValueError(f"{self.text!r} has no such level; it has {listing(found)}.")
            self.learnt["levels"] = sorted(found, key=lambda level: level != reference)
        base, *others = levels = self.learnt["levels"]
        labels = self.coded(labels, levels)
        if not others:
            return [self.text], np.zeros((len(labels), 1), dtype=np.int8)
        codes = pd.Index(levels).get_indexer(pd.Index(labels))
        dummies = (codes[:, None] == np.arange(1, len(levels))).astype(np.int8)
        return [f"{self.text}[{level} vs {base}]" for level in others], dummies

    def number(self, node: ast.expr) -> Array:
        match node:
            case ast.Compare(
                left=ast.Name() as name,
                ops=[ast.Eq() | ast.NotEq() as test],
                comparators=[ast.Constant(value=str()) as word],
            ):
                labels = self.labels(self.read(self.name(name), key := ast.unparse(node)))
                levels = self.learnt.setdefault(key, list(labels.unique()))
                if (level := recode(pd.Series([self.literal(word)]), levels)[0]) not in levels:
                    raise ValueError(f"In {self.text!r}, the levels are {listing(levels)}.")
                return OPERATORS[type(test)](self.coded(labels, levels).to_numpy(), level) * 1.0
            case ast.Call(
                func=ast.Name("center" | "scale" as function), args=[argument], keywords=[]
            ):
                values, key = self.number(argument), ast.unparse(node)
                if key not in self.learnt:
                    spread = float(values.std(ddof=1)) if function == "scale" else 1.0
                    self.learnt[key] = [float(values.mean()), spread]
                return (values - self.learnt[key][0]) / self.learnt[key][1]
        return super().number(node)

    def unsupported(self, node: ast.expr) -> ValueError:
        return ValueError(
            f"{self.text!r} is not a column, and as a term it cannot use {ast.unparse(node)!r}. "
            f"Terms allow arithmetic, comparisons, {', '.join(_FUNCTIONS)}, center, scale and "
            "C(column, reference=level), with `backticks` around unusual column names."
        )
