"""Visit heatmaps of one run and of a comparison, from the maps that run folders hold."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gym_hardexplore.geometry import VisitMap
from gym_hardexplore.rendering import style
from gym_hardexplore.rendering.frame import view_of
from sb3_ext.experiments.reports.metrics import RunData
from sb3_ext.experiments.reports.plots import Panels, plot_run
from sb3_ext.experiments.runs import folder as files

MAX_PANELS = 36
PANEL_WIDTH = 480
LABEL_HEIGHT = 64
GAP = 8


def read_visits(folder: Path) -> VisitMap | None:
    """The run's visits, if its environment has a geometry."""
    path = folder / files.VISITS
    return VisitMap.from_dict(files.read_json(path)) if path.exists() else None


def draw_run(folder: Path, summary: dict[str, Any] | None = None) -> list[Path]:
    """Draw one run's curves and, if it has one, its heatmap."""
    return list(filter(None, (plot_run(folder, summary), plot_visits(folder))))


def plot_visits(folder: Path) -> Path | None:
    """Draw one run's heatmap, if it has one."""
    visits = read_visits(folder)
    if visits is None:
        return None
    run = files.read_config(folder)["run"]
    caption = f"{run['agent']}, seed {run['seed']}: {visits.coverage()}"
    return _save(visits.heatmap(caption=caption), folder / files.HEATMAP)


def plot_visit_grids(out: Path, panels: Panels, light: bool = False) -> list[Path]:
    """For each environment that has a geometry, draw every agent's median run on one colour scale."""
    paths: list[Path] = []
    for number, (environment, panel) in enumerate(panels.items(), start=1):
        chosen = [run for agent, runs in panel.items() if (run := _median_run(agent, runs))][:MAX_PANELS]
        if chosen:
            path = out / f"visits-{files.slug(environment)}.png"
            while path in paths:  # labels may differ only in punctuation
                path = path.with_stem(f"{path.stem}-{number}")
            paths.append(_save(_grid(chosen, light), path))
    return paths


def _median_run(agent: str, runs: Sequence[RunData]) -> tuple[str, str, VisitMap] | None:
    """By the cells seen. Of an even number of runs, the lower middle one."""
    maps = [(visits, run) for run in runs if (visits := read_visits(run.folder))]
    if not maps:
        return None
    visits, run = sorted(maps, key=lambda pair: len(pair[0].visits))[(len(maps) - 1) // 2]
    note = f"seed {run.config['run']['seed']}" + f", the median of {len(maps)}" * (len(maps) > 1)
    return agent, f"{note}; {run.summary['steps']:,} steps", visits


def _grid(chosen: Sequence[tuple[str, str, VisitMap]], light: bool) -> np.ndarray:
    most = max(max(visits.visits.values(), default=1) for *_, visits in chosen)
    usual = view_of(chosen[0][2].env).default_size
    size = width, height = PANEL_WIDTH, PANEL_WIDTH * usual[1] // usual[0]
    columns = len(chosen) if len(chosen) <= 3 else math.ceil(math.sqrt(len(chosen)))
    across, down = width + GAP, LABEL_HEIGHT + height + GAP
    frame = style.blank((GAP + columns * across, math.ceil(len(chosen) / columns) * down))
    surface, pictures = style.surface_of(frame), {}
    for index, (agent, note, visits) in enumerate(chosen):
        left, top = GAP + index % columns * across, LABEL_HEIGHT + index // columns * down
        pictures[top, left] = visits.heatmap(size, most=most, light=light)
        x, room = left + 15, width - 30
        style.write(surface, note, 12, style.MUTED, room=room, bottomleft=(x, top - 5))
        lines = textwrap.wrap(agent, 58, max_lines=2, placeholder="…")
        points = 17 if len(agent) <= 40 else 13
        for row, line in enumerate(reversed(lines)):
            style.write(surface, line, points, bold=True, room=room, bottomleft=(x, top - 22 - 17 * row))
    frame = style.lightened(frame) if light else frame
    for (top, left), picture in pictures.items():
        frame[top : top + height, left : left + width] = picture
    return frame


def _save(frame: np.ndarray, path: Path) -> Path:
    with files.replacing(path) as partial:
        Image.fromarray(frame).save(partial)
    return path
