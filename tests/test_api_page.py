"""docs/api.md keeps up with the code."""

import re
from importlib import import_module
from pathlib import Path

import pytest
from stable_baselines3 import DQN

from gym_hardexplore.checks import argument_names
from sb3_ext.agents.base import BaseDQN
from sb3_ext.agents.two_values import TwoValueCore

PARENTS = {"BaseDQN": DQN, "TwoValueCore": BaseDQN, "BonusDQN": TwoValueCore, "BootstrappedDQN": BaseDQN}
PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
SECTIONS = {
    name: (module.replace("/", "."), table)
    for name, module, table in re.findall(
        r"### \[`(\w+)`\]\(\.\./([\w/]+)\.py\)\n[^#]*?(?:#\w[^#]*?)?\| Argument .*\n((?:\|.*\n)+)", PAGE
    )
}


@pytest.mark.parametrize("package", ["sb3_ext", "sb3_ext.classic", "gym_hardexplore.rendering"])
def test_every_exported_name_is_there(package):
    assert [name for name in import_module(package).__all__ if f"`{name}`" not in PAGE] == []


@pytest.mark.parametrize("name", SECTIONS)
def test_a_table_has_its_own_arguments_and_no_others(name):
    module, table = SECTIONS[name]
    listed = {word for row in table.splitlines() for word in re.findall(r"`(\w+)`", row.split("|")[1])}
    taken = set(argument_names(getattr(import_module(module), name)))
    inherited = argument_names(PARENTS[name]) if name in PARENTS else []
    assert taken - {*inherited, "observation_space", "action_space", "network", "example"} <= listed <= taken
