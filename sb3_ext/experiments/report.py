"""Make a sweep's tables and plots from what its folder holds."""

from dataclasses import dataclass
from pathlib import Path

from sb3_ext.experiments import folder as files
from sb3_ext.experiments.heatmaps import plot_visit_grids
from sb3_ext.experiments.metrics import Metric, RunData
from sb3_ext.experiments.plots import Panels, plot_comparison
from sb3_ext.experiments.tables import Result, markdown, summary_table, write_results

MANIFEST = "sweep.json"


@dataclass(frozen=True)
class Report:
    """The summary table, header first, and the files that were written."""

    title: str
    table: list[list[str]]
    paths: list[Path]


def write_report(out: Path) -> Report:
    """Write ``results.csv``, ``results.md``, the curves and the heatmaps. The sweep may still be running."""
    manifest = files.read_json(out / MANIFEST)
    title, metrics = manifest["title"], [Metric.parse(text) for text in manifest["metrics"]]
    results: list[Result] = []
    panels: Panels = {}
    for entry in manifest["runs"]:
        folder = out / entry["folder"]
        if (folder / files.SUMMARY).exists():
            run = RunData(folder)
            panels.setdefault(entry["environment"], {}).setdefault(entry["agent"], []).append(run)
            results.append(
                Result(status="finished", values=[metric.value(run) for metric in metrics], **entry)
            )
        else:
            status = "failed" if (folder / files.ERROR).exists() else "unfinished"
            results.append(Result(status=status, values=[status] * len(metrics), **entry))
    paths = [out / "results.csv", out / "results.md"]
    write_results(paths[0], metrics, results)
    with files.replacing(paths[1]) as partial:
        partial.write_text(markdown(title, metrics, results), encoding="utf-8")
    if panels:
        paths += [plot_comparison(out / f"{curve}.png", title, curve, panels) for curve in manifest["curves"]]
        paths += plot_visit_grids(out, panels)
    return Report(title, summary_table(metrics, results), paths)
