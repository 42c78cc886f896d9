"""Masks, and every kind of action, through ``train``, ``eval``, ``watch`` and ``run``."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from PIL import Image
from stable_baselines3 import HerReplayBuffer

from gym_hardexplore.envs.chain import RandomisedChain
from sb3_ext import BonusDQN, make_agent
from sb3_ext.experiments.runs.evaluation import Player, evaluate, load_run
from sb3_ext.experiments.runs.spec import RunSpec
from sb3_ext.experiments.watch.replay import PolicyFilm
from sb3_ext.experiments.watch.windows import Projector

SHORT = "--steps 40 --eval-episodes 2 --out r"
DQN = f"{SHORT} --agent-arg learning_starts=20"
PPO = f"{SHORT} --agent-arg n_steps=20 --agent-arg batch_size=20 --agent-arg n_epochs=1"


class Doors(gym.Env):
    """Five steps, at each of which one unseen action is legal. It pays 1, and any other is an error."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, sizes=(4,), render_mode=None):
        self.sizes, self.render_mode = sizes, render_mode
        self.action_space = spaces.MultiDiscrete(sizes) if sizes[1:] else spaces.Discrete(sizes[0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, "f"), self.shuffle()

    def step(self, action):
        assert np.ravel(action).tolist() == self.open.tolist()
        self.steps += 1
        return np.zeros(1, "f"), 1.0, self.steps == 5, False, self.shuffle()

    def shuffle(self):
        self.open = self.np_random.integers(self.sizes)
        self.masks = tuple(
            np.eye(n, dtype=np.int8)[own] for n, own in zip(self.sizes, self.open, strict=True)
        )
        return {"action_mask": self.masks if self.sizes[1:] else self.masks[0]}

    def render(self):
        return np.full((8, 8, 3), 40 * self.steps, np.uint8)


class AskedDoors(Doors):
    def shuffle(self):
        super().shuffle()
        return {}

    def action_masks(self):
        return np.concatenate(self.masks).astype(bool).tolist()


class HeldDoors(Doors):
    def shuffle(self):
        super().shuffle()
        self.action_masks = self.masks
        return {}


class ShownDoors(Doors):
    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(4))

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[1], {}

    def step(self, action):
        _, *outcome, shown = super().step(action)
        return shown, *outcome, {}


class Strict(Doors):
    """It takes any action of its space."""

    def __init__(self, kind, render_mode=None):
        self.action_space, self.render_mode = SPACES[kind], render_mode

    def shuffle(self):
        return {}

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        return np.zeros(1, "f"), 1.0, self.steps == 5, False, {}


class Forward(RandomisedChain):
    def action_masks(self):
        return np.array([False, True])


SPACES = {
    "start": spaces.Discrete(3, start=5),
    "starts": spaces.MultiDiscrete([9, 9], start=[10, -20]),
    "binary": spaces.MultiBinary(3),
    "box": spaces.Box(1, 2, (5,)),
}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    tasks = {kind.__name__: kind for kind in (Doors, AskedDoors, HeldDoors, ShownDoors, Strict, Forward)}
    tasks["Invalid"] = "sb3_contrib.common.envs:InvalidActionEnvMultiDiscrete"
    tasks["Bits"] = "stable_baselines3.common.envs:BitFlippingEnv"
    for name, task in tasks.items():
        monkeypatch.setitem(gym.registry, f"{name}-v0", EnvSpec(f"{name}-v0", task))


def everything_returns_five(hardexplore, train):
    assert hardexplore(f"train {train} --eval-every 20 --curve-episodes 1").status == 0
    assert pd.read_csv("r/evaluations.csv")["greedy_return"].tolist() == [5] * 3
    assert "greedy_return 5" in " ".join(hardexplore("eval r").out.split())
    assert "6 frames" in hardexplore("watch r --gif r.gif").out
    projector = Projector(film := PolicyFilm(Path("r")))
    for _ in range(5):
        projector.advance()
    assert film.ended and film.player.episode_return == 5


@pytest.mark.parametrize("sizes", ["[4]", "[3,4]", "[9,9]"])
@pytest.mark.parametrize(
    "train",
    [f"sb3_contrib:MaskablePPO AskedDoors-v0 {PPO}", f"dqn AskedDoors-v0 {DQN}", f"bsp Doors-v0 {DQN}"],
)
def test_only_legal_actions_are_played(hardexplore, train, sizes):
    wrapper = "--wrapper gymnasium.wrappers:FlattenObservation"
    everything_returns_five(hardexplore, f"{train} --env-arg sizes={sizes} {wrapper}")


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize(
    "agent",
    [
        f"approx-rnd Strict-v0 {DQN}",
        f"ppo-e3b Strict-v0 {PPO} --n-envs 1",
        f"stable_baselines3:PPO Strict-v0 {PPO}",
    ],
)
def test_every_kind_of_action_stays_in_its_space(hardexplore, agent, kind):
    everything_returns_five(hardexplore, f"{agent} --env-arg kind={kind}")


