"""Make a sweep's tables and plots from what its folder holds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context

from gym_hardexplore.checks import check_choice
from sb3_ext.experiments.reports import bsuite, latex, tables
from sb3_ext.experiments.reports.heatmaps import plot_visit_grids
from sb3_ext.experiments.reports.ledger import publish
from sb3_ext.experiments.reports.look import Look
from sb3_ext.experiments.reports.metrics import CURVES, Metric, RunData, Scaling, Score
from sb3_ext.experiments.reports.plots import Comparison, Panels
from sb3_ext.experiments.reports.scaling import ScalingPlot
from sb3_ext.experiments.reports.tables import Result, Table
from sb3_ext.experiments.runs import folder as files
from sb3_ext.experiments.runs.arguments import labelled

# These are too long to print, so only results.md has them.
EACH_SEED, IMPROVEMENT, NORMALISATION = "Each seed", "Probability of improvement", "Normalisation"


@dataclass(frozen=True)
class Report:
    """A sweep's tables, each with its header first, and the files that were written.

    :param sections: The tables besides the summary, by heading.
    """

    title: str
    table: Table
    sections: dict[str, Table]
    notes: list[str]
    paths: list[Path]


@dataclass(frozen=True)
class _Entry:
    """A run as ``sweep.json`` lists it. Its folder is empty text while it waits for tuning."""

    names: dict[str, Any]
    status: str
    data: RunData | None

    @classmethod
    def read(cls, out: Path, names: dict[str, Any]) -> "_Entry":
        folder = out / names["folder"]
        if names["folder"] and (folder / files.SUMMARY).exists():
            return cls(names, "finished", RunData(folder))
        return cls(names, "failed" if (folder / files.ERROR).exists() else "unfinished", None)

    def result(self, metrics: Sequence[Metric]) -> Result:
        values = [metric.value(self.data) if self.data else self.status for metric in metrics]
        return Result(status=self.status, values=values, **self.names)


def write_report(
    out: Path,
    band: str | None = None,
    scaling: dict[str, Any] | None = None,
    remove_stale: bool = False,
    figures: dict[str, Any] | None = None,
) -> Report:
    """Write the tables and figures. The sweep may still be running.

    :param band: Replaces the experiment's own.
    :param scaling: Keys that replace those of the experiment's ``scaling`` table.
    :param remove_stale: Delete the tables and plots of an earlier report that this one does not replace.
    :param figures: Keys that replace those of its ``figures`` table.
    """
    manifest = files.read_manifest(out)
    manifest |= {"band": band or manifest["band"], "scaling": (manifest["scaling"] or {}) | (scaling or {})}
    look = _look(manifest, figures or {})
    with TemporaryDirectory(prefix=".partial-", dir=out) as drafts, rc_context({"font.size": look.font_size}):
        report = _Draft(out, Path(drafts), manifest, look).write()
        return replace(report, paths=publish(out, report.paths, remove_stale))


def _look(manifest: dict[str, Any], given: dict[str, Any]) -> Look:
    own = {name: value for name, value in manifest["figures"].items() if value is not None}
    labels = dict.fromkeys(run[kind] for kind in ("agent", "environment") for run in manifest["runs"])
    renamed = {check_choice("label", label, labels): name for label, name in given.get("names", {}).items()}
    look = Look(**{"title": manifest["title"], **own, **given, "names": own.get("names", {}) | renamed})
    _check_names(
        "environments", {run["environment"]: look.name(run["environment"]) for run in manifest["runs"]}
    )
    return look


def _check_names(kind: str, names: dict[str, str]) -> dict[str, str]:
    """Two under one name could not be told apart."""
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise ValueError(f"two {kind} cannot both be named {name!r}")
    return names


class _Draft:
    """A report, as it is written into ``drafts``."""

    def __init__(self, out: Path, drafts: Path, manifest: dict[str, Any], look: Look) -> None:
        self.drafts, self.manifest, self.look = drafts, manifest, look
        self.metrics = [Metric.parse(text) for text in manifest["metrics"]]
        self.entries = [_Entry.read(out, names) for names in manifest["runs"]]
        self.trials = [_Entry.read(out, names) for names in manifest["trials"]]
        self.results = [entry.result(self.metrics) for entry in self.entries]
        self.labels = _legend_labels(self.entries, look)
        self.finished = [entry.data for entry in self.entries if entry.data]
        self.paths: list[Path] = []
        self.sections: dict[str, Table] = {}
        self.notes = _held_out_notes(self.entries) + _provenance(self.finished)

    def write(self) -> Report:
        metrics, results, title = self.metrics, self.results, self.manifest["title"]
        tables.write_results(self._path("results.csv"), metrics, results)
        tables.write_summary(self._path("summary.csv"), metrics, results)
        page = self._path("results.md")
        self._write("results.tex", latex.results_table(metrics, results, self.labels, self.look))
        if self.finished:
            self._curves()
            if self.manifest["scaling"]:
                self._scaling()
            if self.manifest["scores"]:
                self._scores()
            if Metric("bsuite_score") in metrics:
                self._bsuite()
        self.sections[EACH_SEED] = tables.seed_table(metrics, results)
        if self.trials:
            tuning_metrics = [Metric.parse(text) for text in self.manifest["tuning_metrics"]]
            trials = [entry.result(tuning_metrics) for entry in self.trials]
            self.sections["Tuning"] = tables.tuning_table(tuning_metrics, trials, results)
            tables.write_results(self._path("tuning.csv"), tuning_metrics, trials)
        summary = tables.summary_table(metrics, results)
        for path in (path for path in self.paths if path.suffix == ".tex"):  # the title names any cut
            path.write_text(f"% {' '.join(title.split())}\n{path.read_text('utf-8')}", encoding="utf-8")
        page.write_text(tables.markdown(title, summary, self.notes, self.sections), encoding="utf-8")
        return Report(title, summary, self.sections, self.notes, self.paths)

    def _curves(self) -> None:
        panels: Panels = {}
        for result, entry in zip(self.results, self.entries, strict=True):
            if entry.data:
                panel = panels.setdefault(result.environment, {})
                panel.setdefault(self.labels[result.agent], []).append(entry.data)
        absent = Counter(result.environment for result in self.results if result.status != "finished")
        for curve in self.manifest["curves"]:
            plot = Comparison(
                self.look, curve, self.manifest["band"], panels, absent, [*self.labels.values()]
            )
            self.paths += plot.write(self.drafts)
            if any(np.isfinite(line.y.median).any() for own in plot.lines.values() for line in own.values()):
                continue
            if curve == "regret":
                self.notes.append('The regret plot is empty: no environment here reports info["regret"].')
            elif curve not in CURVES:
                logged = ", ".join(sorted({name for run in self.finished for name in run.progress}))
                self.notes.append(f"The plot of {curve} is empty. The runs logged: {logged}.")
        self.paths += plot_visit_grids(self.drafts, panels, self.look.light)

    def _scaling(self) -> None:
        keys = {"metric": self.metrics[0], **self.manifest["scaling"]}
        if "argument" not in keys:
            raise ValueError("this experiment has no scaling table; name the argument with --scaling")
        scaling = Scaling(keys["argument"], Metric.parse(keys["metric"]), keys.get("reference"))
        sizes = scaling.sizes(self.manifest["env_args"])
        series: dict[str, dict[float, list[float | str]]] = defaultdict(lambda: defaultdict(list))
        for result in (entry.result([scaling.metric]) for entry in self.entries):
            if result.environment in sizes:
                series[self.labels[result.agent]][sizes[result.environment]] += result.values
        plot = ScalingPlot(self.look, scaling, self.manifest["band"], series)
        self.sections["Scaling"] = plot.table()
        self.paths += plot.write(self.drafts)

    def _scores(self) -> None:
        from sb3_ext.experiments.reports.scores import Scoreboard, normalisation_table, score_matrices  # slow

        scores = {
            task: Score(Metric.parse(own["metric"]), own["low"], own["high"])
            for task, own in self.manifest["scores"].items()
        }
        results = [entry.result([scores[entry.names["environment"]].metric]) for entry in self.entries]
        by_seed, notes = score_matrices(results, scores)
        self.notes += notes
        if by_seed:
            board = Scoreboard(self.look, list(scores), by_seed, self.labels)
            self.sections["Normalised scores across tasks, with 95% intervals"] = board.table()
            self.sections[IMPROVEMENT] = board.improvement_table()
            self.paths += board.write(self.drafts)
        self.sections[NORMALISATION] = normalisation_table(scores)

    def _bsuite(self) -> None:
        runs, logs = [], []
        for entry in self.entries:
            result = entry.result([Metric("bsuite_score")])
            task = (self.manifest[key][result.environment] for key in ("env_ids", "env_args"))
            runs.append((result.agent, bsuite.experiment_of(*task), result.environment, result.values[0]))
            if run := entry.data:
                log = bsuite.bsuite_log(run.config["run"], run.episodes)
                logs.append(log.assign(agent=result.agent, seed=result.seed))
        if others := sum(not bsuite.is_official(run.config["run"]) for run in self.finished):
            self.notes.append(f"Runs whose setting or budget is not one of bsuite's: {others:,}.")
        header, *rows = self.sections["bsuite's scores"] = bsuite.score_table(runs)
        tables.write_table(self._path("bsuite.csv"), header, rows)
        cells = [[latex.text(self.labels[agent]), *values] for agent, *values in rows]
        self._write("bsuite.tex", latex.tabular(header, [cells]))
        frame = pd.concat(logs)
        tables.write_table(self._path("bsuite-logs.csv"), [*frame], frame.itertuples(index=False), figures=17)

    def _path(self, name: str) -> Path:
        self.paths.append(self.drafts / name)
        return self.paths[-1]

    def _write(self, name: str, text: str) -> None:
        self._path(name).write_text(text, encoding="utf-8")


def _held_out_notes(entries: Sequence[_Entry]) -> list[str]:
    """What sets each environment's held-out levels apart."""
    given = {e.names["environment"]: e.data.summary.get("held_out_args") for e in entries if e.data}
    return [f"The held-out levels of {task} have {text}." for task, text in given.items() if text]


