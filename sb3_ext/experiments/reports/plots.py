"""Curves of one run and of a comparison."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from sb3_ext.experiments.reports import figures
from sb3_ext.experiments.reports.intervals import DEFAULT_BAND, Estimate, estimate
from sb3_ext.experiments.reports.look import Look
from sb3_ext.experiments.reports.metrics import CURVES, LOGGED, RunData, curve_stem
from sb3_ext.experiments.reports.tables import write_table
from sb3_ext.experiments.runs import folder as files

_POINTS = 201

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
    :param agents: All of the sweep's, in the order of their colours.
    """

    look: Look
    curve: str
    band: str
    panels: Panels
    absent: Mapping[str, int]
    agents: Sequence[str]

    def write(self, out: Path) -> list[Path]:
        """Write the figure and the numbers behind it."""
        stem = out / curve_stem(self.curve)
        rows = (
            [environment, agent, len(line.runs), line.axis, int(x), *y, self.band]
            for environment, panel in self.lines.items()
            for agent, line in panel.items()
            for x, *y in zip(line.x, *line.y, strict=True)
        )
        columns = ["environment", "agent", "runs", "axis", "x", "median", "low", "high", "band"]
        write_table(stem.with_suffix(".csv"), columns, rows)
        return [*figures.save_all(self.figure(), stem), stem.with_suffix(".csv")]

    @cached_property
    def lines(self) -> dict[str, dict[str, Line]]:
        """Each environment's lines, by agent."""
        return {
            environment: {agent: Line.of(self.curve, runs, self.band) for agent, runs in panel.items()}
            for environment, panel in self.panels.items()
        }

    def figure(self) -> Figure:
        """A panel for each environment."""
        look, columns = self.look, min(len(self.lines), self.look.columns)
        rows = math.ceil(len(self.lines) / columns)
        drawn = [agent for panel in self.lines.values() for agent in panel]
        legend = figures.agents_legend(drawn, self.agents)
        figure = figures.titled_figure(look, max(7.0, 4.6 * columns), 3.5 * rows, legend)
        letters = int(110 * figure.get_figwidth() / columns / look.font_size)  # that fit across a panel
        for index, (environment, panel) in enumerate(self.lines.items()):
            axes = figure.add_subplot(rows, columns, index + 1)
            _draw_panel(axes, self.curve, panel, self.agents, is_narrow=letters < 40)
            title = [look.name(environment)]
            if look.captions:
                title.append(figures.seeds_note([len(line.runs) for line in panel.values()], self.band))
            if self.absent.get(environment):
                title.append(
                    f"runs that failed or are unfinished, and not drawn: {self.absent[environment]:,}"
                )
            text = "\n".join(textwrap.fill(part, max(letters, 10) + 5) for part in title)
            axes.set_title(text, fontsize="medium", parse_math=False)
            if index % columns == 0:
                axes.set_ylabel(CURVES.get(self.curve, self.curve.removeprefix(LOGGED)), parse_math=False)
        return figure


def plot_run(folder: Path, summary: dict[str, Any] | None = None) -> Path:
    """Draw one run's coverage and return, and its regret and greedy return if it has them."""
    run = RunData(folder, summary)
    spec = run.config["run"]
    lacking = {"regret": "regret" not in run.summary, "greedy_return": "eval_every" not in spec}
    names = [name for name in CURVES if not lacking.get(name)]
    figure = Figure(figsize=(5 * len(names), 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
        _draw_panel(axes, name, {"": Line.of(name, [run])}, [""])
        axes.set_ylabel(CURVES[name])
    figure.suptitle(f"{spec['agent']} on {spec['env_id']}, seed {spec['seed']}", parse_math=False)
    return figures.save(figure, folder / files.PICTURE)


def _draw_panel(
    axes: Axes, curve: str, panel: dict[str, Line], agents: Sequence[str], is_narrow: bool = False
) -> None:
    for agent, line in panel.items():
        style = figures.line_style(agents.index(agent))
        if is_narrow:
            style["lw"] = 1.1
        axes.plot(line.x, line.y.median, **style)
        if len(line.runs) > 1:
            axes.fill_between(line.x, line.y.low, line.y.high, color=style["color"], alpha=0.18, linewidth=0)
        axes.set_xlabel(line.axis.capitalize())
    if curve == "unique_states":
        n_states = {run.config["n_states"] for line in panel.values() for run in line.runs}
        if len(n_states) == 1 and (total := n_states.pop()):
            axes.axhline(total, color="0.55", linewidth=0.8, zorder=1)
            axes.annotate(
                f"all {total:,}",
                (0, total),
                (4, 2),
                textcoords="offset points",
                color="0.35",
                fontsize="small",
            )
            axes.set_ylim(top=1.08 * total)
        axes.set_ylim(bottom=0)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(3 if is_narrow else 5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(
        EngFormatter(sep="") if is_narrow else FuncFormatter(lambda x, _: f"{x:,.0f}")
    )
    figures.plain_axes(axes)
