"""What all figures share. They are made without pyplot, so no global state changes."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from gym_hardexplore.rendering.fonts import font_file
from sb3_ext.experiments.reports.intervals import BANDS
from sb3_ext.experiments.reports.look import Look
from sb3_ext.experiments.runs import folder as files

# Okabe and Ito's colour-blind safe palette, without its pale yellow; then wine, grey and olive.
_COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999999", "#999933"),
)
_STYLES = ("-", "--", "-.", ":")  # for print

Legend = Sequence[tuple[str, Line2D]]


def titled_figure(look: Look, width: float, height: float, legend: Legend = ()) -> Figure:
    """An empty figure between a title and a legend. Unless sized, its panels get ``height`` inches."""
    width, scale = look.size[0] if look.size else width, look.font_size / 10
    labels = [textwrap.fill(label, 70) for label, _ in legend]
    per_row = max(1, int(width / scale / (0.8 + 0.085 * min(70, max(map(len, labels), default=0)))))
    rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / per_row)
    figure = Figure(look.size or (width, height + (0.7 + 0.22 * rows) * scale), layout="constrained")  # type: ignore[arg-type]
    if legend:
        # Set afterwards, since a legend skips a label that starts with an underscore.
        handles, blanks = [handle for _, handle in legend], ["x"] * len(labels)
        drawn = figure.legend(handles, blanks, loc="outside lower center", ncols=per_row, frameon=False)
        for text, label in zip(drawn.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
    if look.title:
        figure.suptitle(textwrap.fill(look.title, int(10 * width / scale)), parse_math=False)
    return figure


def agents_legend(drawn: Sequence[str], agents: Sequence[str]) -> Legend:
    """:param agents: all of the sweep's, so that each keeps its colour in every figure"""
    return [(agent, Line2D([], [], **line_style(i))) for i, agent in enumerate(agents) if agent in drawn]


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


def save_all(figure: Figure, stem: Path) -> list[Path]:
    """Write a PNG, an SVG and a PDF. Words stay text, and the same figure gives the same bytes."""
    png = save(figure, stem.with_suffix(".png"))
    figure.set_layout_engine("none")  # it is laid out now, which is half the work of drawing
    # Publishers refuse the Type 3 fonts that a PDF would otherwise have.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hardexplore", "pdf.fonttype": 42}):
        svg = save(figure, stem.with_suffix(".svg"), metadata={"Date": None})
        return [png, svg, save(figure, stem.with_suffix(".pdf"), metadata={"CreationDate": None})]


def save(figure: Figure, path: Path, **options: Any) -> Path:
    for text in figure.findobj(Text):
        if (font := font_file(text.get_text())) != font_file(""):
            text.get_fontproperties().set_file(font)
    with files.replacing(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # font_file has said so, once
        figure.savefig(partial, dpi=120, **options)
    return path
