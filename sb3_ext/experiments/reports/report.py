"""Make a sweep's tables and plots from what its folder holds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sb3_ext.experiments.reports import tables
from sb3_ext.experiments.reports.heatmaps import plot_visit_grids
from sb3_ext.experiments.reports.ledger import publish
from sb3_ext.experiments.reports.metrics import Metric, RunData, Scaling
from sb3_ext.experiments.reports.plots import Comparison, Panels
from sb3_ext.experiments.reports.scaling import ScalingPlot
from sb3_ext.experiments.reports.tables import Result, Table
from sb3_ext.experiments.runs import folder as files
from sb3_ext.experiments.runs.arguments import labelled


@dataclass(frozen=True)
class Report:
    """A sweep's tables, header first or empty, and the files that were written."""

    title: str
    table: Table
    tuning: Table
    exponents: Table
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
    out: Path, band: str | None = None, scaling: dict[str, Any] | None = None, remove_stale: bool = False
) -> Report:
    """Write the tables, curves, scaling plot and heatmaps. The sweep may still be running.

    :param band: Replaces the experiment's own.
    :param scaling: Keys that replace those of the experiment's ``scaling`` table.
    :param remove_stale: Delete the tables and plots of an earlier report that this one does not replace.
    """
    with TemporaryDirectory(prefix=".partial-", dir=out) as drafts:
        report = _draft_report(out, Path(drafts), band, scaling)
        return replace(report, paths=publish(out, report.paths, remove_stale))


def _draft_report(out: Path, drafts: Path, band: str | None, scaling: dict[str, Any] | None) -> Report:
    manifest = files.read_json(out / files.MANIFEST)
    title, band = manifest["title"], band or manifest["band"]
    metrics = [Metric.parse(text) for text in manifest["metrics"]]
    entries = [_Entry.read(out, names) for names in manifest["runs"]]
    results, labels = [entry.result(metrics) for entry in entries], _legend_labels(entries)

    paths = [drafts / "results.csv", drafts / "summary.csv", drafts / "results.md"]
    tables.write_results(paths[0], metrics, results)
    tables.write_summary(paths[1], metrics, results)
    tuning: Table = []
    if manifest["trials"]:
        tuning_metrics = [Metric.parse(text) for text in manifest["tuning_metrics"]]
        trials = [_Entry.read(out, names).result(tuning_metrics) for names in manifest["trials"]]
        tuning = tables.tuning_table(tuning_metrics, trials, results)
        paths.append(drafts / "tuning.csv")
        tables.write_results(paths[-1], tuning_metrics, trials)

    panels: Panels = {}
    for result, entry in zip(results, entries, strict=True):
        if entry.data:
            panels.setdefault(result.environment, {}).setdefault(labels[result.agent], []).append(entry.data)
    exponents: Table = []
    if panels:
        absent = Counter(result.environment for result in results if result.status != "finished")
        for curve in manifest["curves"]:
            paths += Comparison(title, curve, band, panels, absent).write(drafts)
        if keys := (manifest["scaling"] or {}) | (scaling or {}):
            plot = _scaling_plot(
                title, band, {"metric": metrics[0], **keys}, entries, labels, manifest["env_args"]
            )
            exponents = plot.table()
            paths += plot.write(drafts)
        paths += plot_visit_grids(drafts, panels)

    resumed = sum(bool(entry.data and entry.data.summary.get("resumes")) for entry in entries)
    notes = [f"Runs that were resumed, and so differ from unbroken ones: {resumed:,}."] if resumed else []
    finished = [entry.data.summary for entry in entries if entry.data]
    if "regret" in manifest["curves"] and finished and not any("regret" in each for each in finished):
        notes.append('The regret plot is empty: no environment here reports info["regret"].')
    summary = tables.summary_table(metrics, results)
    sections = {"Scaling": exponents, "Each seed": tables.seed_table(metrics, results), "Tuning": tuning}
    with files.replacing(paths[2]) as partial:
        partial.write_text(tables.markdown(title, summary, notes, sections), encoding="utf-8")
    return Report(title, summary, tuning, exponents, notes, paths)


def _legend_labels(entries: Sequence[_Entry]) -> dict[str, str]:
    """Each agent's label, with its tuned setting if that is the same in every environment."""
    settings = defaultdict(set)
    for entry in entries:
        settings[entry.names["agent"]].add(entry.names.get("setting", ""))
    labels = {
        agent: labelled(agent, min(each) if len(each) == 1 else "tuned") for agent, each in settings.items()
    }
    # Two agents under one label would be drawn as one.
    return labels if len(set(labels.values())) == len(labels) else {agent: agent for agent in labels}


def _scaling_plot(
    title: str,
    band: str,
    keys: dict[str, Any],
    entries: Sequence[_Entry],
    labels: dict[str, str],
    env_args: dict[str, Any],
) -> ScalingPlot:
    if "argument" not in keys:
        raise ValueError("this experiment has no scaling table; name the argument with --scaling")
    scaling = Scaling(keys["argument"], Metric.parse(keys["metric"]), keys.get("reference"))
    sizes = scaling.sizes(env_args)
    series: dict[str, dict[float, list[float | str]]] = defaultdict(lambda: defaultdict(list))
    for result in (entry.result([scaling.metric]) for entry in entries):
        if result.environment in sizes:
            series[labels[result.agent]][sizes[result.environment]] += result.values
    return ScalingPlot(title, scaling, band, series)
