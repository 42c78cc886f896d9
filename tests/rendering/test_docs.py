"""The environment pages' snippets, and the script that draws their pictures."""

import re
import runpy
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]
NAMES = ["chain", "maze", "deep-sea", "swing-up"]


@pytest.mark.parametrize("page", ["play", *(f"environments/{name}" for name in NAMES)])
def test_the_snippets_run(page):
    names = {}
    for snippet in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text("utf-8"), re.S
    ):
        exec(snippet, names)
    assert names["env"].reset()[0] in names["env"].observation_space


def test_the_example_draws_each_pages_picture(tmp_path):
    runpy.run_path(str(ROOT / "examples" / "draw_environments.py"))["main"](tmp_path)
    for name in NAMES:
        with (
            Image.open(tmp_path / f"{name}.png") as new,
            Image.open(ROOT / f"docs/images/{name}.png") as kept,
        ):
            assert new.size == kept.size and len(new.getcolors(2**24)) > 100
