"""A sweep's results across its tasks: normalised scores, with their tables and figures."""

import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sb3_ext.experiments.reports import latex
from sb3_ext.experiments.reports.aggregates import STATISTICS, Interval, aggregate, improvement, profile
from sb3_ext.experiments.reports.figures import agents_legend, line_style, plain_axes, save_all, titled_figure
from sb3_ext.experiments.reports.look import Look
from sb3_ext.experiments.reports.metrics import Score
from sb3_ext.experiments.reports.tables import Result, Table, show, write_table

# With more agents, only the first is compared with each of the others.
MAX_AGENTS_IN_PAIRS = 12
_THRESHOLDS = 101


def score_matrices(
    results: Sequence[Result], scores: Mapping[str, Score]
) -> tuple[dict[str, dict[int, list[float]]], list[str]]:
    """For each agent and seed, the score on each task; and notes on the seeds that are left out.

    :param results: each with one value, of its environment's score
    """
    by_seed: dict[str, dict[int, dict[str, float]]] = defaultdict(dict)
    ended: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        by_seed[result.agent][result.seed] = {}
        ended[result.environment] += [result] * (result.status != "unfinished")
    for task, own in ended.items():
        try:
            found = scores[task].of([result.values[0] for result in own], task)
        except ValueError as error:  # known only after training, so the other tables must not be lost
            return {}, [f"There are no scores: {error}."]
        for result, score in zip(own, found, strict=True):
            by_seed[result.agent][result.seed][task] = score
    matrices, notes = {}, []
    for agent, rows in by_seed.items():
        # A seed that lacks a task would give the others more weight.
        whole = {
            seed: [row[task] for task in scores] for seed, row in rows.items() if len(row) == len(scores)
        }
        if whole:
            matrices[agent] = whole
        if lacking := [str(seed) for seed in rows if seed not in whole]:
            notes.append(f"Not scored, until every task has finished: {agent}, seeds {', '.join(lacking)}.")
    if failed := sum(result.status == "failed" for result in results):
        notes.append(f"Runs that failed, and so score 0 at most: {failed:,}.")
    return matrices, notes


def normalisation_table(scores: Mapping[str, Score]) -> Table:
    rows = ([task, str(score.metric), show(score.low), show(score.high)] for task, score in scores.items())
    return [["Environment", "Metric", "Scores 0", "Scores 1"], *rows]