@pytest.mark.parametrize("task", ["HeldDoors-v0", "HeldDoors-v0 --env-arg sizes=[3,4]"])
def test_masks_that_are_an_attribute_are_passed(hardexplore, task):
    everything_returns_five(hardexplore, f"dqn {task} {DQN}")


def test_a_mask_in_the_observation_is_passed_to_another_package_s_agent():
    class Obedient:
        action_space = spaces.Discrete(4)

        def predict(self, observation, state, episode_start, deterministic, action_masks=None):
            return action_masks.argmax(), state

    assert evaluate(Obedient(), RunSpec("dqn", "ShownDoors-v0"), 2)["greedy_return"] == 5


def test_a_sweep_passes_the_masks(hardexplore):
    Path("s.toml").write_text("""
        format = 1
        seeds = [0]
        budget.steps = 20
        environments = [{ id = "AskedDoors-v0", args.sizes = [3, 4] }]
        agents = [
            { name = "rnd" },
            { name = "sb3_contrib:MaskablePPO", args = { n_steps = 10, batch_size = 10 } },
        ]
    """)
    assert hardexplore("run s.toml --out out").status == 0
    assert pd.read_csv("out/results.csv")["greedy_return"].tolist() == [5, 5]


@pytest.mark.parametrize("start", ["Pendulum-v1", "Taxi-"])
def test_a_stock_task_is_filmed(hardexplore, start):
    task = max(name for name in gym.registry if name.startswith(start))
    assert hardexplore(f"train e3b {task} {DQN} --env-arg max_episode_steps=6").status == 0
    assert hardexplore("watch r --gif r.gif").status == 0
    with Image.open("r.gif") as film:
        assert np.ptp(film.convert("L")) > 100
    projector = Projector(PolicyFilm(Path("r")))
    projector.advance()
    assert projector.frame((900, 600)).shape[1] > projector.film.frame().shape[1]  # by the sidebar
    if start == "Taxi-":  # an illegal move would cost 10
        assert json.loads(Path("r/summary.json").read_text())["greedy_return"] == -6


def test_sb3_contribs_own_masked_task_leaves_one_policy(hardexplore):
    task = "Invalid-v0 --env-arg dims=[3,4] --env-arg n_invalid_actions=5 --env-arg ep_length=5"
    assert hardexplore(f"train count {task} {DQN}").status == 0
    assert json.loads(Path("r/summary.json").read_text())["greedy_return"] == 5


def test_an_overlay_leaves_out_illegal_actions(hardexplore):
    assert hardexplore(f"train count Forward-v0 --env-arg length=4 {DQN}").status == 0
    film = PolicyFilm(Path("r"), "bonus")
    seen = film.env.reset()[0]
    never_taken, taken = film._model.bonus_values(seen)
    first = film.env.unwrapped._state
    assert film._makers["bonus"]().values[first] == taken < never_taken


def test_the_state_comes_back_and_masks_follow_a_subclass_that_passes_them_on():
    class Counting(BonusDQN):
        def predict(self, observation, state, episode_start, **kwargs):
            calls.append((state, episode_start.item()))
            return super().predict(observation, **kwargs)[0], (state or 0) + 1

    calls, model = [], Counting("MlpPolicy", Doors())
    assert evaluate(model, RunSpec("dqn", "Doors-v0"), 2)["greedy_return"] == 5
    assert calls == [(None, True), (1, False), (2, False), (3, False), (4, False)] * 2


def test_a_model_that_takes_no_masks_is_given_none():
    player = Player(make_agent("ppo", Doors((1,))), Doors((1,)))
    player.start()
    player.step()
    assert player.episode_return == 1


def test_a_class_as_an_argument_gives_hindsight_replay(hardexplore):
    her = "--agent-arg replay_buffer_class=stable_baselines3:HerReplayBuffer --agent-arg buffer_size=99"
    assert hardexplore(f"train stable_baselines3:DQN Bits-v0 --env-arg n_bits=3 {her} {DQN}").status == 0
    assert hardexplore("train --resume r --steps 60").status == 0
    assert isinstance(load_run(Path("r"))[1].replay_buffer, HerReplayBuffer)
