"""Evaluate a condition on records, such as ``BLQ == 1`` or ``BLQ.EQ.1``, without running code."""

import ast
import re
from collections.abc import Collection
from functools import reduce
from itertools import pairwise

import numpy as np
import pandas as pd

from pmnlme.data.columns import MISSING, column_of, numbers_in, tidy, to_labels, unknown_column
from pmnlme.data.labels import fold, recode
from pmnlme.data.terms import OPERATORS, Formula
from pmnlme.runtime.arrays import Array

_FORTRAN = {"EQ": "==", "NE": "!=", "GT": ">", "GE": ">=", "LT": "<", "LE": "<="}
_FORTRAN |= {"EQN": "==", "NEN": "!=", "AND": "and", "OR": "or", "NOT": "not"}


class Condition(Formula):
    """A test of each record. A blank cell meets no comparison but ``== '.'``.

    A `missing` code such as -99 is blank, except in a comparison with that very number.
    """

    def __init__(self, text: str, table: pd.DataFrame, missing: Collection[float]) -> None:
        super().__init__(text)
        self.missing, self._blanks = missing, list(missing)
        self.table, self.spelling = table, {fold(name): name for name in table.columns[::-1]}
        # The odd parts are quoted, and stay as they are.
        parts = re.split(r"""("[^"]*"|'[^']*')""", re.sub(r"(?i)^\s*IGNORE\s*=", "", self.source))
        parts[::2] = map(_as_python, parts[::2])
        try:
            self.tree = ast.parse("".join(parts).strip(), mode="eval").body
        except SyntaxError:
            raise self.unsupported(None) from None

    def holds(self) -> Array:
        """Whether each record meets the condition."""
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._truth(self.tree) == 1, len(self.table))

    def read(self, name: str) -> pd.Series:
        """The column, in any letter case."""
        if fold(name) not in self.spelling:
            raise KeyError(unknown_column(name, self.table.columns))
        column = column_of(self.table, name if name in self.table else self.spelling[fold(name)])
        return column.mask(np.isin(numbers_in(column), self._blanks) & (fold(name) != "id"))

    def values(self, name: str) -> Array:
        """The column's numbers, and NaN for its text."""
        return numbers_in(self.read(name))

    def _truth(self, node: ast.expr) -> Array:
        """1 for true, 0 for false, and a half where a blank leaves it open."""
        match node:
            case ast.BoolOp(op=ast.And(), values=parts):
                return reduce(np.minimum, map(self._truth, parts))
            case ast.BoolOp(values=parts) | ast.Tuple(elts=[_, *_] as parts):
                return reduce(np.maximum, map(self._truth, parts))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return 1 - self._truth(operand)
            case ast.Compare(left=left, ops=signs, comparators=others):
                pairs = zip(signs, pairwise([left, *others]), strict=True)
                return reduce(np.minimum, (self._compare(sign, *sides) for sign, sides in pairs))
            case ast.Name():
                return self._compare(ast.NotEq(), node, ast.Constant(0))
        raise self.unsupported(node)

    def _compare(self, sign: ast.cmpop, left: ast.expr, right: ast.expr) -> Array:
        named = numbers_in(pd.Series([ast.unparse(side).strip("'") for side in (left, right)]))
        self._blanks = [code for code in self.missing if code not in named]
        match sign, left, right:
            case ast.In() | ast.NotIn(), _, ast.List(elts=items) | ast.Tuple(elts=items) if items:
                found = reduce(np.maximum, (self._compare(ast.Eq(), left, x) for x in items))
                return found if isinstance(sign, ast.In) else 1 - found
            case ast.NotEq(), _, _:
                return 1 - self._compare(ast.Eq(), left, right)
            case ast.Eq(), ast.Name() as name, ast.Constant(value=str() as word):
                cells = to_labels(tidy(self.read(self.name(name))))
                if word in MISSING:
                    return cells.isna().to_numpy() * 1.0
                level = to_labels(pd.Index([word]))
                return np.where(cells.isna(), 0.5, recode(cells, level) == level[0])
            # NONMEM needs no quotes around a word.
            case ast.Eq(), ast.Name(), ast.Name() as bare if (
                fold(self.name(bare)) not in self.spelling or self.name(bare) == "C"
            ):
                return self._compare(sign, left, ast.Constant(self.name(bare)))
        if type(sign) not in OPERATORS:
            raise self.unsupported(right)
        one, other = self.number(left), self.number(right)
        for side, values in ((left, one), (right, other)):
            if isinstance(side, ast.Name) and np.isnan(values).all():
                words = tidy(self.read(self.name(side))).dropna()
                if len(words):
                    raise ValueError(
                        f"ignore={self.text!r} takes {self.name(side)!r} for numbers, but it "
                        f"holds text such as {words.iloc[0]!r}. Compare it with that."
                    )
        return np.where(np.isnan(one + other), 0.5, OPERATORS[type(sign)](one, other))

    def unsupported(self, node: ast.expr | None) -> ValueError:
        """The error for what a condition cannot hold."""
        return ValueError(
            f"ignore={self.text!r} is not a condition. Write comparisons such as 'BLQ == 1', "
            "'BLQ.EQ.1' or 'ID in [3, 7]', joined by and, or and not."
        )


def _as_python(text: str) -> str:
    text = re.sub(r"\.([A-Za-z]{2,3})\.", lambda m: f" {_FORTRAN.get(m[1].upper(), m[0])} ", text)
    text = re.sub(r"(?<![\w.])0+(?=\d)", "", text.replace("/=", "!="))
    text = re.sub(r"(?<![=!<>])=(?!=)", "==", text)
    return re.sub(r"\|+", " or ", re.sub(r"&+", " and ", text)).replace("~", " not ")