@dataclass(frozen=True)
class Scoreboard:
    """:param labels: What figures call every agent of the sweep, in the order of their colours."""

    look: Look
    tasks: list[str]
    by_seed: Mapping[str, Mapping[int, list[float]]]
    labels: Mapping[str, str]

    @cached_property
    def matrices(self) -> dict[str, np.ndarray]:
        return {agent: np.array(list(rows.values())) for agent, rows in self.by_seed.items()}

    @cached_property
    def aggregates(self) -> dict[str, Interval]:
        """The best interquartile mean first."""
        found = {agent: aggregate(matrix) for agent, matrix in self.matrices.items()}
        return dict(sorted(found.items(), key=lambda item: -item[1].value[0]))

    @cached_property
    def improvements(self) -> dict[tuple[str, str], Interval]:
        agents = list(self.matrices)
        pairs = list(itertools.combinations(agents, 2))
        pairs = pairs if len(agents) <= MAX_AGENTS_IN_PAIRS else pairs[: len(agents) - 1]
        return {(x, y): improvement(self.matrices[x], self.matrices[y]) for x, y in pairs}

    @property
    def _caption(self) -> str:
        has_intervals = any(len(matrix) > 1 for matrix in self.matrices.values())
        return "95% stratified bootstrap intervals" if has_intervals else "one seed, so no intervals"

    def table(self) -> Table:
        rows = (
            [agent, str(len(self.matrices[agent])), *map(_with_interval, *found)]
            for agent, found in self.aggregates.items()
        )
        return [["Agent", "Seeds", *STATISTICS], *rows]

    def improvement_table(self) -> Table:
        rows = [[x, y, _with_interval(*found)] for (x, y), found in self.improvements.items()]
        return [["Agent", "Against", "Probability of improvement"], *rows] if rows else []

    def write(self, out: Path) -> list[Path]:
        """Write each figure, the numbers behind it, and the tables as LaTeX."""
        everything = np.concatenate([*self.matrices.values(), [[0] * len(self.tasks), [1] * len(self.tasks)]])
        thresholds = np.linspace(everything.min(), everything.max(), _THRESHOLDS)
        profiles = {agent: profile(matrix, thresholds) for agent, matrix in self.matrices.items()}
        ends = "low", "high"
        numbers: dict[str, Any] = {
            "scores": [
                ("agent", "seeds", "statistic", "value", *ends),
                *(
                    (agent, len(self.matrices[agent]), *row)
                    for agent, found in self.aggregates.items()
                    for row in zip(STATISTICS, *found, strict=True)
                ),
            ],
            "scores-by-run": [
                ("agent", "seed", "environment", "score"),
                *(
                    (agent, seed, *cell)
                    for agent, rows in self.by_seed.items()
                    for seed, row in rows.items()
                    for cell in zip(self.tasks, row, strict=True)
                ),
            ],
            "profiles": [
                ("agent", "threshold", "share_above", *ends),
                *((a, *row) for a, found in profiles.items() for row in zip(thresholds, *found, strict=True)),
            ],
        }
        paths = [*save_all(self._aggregates_figure(), out / "scores"), out / "scores.tex"]
        paths[-1].write_text(self._latex(self.table(), 1), encoding="utf-8")
        paths += save_all(self._profiles_figure(thresholds, profiles), out / "profiles")
        if self.improvements:
            rows = ((*pair, *map(float, found)) for pair, found in self.improvements.items())
            numbers["improvement"] = [("agent", "against", "probability", *ends), *rows]
            paths += [*save_all(self._improvement_figure(), out / "improvement"), out / "improvement.tex"]
            paths[-1].write_text(self._latex(self.improvement_table(), 2), encoding="utf-8")
        for stem, (header, *body) in numbers.items():
            paths.append(out / f"{stem}.csv")
            write_table(paths[-1], header, body)
        return paths

    def _latex(self, table: Table, n_labels: int) -> str:
        rows = [
            [
                *(latex.text(self.labels[agent]) for agent in row[:n_labels]),
                *map(latex.numbers, row[n_labels:]),
            ]
            for row in table[1:]
        ]
        return latex.tabular(table[0], [rows], n_labels)

    def _aggregates_figure(self) -> Figure:
        figure = titled_figure(self.look, 11, 0.8 + 0.3 * len(self.aggregates))
        panels = figure.subplots(1, len(STATISTICS), sharey=True)
        for index, (axes, name) in enumerate(zip(panels, STATISTICS, strict=True)):
            self._draw_intervals(axes, {a: [part[index] for part in i] for a, i in self.aggregates.items()})
            axes.set_title(name, fontsize="medium")
        caption = f" across tasks: {self._caption}" * self.look.captions
        figure.supxlabel(f"Normalised score{caption}", fontsize="medium")
        return figure

    def _improvement_figure(self) -> Figure:
        first = next(iter(self.matrices))
        rows = {y: found for (x, y), found in self.improvements.items() if x == first}
        figure = titled_figure(self.look, 7, 0.9 + 0.3 * len(rows))
        axes = figure.subplots()
        self._draw_intervals(axes, rows)
        axes.axvline(0.5, color="0.55", linewidth=0.8, zorder=1)
        axes.set_xlim(-0.03, 1.03)
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
        label = f"Probability that {self.labels[first]} scores higher"
        # Matplotlib's own wrapping would read the label as maths.
        letters = int(100 * figure.get_figwidth() / self.look.font_size)
        axes.set_xlabel(textwrap.fill(label, letters), parse_math=False)
        axes.set_title(self._caption * self.look.captions, fontsize="medium")
        return figure

    def _profiles_figure(self, thresholds: np.ndarray, profiles: Mapping[str, Interval]) -> Figure:
        legend = agents_legend([self.labels[agent] for agent in profiles], list(self.labels.values()))
        figure = titled_figure(self.look, 7, 3.8, legend)
        axes = figure.subplots()
        for agent, found in profiles.items():
            style = self._style(agent)
            axes.step(thresholds, found.value, where="post", **style)
            axes.fill_between(thresholds, *found[1:], step="post", color=style["color"], alpha=0.12, lw=0)
        axes.set(xlabel="Normalised score", ylabel="Share of runs above it", ylim=(-0.02, 1.02))
        axes.set_title(self._caption * self.look.captions, fontsize="medium")
        plain_axes(axes)
        return figure

    def _draw_intervals(self, axes: Axes, rows: Mapping[str, Sequence[Any]]) -> None:
        for place, (agent, (value, low, high)) in enumerate(rows.items()):
            colour = self._style(agent)["color"]
            if not math.isnan(low):
                (bar,) = axes.barh(place, high - low, 0.6, low, color=colour, alpha=0.45)
                bar.sticky_edges.x.clear()
            axes.plot(value, place, "o", color=colour, markersize=4)
        axes.set_yticks(range(len(rows)), [self.labels[agent] for agent in rows], parse_math=False)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        plain_axes(axes)

    def _style(self, agent: str) -> dict[str, Any]:
        return line_style(list(self.labels).index(agent))


def _with_interval(value: Any, low: Any, high: Any) -> str:
    return f"{value:z.2f}" + ("" if math.isnan(low) else f" [{low:z.2f}, {high:z.2f}]")
