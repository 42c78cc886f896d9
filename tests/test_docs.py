"""Every Python snippet of the README and the manual runs, and what a page links to exists."""

import re
import shlex
import sys
from importlib import import_module
from pathlib import Path

import pytest

from sb3_ext.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@each_page
def test_the_snippets_run_in_order_on_a_small_budget(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(re.sub(r"learn\(\d+_\d+", "learn(120", snippet), names)


@each_page
def test_a_linked_function_is_in_its_file(page):
    for name, path in re.findall(
        r"\[`([A-Za-z_][\w.]*(?<!\.py))`\]\(([\w./]+\.py)\)", page.read_text("utf-8")
    ):
        assert re.search(rf"(def|class) {name.split('.')[-1]}\b", (page.parent / path).read_text("utf-8")), (
            name
        )


@pytest.mark.parametrize("package", ["sb3_ext", "sb3_ext.classic", "gym_hardexplore.rendering"])
def test_every_exported_name_is_in_the_reference(package):
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in import_module(package).__all__ if not re.search(rf"[`.]{name}\b", page)] == []


@pytest.mark.parametrize("page", sorted((ROOT / "docs/tutorials").glob("*.md")), ids=lambda page: page.stem)
def test_a_tutorial_runs_as_written_on_a_small_budget(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    text = (
        page.read_text("utf-8")
        .replace("--jobs 2", "--seeds 1")
        .replace("--eval-every 10%", "--eval-episodes 1")
    )
    text = re.sub(r"(--steps |budget.steps = )[\d_]+", r"\g<1>210", text)
    for name, language, block in re.findall(
        r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", text, re.DOTALL
    ):
        if name:
            Path(name).write_text(block)
        elif language == "py":
            exec(block, {})
        for line in re.findall(r"^hardexplore (.*)", block, re.MULTILINE):
            assert main(shlex.split(line)) == 0
    assert [name for name in re.findall(r"runs/[\w/]+\.\w+", text) if not Path(name).exists()] == []
