"""Imports run one way, down the table in docs/contributing.md."""

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    ["sb3_ext.cli"],
    ["sb3_ext.experiments", "sb3_ext.zoo"],
    ["sb3_ext.agents"],
    ["sb3_ext.classic"],
    ["sb3_ext.callbacks", "sb3_ext.wrappers", "sb3_ext.buffers"],
    ["sb3_ext.bonuses"],
    ["sb3_ext.observations", "sb3_ext.pair_groups", "sb3_ext.visit_map", "sb3_ext.last_observations"],
    ["sb3_ext.compiled"],
    ["sb3_ext.networks", "sb3_ext.images", "sb3_ext.memory"],
    ["gym_hardexplore.play"],
    ["gym_hardexplore.rendering"],
    ["gym_hardexplore.envs"],
    ["gym_hardexplore.checks", "gym_hardexplore.__init__"],
    ["gym_hardexplore.adapters"],
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
PACKAGES = ("sb3_ext", "gym_hardexplore")
# render() has to reach the drawing code. It imports it on first use, which tests/envs checks.
UPWARDS = {("gym_hardexplore.envs.base", "gym_hardexplore.rendering")}


def part_of(name):
    """The layer's entry for a dotted name. A name that a package itself defines belongs to its __init__."""
    package, child = [*name.split("."), "__init__"][:2]
    exists = (ROOT / package / child).is_dir() or (ROOT / package / f"{child}.py").exists()
    return f"{package}.{child if exists else '__init__'}"


@pytest.fixture(scope="module")
def imports():
    """(module, imported name) for every import in the source, those inside functions too."""
    found = []
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found += [(module, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                found += [(module, f"{node.module}.{alias.name}") for alias in node.names]
    return found


def test_imports_only_run_downwards(imports):
    ours = {(module, part_of(name)) for module, name in imports if name.split(".")[0] in PACKAGES}
    against = {
        (module, part)
        for module, part in ours
        if module != "sb3_ext.__init__"
        and part != part_of(module)
        and DEPTH.get(part, -1) <= DEPTH[part_of(module)]
    }
    assert against == UPWARDS


@pytest.mark.parametrize(
    ("part", "allowed"),
    [
        ("gym_hardexplore.envs", {"gymnasium", "numpy"}),
        ("sb3_ext.bonuses", {"gymnasium", "numpy", "scipy", "torch"}),
        ("sb3_ext.compiled", {"numba", "numpy", "scipy", "torch"}),
        ("sb3_ext.networks", {"gymnasium", "numpy", "torch"}),
    ],
)
def test_the_lower_layers_know_nothing_of_stable_baselines3(part, allowed, imports):
    used = {name.split(".")[0] for module, name in imports if part_of(module) == part}
    assert "numpy" in used and used - {*sys.stdlib_module_names, *PACKAGES} <= allowed


def test_the_page_lists_the_layers_in_this_order():
    page = (ROOT / "docs" / "contributing.md").read_text("utf-8")
    places = [page.index(f"`{part.replace('.', '/')}") for part in DEPTH]
    assert places == sorted(places)
