"""Pictures of one run and of a comparison. Figures are made without pyplot, so no global state changes."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from sb3_ext.experiments import folder as files
from sb3_ext.experiments.metrics import CURVES, RunData

# Okabe and Ito's colour-blind safe palette. Line styles differ too, for print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLES = ("-", "--", "-.", ":")
_POINTS = 500
_PANELS_IN_A_ROW = 3

# The finished runs of each agent, in each environment.
Panels = dict[str, dict[str, list[RunData]]]


def plot_run(folder: Path, summary: dict[str, Any] | None = None) -> Path:
    """Draw one run's coverage and return, and its regret if it has any."""
    run = RunData(folder, summary)
    names = [name for name in CURVES if name != "regret" or name in run.summary]
    figure = Figure(figsize=(5 * len(names), 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
        draw_panel(axes, name, {"": [run]}, [""])
        axes.set_ylabel(CURVES[name])
    spec = run.config["run"]
    figure.suptitle(f"{spec['agent']} on {spec['env_id']}, seed {spec['seed']}", parse_math=False)
    return _save(figure, folder / files.PICTURE)


def plot_comparison(path: Path, title: str, curve: str, panels: Panels) -> Path:
    """Draw each agent's median curve and interquartile band, with a panel for each environment."""
    return _save(comparison_figure(title, curve, panels), path)


def comparison_figure(title: str, curve: str, panels: Panels) -> Figure:
    """The figure that ``plot_comparison`` saves."""
    agents = list(dict.fromkeys(agent for panel in panels.values() for agent in panel))
    columns = min(len(panels), _PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    width = max(7.0, 4.6 * columns)
    labels = [textwrap.fill(agent, 70) for agent in agents]
    per_row = max(1, int(width / (0.8 + 0.085 * min(70, max(map(len, labels))))))
    legend_height = 0.22 * math.ceil(len(agents) / per_row)
    figure = Figure(figsize=(width, 3.5 * rows + 0.7 + legend_height), layout="constrained")
    for index, (environment, panel) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        draw_panel(axes, curve, panel, agents)
        seeds = sorted({len(runs) for runs in panel.values()})
        count = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else seeds[0]
        note = "one seed" if seeds == [1] else f"median and quartiles of {count} seeds"
        axes.set_title(f"{textwrap.fill(environment, 50)}\n{note}", fontsize=10, parse_math=False)
        if index % columns == 0:
            axes.set_ylabel(CURVES[curve])
    handles = [Line2D([], [], **_style(index)) for index in range(len(agents))]
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=per_row, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.suptitle(textwrap.fill(title, int(10 * width)), parse_math=False)
    return figure


def draw_panel(axes: Axes, curve: str, panel: dict[str, list[RunData]], agents: Sequence[str]) -> None:
    """Draw one environment. ``agents`` fixes the colours, which are then the same in every panel."""
    every_run = [run for runs in panel.values() for run in runs]
    axis = "steps" if every_run[0].config["run"]["budget"]["steps"] else "episodes"
    for agent, runs in panel.items():
        grid = np.unique(np.linspace(0, max(run.summary[axis] for run in runs), _POINTS).round())
        curves = np.array([run.curve(curve, axis, grid) for run in runs])
        low, median, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
        style = _style(agents.index(agent))
        axes.plot(grid, median, **style)
        if len(runs) > 1:
            axes.fill_between(grid, low, high, color=style["color"], alpha=0.18, linewidth=0)
    if curve == "unique_states":
        n_states = {run.config["n_states"] for run in every_run}
        if len(n_states) == 1 and (total := n_states.pop()):
            axes.axhline(total, color="0.55", linewidth=0.8, zorder=1)
            axes.annotate(
                f"all {total:,}",
                (0, total),
                (4, 2),
                textcoords="offset points",
                color="0.35",
                fontsize=8,
            )
            axes.set_ylim(top=1.08 * total)
        axes.set_ylim(bottom=0)
    axes.set_xlim(left=0)
    axes.set_xlabel(axis.capitalize())
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.93")
    axes.set_axisbelow(True)


def _style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _STYLES[index % len(_STYLES)], "lw": 1.8}


def _save(figure: Figure, path: Path) -> Path:
    with files.replacing(path) as partial:
        figure.savefig(partial, dpi=120)
    return path
