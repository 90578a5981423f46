"""Panels of a PlotCollection, drawn through whichever back end ArviZ is set to.

This is the only module that calls ArviZ's back ends, or sets the insides of a collection.
"""

import html
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import rcParams
from arviz_plots import PlotCollection

from pmnlme.data.records import Records
from pmnlme.report.plots.labels import place
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_MOST_NOTES = 30
_BACKENDS = ("matplotlib", "plotly", "bokeh", "none")
# The theme's colours, under the names that they have by default; red is an alarm in any theme.
BLUE, ORANGE, GREY, INK, RED = "C0", "C1", "B3", "B1", "#d62728"


class Canvas:
    """A row or grid of titled panels around a labelled dataset. All text is shown literally."""

    def __init__(
        self,
        data: xr.Dataset,
        titles: Sequence[str],
        columns: int,
        size: tuple[float, float],
        backend: str | None,
        figure_kwargs: Mapping[str, Any] | None,
        **shared: bool,
    ) -> None:
        self.name = backend or rcParams["plot.backend"]
        if self.name not in _BACKENDS:
            raise ValueError(f"backend must be one of {listing(_BACKENDS)}, not {self.name!r}.")
        self.backend = import_module(f"arviz_plots.backend.{self.name}")
        self.columns = columns = min(columns, len(titles))
        inches = size[0] * columns + 0.8, size[1] * -(-len(titles) // columns) + 0.5
        options: dict[str, Any] = {
            "figsize": inches,
            "figsize_units": "inches",
            "layout": "constrained",
        }
        if self.name != "matplotlib":
            options = {
                "figsize": tuple(round(100 * side) for side in inches),
                "figsize_units": "dots",
            }
        if "figsize" in (figure_kwargs or {}):
            del options["figsize_units"]
            dots = (figure_kwargs or {}).get("figsize_units", "inches") == "dots"
            inches = tuple(np.divide((figure_kwargs or {})["figsize"], 100 if dots else 1))
        # At least this much of a panel is left by its labels, its title and a legend.
        rows = -(-len(titles) // columns)
        self.inches = max((inches[0] - 1.5) / columns - 0.8, 0.2), max(inches[1] / rows - 0.9, 0.2)
        options |= shared
        layout = xr.Dataset({"title": ("panel", list(titles))}, {"panel": np.arange(len(titles))})
        self.collection = PlotCollection.wrap(
            layout,
            cols=["panel"],
            col_wrap=columns,
            backend=self.name,
            figure_kwargs=options | dict(figure_kwargs or {}),
        )
        self.collection.data = data
        self.panels = [Panel(self, target) for target in self.collection.viz["plot"].to_numpy()]
        for panel, title in zip(self.panels, titles, strict=True):
            self.backend.title(self.literal(title), panel.target, size=11)

    def literal(self, text: object, most: int = 70) -> str:
        """Text that the back end will not read as mathematics or markup."""
        text = str(text) if len(str(text)) <= most else str(text)[: most - 3] + "..."
        if self.name == "plotly":
            return html.escape(text, quote=False).replace("$", "&#36;")
        if self.name == "bokeh":
            return text.replace("$$", "$\u200b$").replace("\\", "\\\u200b")
        return text.replace("$", r"\$") if self.name == "matplotlib" else text

    def label(self, x: str, y: str) -> None:
        """Name the axes of the outer panels."""
        for at, panel in enumerate(self.panels):
            panel.label(
                x if at >= len(self.panels) - self.columns else None,
                None if at % self.columns else y,
            )

    def legend(self, entries: Mapping[str, str]) -> None:
        """Say what each colour means."""
        if self.name != "none":
            styles = [{"color": color} for color in entries.values()]
            self.backend.legend(
                self.collection,
                styles,
                [" " * name.startswith("_") + self.literal(name) for name in entries],
                title="",
                legend_dim=("panel",),
                update_visuals=False,
            )


class Panel:
    """One set of axes."""

    def __init__(self, canvas: Canvas, target: Any) -> None:
        self._canvas, self._draw, self.target = canvas, canvas.backend, target

    def line(
        self,
        x: Any,
        y: Any,
        color: str,
        width: float = 1.5,
        breaks: Array | None = None,
        **style: Any,
    ) -> None:
        """One line, which lifts wherever `breaks` changes, so that thousands cost little."""
        x, y = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
        if breaks is not None:
            at = np.flatnonzero(np.diff(breaks)) + 1
            x, y = np.insert(x, at, np.nan), np.insert(y, at, np.nan)
        if len(x):
            self._draw.line(x, y, self.target, color=color, width=width, **style)

    def points(self, x: Any, y: Any, color: str, size: float = 16, **style: Any) -> None:
        """Markers, fainter the more there are."""
        x, y = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
        style.setdefault("alpha", float(np.clip(15 / np.sqrt(len(x) + 1), 0.15, 0.9)))
        if len(x):
            self._draw.scatter(
                x,
                y,
                self.target,
                color=color,
                size=size / (1 + len(x) / 3000) ** 0.5,
                width=0.3,
                **style,
            )

    def band(self, x: Any, low: Any, high: Any, color: str, alpha: float = 0.25) -> None:
        """A shaded range."""
        self._draw.fill_between_y(
            *(np.asarray(each, dtype=float) for each in (x, low, high)),
            self.target,
            color=color,
            alpha=alpha,
        )

    def bars(self, values: Any, names: Sequence[str], color: str, most: int = 40) -> None:
        """Horizontal bars, the first on top."""
        values, at = np.nan_to_num(np.asarray(values, dtype=float)), -np.arange(len(names))
        self.line(
            np.column_stack([0 * values, values]).ravel(),
            np.repeat(at, 2),
            color,
            3,
            np.repeat(at, 2),
        )
        self.points(values, at, color, 45, alpha=1)
        self.ticks("y", at, names, most)
        self.limits("y", -len(names) + 0.4, 0.6)

    def rule(self, axis: str, at: float, color: str = GREY) -> None:
        """A dashed line across the panel."""
        (self._draw.vline if axis == "x" else self._draw.hline)(
            float(at), self.target, color=color, width=1, linestyle="C1"
        )

    def notes(
        self,
        x: Any,
        y: Any,
        texts: Sequence[str],
        across: Sequence[float],
        up: Sequence[float],
        right: bool = True,
    ) -> None:
        """Set the ranges of the axes, and label the first points, as far as there is room."""
        self.limits("x", *across)
        self.limits("y", *up)
        corner, extent = np.array([across[0], up[0]]), np.array([np.ptp(across), np.ptp(up)])
        points = np.column_stack([x, y])[:_MOST_NOTES]
        texts = [
            str(each) if len(str(each)) <= 32 else f"{each[:29]}..." for each in texts[:_MOST_NOTES]
        ]
        spots = place((points - corner) / extent, texts, self._canvas.inches, right)
        for point, text, spot in zip(points, texts, spots, strict=True):
            if spot is None:
                continue
            left, low = corner + spot * extent
            # Text to the left of its point ends beside it, however wide it turns out.
            side, at = (
                ("left", left) if left > point[0] else ("right", point[0] - 0.004 * extent[0])
            )
            if abs(low - point[1]) * self._canvas.inches[1] > 0.2 * extent[1]:
                self.line([point[0], at], [point[1], low], GREY, 0.6)
            style = {"size": 8, "color": INK, "horizontal_align": side, "vertical_align": "bottom"}
            self._draw.text(float(at), float(low), self._canvas.literal(text), self.target, **style)

    def label(self, x: str | None, y: str | None) -> None:
        """Name the axes."""
        for text, write in ((x, self._draw.xlabel), (y, self._draw.ylabel)):
            if text is not None:
                write(self._canvas.literal(text), self.target, size=10)

    def ticks(
        self, axis: str, at: Any, names: Sequence[object], most: int = 40, **style: Any
    ) -> None:
        """Name some places on an axis."""
        labels = [self._canvas.literal(name, most) for name in names]
        getattr(self._draw, f"{axis}ticks")([float(x) for x in at], labels, self.target, **style)

    def limits(self, axis: str, low: float, high: float) -> None:
        """Set the range of an axis."""
        getattr(self._draw, f"{axis}lim")((float(low), float(high)), self.target)

    def log_y(self) -> None:
        """Make the vertical axis logarithmic."""
        self._draw.yscale(self.target, "log")

    def log_x(self) -> None:
        """The same for the horizontal one."""
        self._draw.xscale(self.target, "log")

    def responses(self, rows: Records, hazard: bool, color: str = INK) -> None:
        """One output's rows. Those of a hazard are events, which are drawn as rules."""
        if not hazard:
            self.observations(rows.time, rows.response, rows.censored, color)
        for time in rows.time[rows.response == 1] if hazard else ():
            self.rule("x", time, INK)

    def observations(self, x: Array, y: Array, censored: Array, color: str = INK) -> None:
        """Data points, with censored ones in red at their limit."""
        self.points(x[censored == 0], y[censored == 0], color)
        self.points(x[censored != 0], y[censored != 0], RED)
