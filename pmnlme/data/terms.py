"""Evaluate one formula term, such as ``log(WT/70)`` or ``C(Year)``, without running code."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.data.cells import Array, is_factor, listing, sort_labels, to_labels, to_numbers
from pmnlme.data.covariates import Covariates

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
_OPERATORS: Mapping[type, Callable[..., Array]] = {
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
        if self.text in covariates:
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
                return reading.factor(reading.read(reading.name(name)), reference)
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


class _Reading:
    """The evaluation of a term on one set of subjects."""

    def __init__(self, term: Term, covariates: Covariates) -> None:
        self.text, self.learnt, self.covariates = term.text, term.learnt, covariates
        self.columns = term.columns
        self.quoted = re.findall(r"`([^`]*)`", self.text)

    def read(self, name: str) -> pd.Series:
        self.columns.add(name)
        return self.covariates.by_subject(name)

    def parse(self) -> ast.expr:
        source = re.sub(r"`([^`]*)`", lambda m: f"_q{self.quoted.index(m[1])}_", self.text)
        try:
            return ast.parse(source.replace("^", "**").strip(), mode="eval").body
        except SyntaxError:
            if ":" in source:
                raise ValueError(
                    f"There is no column {self.text!r}. For an interaction write I(a * b)."
                ) from None
            raise self.covariates.unknown(self.text) from None

    def name(self, node: ast.Name) -> str:
        quoted = re.fullmatch(r"_q(\d+)_", node.id)
        return self.quoted[int(quoted[1])] if quoted else node.id

    def literal(self, node: ast.expr) -> str:
        try:
            return str(to_labels(pd.Index([ast.literal_eval(node)]))[0])
        except ValueError:
            raise self.unsupported(node) from None

    def column(self, name: str) -> tuple[list[str], Array]:
        values = self.read(name)
        if self.learnt.setdefault("factor", is_factor(values)):
            return self.factor(values, None)
        return [self.text], to_numbers(values)[:, None]

    def factor(self, column: pd.Series, reference: str | None) -> tuple[list[str], Array]:
        labels = to_labels(column)
        if "levels" not in self.learnt:
            found = sort_labels(labels)
            if isinstance(column.dtype, pd.CategoricalDtype):
                found = pd.Index(to_labels(column.cat.remove_unused_categories().cat.categories))
            if reference is not None and reference not in found:
                raise ValueError(f"{self.text!r} has no such level; it has {listing(found)}.")
            self.learnt["levels"] = sorted(found, key=lambda level: level != reference)
        base, *others = levels = self.learnt["levels"]
        if len(new := labels[~labels.isin(levels)].unique()):
            raise ValueError(
                f"{self.text!r} was fitted with {listing(levels)}, not {listing(new)}."
            )
        if not others:
            return [self.text], np.zeros((len(labels), 1), dtype=np.int8)
        codes = pd.Index(levels).get_indexer(pd.Index(labels))
        dummies = (codes[:, None] == np.arange(1, len(levels))).astype(np.int8)
        return [f"{self.text}[{level} vs {base}]" for level in others], dummies

    def number(self, node: ast.expr) -> Array:
        match node:
            case ast.Constant(value=int() | float() as value):
                return np.asarray(float(value))
            case ast.Name():
                return to_numbers(self.read(self.name(node)))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.number(operand))
            case ast.Compare(
                left=ast.Name() as name,
                ops=[ast.Eq() | ast.NotEq() as test],
                comparators=[ast.Constant(value=str() as level)],
            ):
                labels = to_labels(self.read(self.name(name))).to_numpy()
                if not self.learnt.setdefault(ast.unparse(node), level in labels):
                    raise ValueError(
                        f"In {self.text!r}, the levels are {listing(pd.unique(labels))}."
                    )
                return _OPERATORS[type(test)](labels, level) * 1.0
            case (
                ast.BinOp(left=left, op=sign, right=right)
                | ast.Compare(left=left, ops=[sign], comparators=[right])
            ) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](self.number(left), self.number(right)) * 1.0
            case ast.Call(
                func=ast.Name(function) | ast.Attribute(ast.Name("np"), function),
                args=[argument],
                keywords=[],
            ):
                if function in _FUNCTIONS:
                    return _FUNCTIONS[function](self.number(argument))
                if function in ("center", "scale"):
                    values = self.number(argument)
                    spread = float(values.std(ddof=1)) if function == "scale" else 1.0
                    kept = self.learnt.setdefault(ast.unparse(node), [float(values.mean()), spread])
                    return (values - kept[0]) / kept[1]
        raise self.unsupported(node)

    def unsupported(self, node: ast.expr) -> ValueError:
        return ValueError(
            f"{self.text!r} is not a column, and as a term it cannot use {ast.unparse(node)!r}. "
            f"Terms allow arithmetic, comparisons, {', '.join(_FUNCTIONS)}, center, scale and "
            "C(column, reference=level), with `backticks` around unusual column names."
        )