def _provenance(runs: Sequence[RunData]) -> list[str]:
    """Whatever makes these runs less alike than they seem."""
    notes = []
    if resumed := sum(bool(run.summary.get("resumes")) for run in runs):
        notes.append(f"Runs that were resumed, and so differ from unbroken ones: {resumed:,}.")
    for source, count in Counter(run.summary.get("stored_in") for run in runs).items():
        notes += [f"Runs that were taken from {source}, and not trained here: {count:,}."] if source else []
    versions = defaultdict(set)
    for run in runs:
        for library, version in run.config.get("versions", {}).items():
            versions[library].add(version)
    if mixed := [f"{name} ({', '.join(sorted(own))})" for name, own in versions.items() if len(own) > 1]:
        notes.append(f"The runs differ in their versions of {', '.join(mixed)}.")
    return notes


def _legend_labels(entries: Sequence[_Entry], look: Look) -> dict[str, str]:
    """Each agent's name, or its label with its tuned setting if that is the same in every environment."""
    settings = defaultdict(set)
    for entry in entries:
        settings[entry.names["agent"]].add("" if look.short_legends else entry.names["setting"])
    full = {a: labelled(a, min(each) if len(each) == 1 else "tuned") for a, each in settings.items()}
    labels = {agent: look.names.get(agent, label) for agent, label in full.items()}
    is_distinct = len(set(labels.values())) == len(labels)
    return labels if is_distinct else _check_names("agents", {agent: look.name(agent) for agent in full})
