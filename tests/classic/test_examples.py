"""The scripts and snippets behind docs/theory.md."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "docs" / "theory.md", ROOT / "docs" / "environments" / "bandits.md"]


def run(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments, "--quick"])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    plt.close("all")


def test_the_scripts_draw_every_figure_on_the_page(tmp_path, monkeypatch):
    for script in ("theory_optimism.py", "theory_sampling.py"):
        run(script, monkeypatch, str(tmp_path))
    shown = set(re.findall(r"images/(theory-[a-z-]+\.png)", PAGES[0].read_text()))
    assert {path.name for path in tmp_path.iterdir()} == shown
    assert all(plt.imread(tmp_path / name).std() > 0.05 for name in shown)


def test_the_costs_script_finds_no_drift(monkeypatch, capsys):
    run("theory_costs.py", monkeypatch)
    assert float(capsys.readouterr().out.split()[-1]) < 1e-10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_linked_functions_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, scope)
    links = re.findall(r"\[`([\w.]+)`\]\(([\w./]+\.py)\)", text)
    assert links
    for name, path in links:
        assert re.search(rf"(def|class) {name.split('.')[-1]}\b", (page.parent / path).read_text()), name
