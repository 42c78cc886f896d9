"""Tables as LaTeX: a bare ``tabular`` for a paper to input, which needs only booktabs."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from sb3_ext.experiments.reports.intervals import estimate
from sb3_ext.experiments.reports.look import Look
from sb3_ext.experiments.reports.metrics import Metric
from sb3_ext.experiments.reports.tables import Result, Table, show

_COMMANDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
    "`": "textasciigrave",
    "'": "textquotesingle",
}
_ESCAPES = str.maketrans(
    {character: f"\\{command}{{}}" for character, command in _COMMANDS.items()}
    | {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, the last row's line break would take these for its own arguments.
    | {character: f"{{{character}}}" for character in "[*"}
    | {'"': r"\texttt{\char34}"}
)


def text(label: str) -> str:
    """``label``, such that LaTeX prints it as it is."""
    return re.sub(r"(?<=[-,])(?=[-,])", r"\\kern0pt{}", label.translate(_ESCAPES))  # -- would be a dash


def numbers(cell: str) -> str:
    """Numbers with real minus signs, and any interval after them in smaller type."""
    return re.sub(r" (\[.*\])", r" {\\scriptsize \1}", re.sub(r"(?<!e)-(?=[0-9])", "$-$", cell))


def tabular(header: Sequence[str], blocks: Sequence[Table], n_labels: int = 1) -> str:
    """:param blocks: rows that are already LaTeX, with a rule between one block and the next"""
    columns = "l" * n_labels + "r" * (len(header) - n_labels)
    body = "\\midrule\n".join(
        "".join(f"{' & '.join(row)} \\\\\n" for row in block)
        for block in ([list(map(text, header))], *blocks)
    )
    return f"\\begin{{tabular}}{{{columns}}}\n\\toprule\n{body}\\bottomrule\n\\end{{tabular}}\n"


def results_table(
    metrics: Sequence[Metric], results: Sequence[Result], labels: Mapping[str, str], look: Look
) -> str:
    """For each metric, a row for each environment and a column for each agent. The best median is bold."""
    runs: dict[str, dict[str, list[Result]]] = {}
    for result in results:
        runs.setdefault(result.environment, {agent: [] for agent in labels})[result.agent].append(result)
    blocks = []
    for index, metric in enumerate(metrics):
        block = [[f"\\multicolumn{{{len(labels) + 1}}}{{l}}{{\\emph{{{text(str(metric))}}}}}"]]
        for environment, groups in runs.items():
            values = [[result.values[index] for result in group] for group in groups.values()]
            block.append([text(look.name(environment)), *_row(metric, values)])
        blocks.append(block)
    note = "% The median over seeds, and its standard error. (k/n) counts the runs that have a value.\n"
    return note + tabular(["", *labels.values()], blocks)


def _row(metric: Metric, groups: Sequence[Sequence[float | str]]) -> list[str]:
    found = [estimate(np.array(metric.ranked(values or [""]), float), "se") for values in groups]
    medians = [float(each.median) for each in found]
    best = (max if metric.kind.more_is_better else min)(medians)
    cells = []
    for values, middle, each in zip(groups, medians, found, strict=True):
        missing = [value for value in values if isinstance(value, str)]
        cell = numbers(_short(middle)) if math.isfinite(middle) else text(missing[0] if missing else "")
        if math.isfinite(middle) and len(groups) > 1 and _short(middle) == _short(best):
            cell = f"\\textbf{{{cell}}}"
        if 0 < len(missing) < len(values):
            cell += f" {{\\scriptsize ({len(values) - len(missing)}/{len(values)})}}"
        elif len(values) > 1 and not missing:
            cell += f" {{\\scriptsize $\\pm$ {show(float(f'{each.high - middle:.2g}'))}}}"
        cells.append(cell)
    return cells


def _short(value: float) -> str:
    return show(value if abs(value) >= 1000 else float(f"{value:.3g}"))
