"""The scripts and snippets behind docs/theory.md."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[2]


def run(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments, "--quick"])
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    plt.close("all")


@pytest.mark.drawing
def test_the_scripts_draw_every_figure_on_the_page(tmp_path, monkeypatch):
    for script in ("theory_optimism.py", "theory_sampling.py"):
        run(script, monkeypatch, str(tmp_path))
    shown = set(re.findall(r"images/(theory-[a-z-]+\.png)", (ROOT / "docs" / "theory.md").read_text("utf-8")))
    assert {path.name for path in tmp_path.iterdir()} == shown
    assert all(plt.imread(tmp_path / name).std() > 0.05 for name in shown)


def test_the_costs_script_finds_no_drift(monkeypatch, capsys):
    run("theory_costs.py", monkeypatch)
    assert float(capsys.readouterr().out.split()[-1]) < 1e-10
