"""Show an object as text and as HTML from one description."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd


def _number(value: float) -> str:
    return f"{value:.4g}" if abs(value) < 100 else f"{value:.2f}"


@dataclass(frozen=True)
class Display:
    """A title, some lines and some tables, all of which may hold the user's own text."""

    title: str
    lines: Sequence[str]
    tables: Sequence[pd.DataFrame]

    def text(self) -> str:
        """For a terminal."""
        tables = [
            table.to_string(float_format=_number, na_rep="", max_rows=60, max_colwidth=90)
            for table in self.tables
        ]
        return "\n\n".join(["\n".join([self.title, *self.lines]), *tables])

    def html(self) -> str:
        """For a notebook. The classes keep MathJax from reading dollar signs as mathematics."""
        lines = "<br>".join(map(html.escape, self.lines))
        with pd.option_context("display.max_colwidth", 200):
            tables = [
                table.to_html(float_format=_number, na_rep="", max_rows=60) for table in self.tables
            ]
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{html.escape(self.title)}'
            f"</strong><br>{lines}</p>{''.join(tables)}</div>"
        )


class Shown:
    """Gives a class with a `display` method both of its representations."""

    def display(self) -> Display:
        """What to show."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.display().text()

    def _repr_html_(self) -> str:
        return self.display().html()
