"""How a metric grows with an environment's size: a power law fitted to the medians, and its plot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from sb3_ext.experiments.reports.figures import line_style, plain_axes, save_all, seeds_note, titled_figure
from sb3_ext.experiments.reports.intervals import estimate
from sb3_ext.experiments.reports.look import Look
from sb3_ext.experiments.reports.metrics import NOT_APPLICABLE, Scaling
from sb3_ext.experiments.reports.tables import show, write_table

_MARKERS = "osD^vP"
_REFERENCE: dict[str, Any] = {"color": "0.55", "linestyle": (0, (1, 2)), "lw": 1.2}

# Each agent's values at each size: a number for each run, or a word that says why there is none.
Series = Mapping[str, Mapping[float, Sequence[float | str]]]


class Point(NamedTuple):
    """One agent at one size. The median is infinite if half of its runs have no value."""

    size: float
    runs: int
    values: list[float]
    median: float
    low: float
    high: float


class Fit(NamedTuple):
    """median = factor size^exponent. Two sizes leave the standard error NaN."""

    exponent: float
    standard_error: float
    factor: float
    sizes: list[float]

    def __str__(self) -> str:
        return f"{self.exponent:.2f}" + (f" ± {self.standard_error:.2f}" if len(self.sizes) > 2 else "")


def fit_power_law(medians: Mapping[float, float]) -> Fit | None:
    """Least squares of log median on log size, over the sizes whose median is finite and above 0."""
    from scipy.stats import linregress  # slow to import

    usable = {size: value for size, value in medians.items() if 0 < value < math.inf}
    if len(usable) < 2:
        return None
    line = linregress(np.log(list(usable)), np.log(list(usable.values())))
    error = np.nan_to_num(line.stderr) if len(usable) > 2 else math.nan  # SciPy gives a level line NaN
    return Fit(float(line.slope), float(error), math.exp(line.intercept), list(usable))


@dataclass(frozen=True)
class ScalingPlot:
    """Every agent's metric against the environments' size."""

    look: Look
    scaling: Scaling
    band: str
    series: Series

    @cached_property
    def points(self) -> dict[str, list[Point]]:
        return {
            agent: [self._point(size, values) for size, values in sorted(by_size.items())]
            for agent, by_size in self.series.items()
        }

    @cached_property
    def fits(self) -> dict[str, Fit | None]:
        return {agent: fit_power_law({p.size: p.median for p in row}) for agent, row in self.points.items()}

    def table(self) -> list[list[str]]:
        """A header, then each agent's exponent and the sizes that it does and does not rest on."""
        name = self.scaling.argument
        table = [["Agent", f"Exponent of {self.scaling.metric}", f"Fitted at {name}", f"Left out at {name}"]]
        for agent, fit in self.fits.items():
            left_out = [point.size for point in self.points[agent] if not 0 < point.median < math.inf]
            sizes = ("; ".join(map(show, row)) for row in (fit.sizes if fit else [], left_out))
            table.append([agent, str(fit or "no fit"), *sizes])
        return table

    def write(self, out: Path) -> list[Path]:
        """Write the figure and the numbers behind it."""
        path = out / "scaling.csv"
        columns = ["agent", "argument", "size", "metric", "runs", "runs_with_value", "median", "low", "high"]
        rows = (
            [
                *(agent, self.scaling.argument, p.size, str(self.scaling.metric), p.runs, len(p.values)),
                *(p.median, p.low, p.high, self.band, *(self.fits[agent] or [None, None])[:2]),
            ]
            for agent, points in self.points.items()
            for p in points
        )
        write_table(path, [*columns, "band", "exponent", "exponent_standard_error"], rows)
        return [*save_all(self.figure(), out / "scaling"), path]

    def figure(self) -> Figure:
        """Medians and fitted lines, under a strip that counts the runs without a value."""
        legend = [
            (f"{agent}: {f'exponent {fit}' if fit else 'no fit'}", Line2D([], [], **_style(index, fit)))
            for index, (agent, fit) in enumerate(self.fits.items())
        ]
        points = [point for row in self.points.values() for point in row]
        reference = self._reference(points)
        if reference is not None:
            legend.append((f"exponent {self.scaling.reference:g}, to compare", Line2D([], [], **_REFERENCE)))
        lacking = [a for a, row in self.points.items() if any(len(p.values) < p.runs for p in row)]
        strip_height = 0.2 * len(lacking)
        figure = titled_figure(self.look, 7.0, 4.2 + strip_height, legend)
        heights = [strip_height, 3.5] if lacking else [1]
        panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        self._draw_medians(panels[-1], sorted({point.size for point in points}))
        if reference is not None:
            panels[-1].plot(*reference, scaley=False, **_REFERENCE)
        if lacking:
            self._draw_strip(panels[0], lacking)
        if self.look.captions:
            panels[0].set_title(seeds_note([point.runs for point in points], self.band), fontsize="medium")
        return figure

    def _point(self, size: float, values: Sequence[float | str]) -> Point:
        if NOT_APPLICABLE in values:
            raise ValueError(
                f"cannot plot the scaling of {self.scaling.metric}, which these runs do not report"
            )
        ends = estimate(np.array(self.scaling.metric.ranked(values), float), self.band)
        return Point(size, len(values), [v for v in values if not isinstance(v, str)], *map(float, ends))

    def _reference(self, points: list[Point]) -> tuple[np.ndarray, np.ndarray] | None:
        """A line from the best median at the smallest size."""
        drawn = [(point.size, point.median) for point in points if 0 < point.median < math.inf]
        if self.scaling.reference is None or not drawn:
            return None
        size, median = min(drawn)
        ends = np.array([size, max(point.size for point in points)], float)
        return ends, median * (ends / size) ** self.scaling.reference

    def _draw_medians(self, axes: Axes, sizes: list[float]) -> None:
        axes.set(xscale="log", yscale="log", xlim=(sizes[0] / 1.12, sizes[-1] * 1.12))
        shown = [value for row in self.points.values() for p in row for value in p.values if value > 0]
        low, high = min(shown, default=1) / 1.5, max(shown, default=1) * 1.5
        axes.set_ylim(low, high)
        for index, (agent, points) in enumerate(self.points.items()):
            style, fit = _style(index, None), self.fits[agent]
            for point in points:
                axes.plot(
                    [point.size] * len(point.values), point.values, ".", color=style["color"], alpha=0.35
                )
                if math.isfinite(point.median):
                    # An interval that reaches the unsolved runs leaves the plot.
                    ends = np.clip([point.low, point.high], low, high)
                    axes.plot([point.size] * 2, ends, color=style["color"], lw=1.2)
                    axes.plot(point.size, point.median, **style)
            if fit:
                axes.plot(fit.sizes, fit.factor * np.power(fit.sizes, fit.exponent), **line_style(index))
        axes.set_xticks(sizes[:: math.ceil(len(sizes) / 12)])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 2000 else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: show(value)))
        axes.set_xlabel(self.scaling.argument, parse_math=False)
        axes.set_ylabel(str(self.scaling.metric))
        plain_axes(axes)

    def _draw_strip(self, axes: Axes, lacking: list[str]) -> None:
        words: dict[str, None] = {}
        for index, (agent, points) in enumerate(self.points.items()):
            for point in (point for point in points if len(point.values) < point.runs):
                words |= dict.fromkeys(v for v in self.series[agent][point.size] if isinstance(v, str))
                row, style = lacking.index(agent), _style(index, None)
                axes.plot(point.size, row, markerfacecolor="none", **style)
                text = f"{point.runs - len(point.values)}/{point.runs}"
                axes.annotate(text, (point.size, row), (6, -3), textcoords="offset points", fontsize="small")
        axes.set(ylim=(len(lacking) - 0.4, -0.6), yticks=[], facecolor="0.96")
        axes.set_ylabel(",\n".join(words), rotation=0, ha="right", va="center", fontsize="small")
        axes.tick_params(bottom=False)
        axes.spines[:].set_visible(False)


def _style(index: int, fit: Fit | None) -> dict[str, Any]:
    style = line_style(index) | {"marker": _MARKERS[index % len(_MARKERS)]}
    return style if fit else style | {"linestyle": "none"}
