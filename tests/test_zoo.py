"""docs/sb3.md as it is written: the Zoo's own train and enjoy."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import pytest

from sb3_ext import ApproxRNDDQN, BootstrappedDQN, zoo

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "sb3.md").read_text("utf-8")

# The Zoo patches Gymnasium as it is imported, so it gets a process of its own.
DRIVER = """
import importlib, runpy, sys
from sb3_ext import zoo

script, *commands = sys.argv[1:]
for command in commands:
    importlib.reload(zoo)  # the Zoo deletes the hyperparameters that it has read
    sys.argv = [script, *command.split()]
    runpy.run_path(script, run_name="__main__")
"""


@pytest.mark.skipif(not find_spec("rl_zoo3"), reason="needs the zoo extra")
def test_the_zoo_trains_enjoys_and_carries_on(tmp_path):
    commands = re.findall(r"^python examples/zoo\.py (.*)", PAGE, re.MULTILINE)
    commands += [
        f"train --algo count --env {env_id} --conf-file sb3_ext.zoo -f runs/zoo"
        for env_id in [*zoo.hyperparams.keys() - {"default"}, "MountainCar-v0"]
    ]
    command = [sys.executable, "-c", DRIVER, ROOT / "examples" / "zoo.py"]
    output = subprocess.check_output(
        [*command, *(f"{each} -n 220" for each in commands)], cwd=tmp_path, text=True
    )
    assert "Mean episode length: 109.00" in output and "unique_states" in output

    runs = tmp_path / "runs" / "zoo"
    chain = ApproxRNDDQN.load(runs / "approx-rnd" / "RandomisedChain-v0_1" / "RandomisedChain-v0.zip")
    assert chain.num_timesteps == 220 and chain.bonus_type == "approx_rnd" and chain.warmed_up
    continued = BootstrappedDQN.load(runs / "bsp" / "DeepSea-v0_2" / "DeepSea-v0.zip")
    assert (continued.n_members, continued.steps_seen) == (10, 440)
    assert len(list(runs.glob("count/*/*.zip"))) == len(zoo.hyperparams)


def test_a_name_keeps_its_settings_and_dqn_stays_the_zoos_own():
    model = zoo.ALGOS["bs"](env=gym.make("DeepSea-v0"), n_members=2)
    assert (model.prior_scale, model.n_members) == (0, 2)
    assert not {"dqn", "ucb"} & set(zoo.ALGOS)
