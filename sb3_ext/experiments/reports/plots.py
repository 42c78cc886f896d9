"""Curves of one run and of a comparison. Figures are made without pyplot, so no global state changes."""

import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator

from gym_hardexplore.rendering.fonts import font_file
from sb3_ext.experiments.reports.intervals import BANDS, DEFAULT_BAND, Estimate, estimate
from sb3_ext.experiments.reports.metrics import CURVES, RunData
from sb3_ext.experiments.reports.tables import write_table
from sb3_ext.experiments.runs import folder as files

# Okabe and Ito's colour-blind safe palette. Line styles differ too, for print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLES = ("-", "--", "-.", ":")
_POINTS = 201
_PANELS_IN_A_ROW = 3

# The finished runs of each agent, in each environment.
Panels = dict[str, dict[str, list[RunData]]]


@dataclass(frozen=True)
class Line:
    """One agent's curve: the median over its ``runs``, at each step or episode in ``x``."""

    axis: str
    x: np.ndarray
    y: Estimate
    runs: list[RunData]

    @classmethod
    def of(cls, curve: str, runs: list[RunData], band: str = DEFAULT_BAND) -> "Line":
        """Read the runs' curves."""
        spec = runs[0].config["run"]
        axis = "steps" if spec.get("full_budget", spec["budget"])["steps"] else "episodes"
        x = np.unique(np.linspace(0, max(run.summary[axis] for run in runs), _POINTS).round())
        return cls(axis, x, estimate(np.array([run.curve(curve, axis, x) for run in runs]), band), runs)


@dataclass(frozen=True)
class Comparison:
    """One kind of curve, for each agent in each environment.

    :param absent: How many of each environment's runs have failed or not finished, and so have no curve.
    """

    title: str
    curve: str
    band: str
    panels: Panels
    absent: Mapping[str, int]

    def write(self, out: Path) -> list[Path]:
        """Write the figure and the numbers behind it."""
        lines, path = self.lines(), out / f"{self.curve}.csv"
        rows = (
            [environment, agent, len(line.runs), line.axis, int(x), *y, self.band]
            for environment, panel in lines.items()
            for agent, line in panel.items()
            for x, *y in zip(line.x, *line.y, strict=True)
        )
        write_table(
            path, ["environment", "agent", "runs", "axis", "x", "median", "low", "high", "band"], rows
        )
        return [*save_both(self.figure(lines), out / self.curve), path]

    def lines(self) -> dict[str, dict[str, Line]]:
        """Each environment's lines, by agent."""
        return {
            environment: {agent: Line.of(self.curve, runs, self.band) for agent, runs in panel.items()}
            for environment, panel in self.panels.items()
        }

    def figure(self, lines: dict[str, dict[str, Line]]) -> Figure:
        """A panel for each environment. An agent has the same colour in all of them."""
        agents = list(dict.fromkeys(agent for panel in lines.values() for agent in panel))
        columns = min(len(lines), _PANELS_IN_A_ROW)
        rows = math.ceil(len(lines) / columns)
        legend = [(agent, Line2D([], [], **line_style(index))) for index, agent in enumerate(agents)]
        figure = titled_figure(self.title, max(7.0, 4.6 * columns), 3.5 * rows, legend)
        for index, (environment, panel) in enumerate(lines.items()):
            axes = figure.add_subplot(rows, columns, index + 1)
            _draw_panel(axes, self.curve, panel, agents)
            note = seeds_note([len(line.runs) for line in panel.values()], self.band)
            if self.absent.get(environment):
                note += f"\nruns that failed or are unfinished, and not drawn: {self.absent[environment]:,}"
            axes.set_title(f"{textwrap.fill(environment, 50)}\n{note}", fontsize=10, parse_math=False)
            if index % columns == 0:
                axes.set_ylabel(CURVES[self.curve])
        return figure


def plot_run(folder: Path, summary: dict[str, Any] | None = None) -> Path:
    """Draw one run's coverage and return, and its regret if it has any."""
    run = RunData(folder, summary)
    names = [name for name in CURVES if name != "regret" or name in run.summary]
    figure = Figure(figsize=(5 * len(names), 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
        _draw_panel(axes, name, {"": Line.of(name, [run])}, [""])
        axes.set_ylabel(CURVES[name])
    spec = run.config["run"]
    figure.suptitle(f"{spec['agent']} on {spec['env_id']}, seed {spec['seed']}", parse_math=False)
    return _save(figure, folder / files.PICTURE)


def titled_figure(title: str, width: float, height: float, legend: Sequence[tuple[str, Line2D]]) -> Figure:
    """An empty figure with ``height`` inches for its panels, between a title and a legend."""
    labels = [textwrap.fill(label, 70) for label, _ in legend]
    per_row = max(1, int(width / (0.8 + 0.085 * min(70, max(map(len, labels))))))
    legend_height = 0.22 * math.ceil(sum(label.count("\n") + 1 for label in labels) / per_row)
    figure = Figure(figsize=(width, height + 0.7 + legend_height), layout="constrained")
    handles = [handle for _, handle in legend]
    # Set afterwards, since a legend skips a label that starts with an underscore.
    drawn = figure.legend(
        handles, ["x"] * len(labels), loc="outside lower center", ncols=per_row, frameon=False
    )
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    figure.suptitle(textwrap.fill(title, int(10 * width)), parse_math=False)
    return figure


def seeds_note(counts: Sequence[int], band: str) -> str:
    """Say what a line and its band are, given the number of runs behind each line."""
    low, high = min(counts), max(counts)
    seeds = f"{low} to {high}" if low < high else high
    return "one seed" if high == 1 else f"median and {BANDS[band]} of {seeds} seeds"


def line_style(index: int) -> dict[str, Any]:
    """How the agent with this number is drawn."""
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _STYLES[index % len(_STYLES)], "lw": 1.8}


def plain_axes(axes: Axes) -> None:
    """A light grid, and no box."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.93")
    axes.set_axisbelow(True)


def save_both(figure: Figure, stem: Path) -> list[Path]:
    """Write a PNG and an SVG. The SVG's words stay text, and the same figure gives the same bytes."""
    png = _save(figure, stem.with_suffix(".png"))
    figure.set_layout_engine("none")  # it is laid out now, which is half the work of drawing
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hardexplore"}):
        return [png, _save(figure, stem.with_suffix(".svg"), metadata={"Date": None})]


def _draw_panel(axes: Axes, curve: str, panel: dict[str, Line], agents: Sequence[str]) -> None:
    for agent, line in panel.items():
        style = line_style(agents.index(agent))
        axes.plot(line.x, line.y.median, **style)
        if len(line.runs) > 1:
            axes.fill_between(line.x, line.y.low, line.y.high, color=style["color"], alpha=0.18, linewidth=0)
        axes.set_xlabel(line.axis.capitalize())
    if curve == "unique_states":
        n_states = {run.config["n_states"] for line in panel.values() for run in line.runs}
        if len(n_states) == 1 and (total := n_states.pop()):
            axes.axhline(total, color="0.55", linewidth=0.8, zorder=1)
            axes.annotate(
                f"all {total:,}", (0, total), (4, 2), textcoords="offset points", color="0.35", fontsize=8
            )
            axes.set_ylim(top=1.08 * total)
        axes.set_ylim(bottom=0)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    plain_axes(axes)


def _save(figure: Figure, path: Path, **options: Any) -> Path:
    for text in figure.findobj(Text):
        if (font := font_file(text.get_text())) != font_file(""):
            text.get_fontproperties().set_file(font)
    with files.replacing(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # font_file has said so, once
        figure.savefig(partial, dpi=120, **options)
    return path
