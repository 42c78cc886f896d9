import shutil
import subprocess

import pytest

from sb3_ext.experiments.reports import latex
from sb3_ext.experiments.reports.look import Look
from sb3_ext.experiments.reports.metrics import Metric
from sb3_ext.experiments.reports.tables import Result

LABELS = [r"\input{x} 50% & #1", "a_b^c~d", "[x] $y$", "*<|>", 'x--y ``z" !`']


def table(rows, metric):
    results = [Result(task, agent, 0, "finished", [value], "") for task, agent, value in rows]
    return latex.results_table([Metric(metric)], results, {r.agent: r.agent for r in results}, Look())


def test_a_cell_has_the_median_and_the_best_is_bold():
    rows = [("t", "a", -2.0), ("t", "b", 100), ("t", "b", 300), ("t", "b", "unsolved"), ("t", "c", "failed")]
    assert r"t & \textbf{$-$2} & 300 {\scriptsize (2/3)} & failed \\" in table(rows, "steps")
    assert r"t & 1 & \textbf{2} {\scriptsize $\pm$ 0}" in table(
        [("t", "a", 1), ("t", "b", 2), ("t", "b", 2)], "greedy_return"
    )


def test_nothing_in_a_label_is_a_command():
    assert latex.text(LABELS[0]) == r"\textbackslash{}input\{x\} 50\% \& \#1"
    assert latex.text("[a--b") == r"{[}a-\kern0pt{}-b"


@pytest.mark.skipif(not all(map(shutil.which, ["pdflatex", "pdftotext"])), reason="needs LaTeX and poppler")
def test_the_table_compiles_and_its_labels_read_as_typed(tmp_path):
    if subprocess.run(["kpsewhich", "lmodern.sty"], capture_output=True).returncode:
        pytest.skip("needs the Latin Modern fonts, whose letters pdftotext can read")
    (tmp_path / "table.tex").write_text(table([(label, "a", -1.5) for label in LABELS], "steps"))
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs}"
    (tmp_path / "paper.tex").write_text(preamble + r"\begin{document}\input{table}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, capture_output=True)
    words = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=tmp_path, text=True)
    assert [label for label in LABELS if label not in words] == []
