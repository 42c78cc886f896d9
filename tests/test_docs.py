"""Every Python snippet of the README and the manual runs, and what a page links to exists."""

import re
from importlib import import_module
from pathlib import Path

import pytest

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
