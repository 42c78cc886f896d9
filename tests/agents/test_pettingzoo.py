"""A PettingZoo game through SuperSuit, whose VecEnv lacks much of Stable-Baselines3's."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from sb3_ext import make_agent

pettingzoo, supersuit = pytest.importorskip("pettingzoo"), pytest.importorskip("supersuit")
pytestmark = pytest.mark.filterwarnings("error:.*mask", "ignore:.*render_mode")


class Signals(pettingzoo.ParallelEnv):
    """Two players each see a signal. Where there are masks, the action of that number is refused."""

    render_mode = None

    def __init__(self, place):
        self.place, self.possible_agents, self.metadata = place, ["left", "right"], {}
        self.random, view = np.random.default_rng(0), spaces.Box(0, 1, (3,))
        shown = spaces.Dict(observation=view, action_mask=spaces.Box(0, 1, (3,), np.int8))
        self.space = shown if place == "observation" else view

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return spaces.Discrete(3)

    def deal(self):
        self.signals = {agent: self.random.integers(3) for agent in self.possible_agents}
        observations, infos = {}, {}
        for agent, signal in self.signals.items():
            view = np.eye(3, dtype="f")[signal]
            mask = {"action_mask": (1 - view).astype(np.int8)}
            observations[agent] = {"observation": view} | mask if self.place == "observation" else view
            infos[agent] = mask if self.place == "info" else {}
        return observations, infos

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self.deal()

    def step(self, actions):
        assert not self.place or all(actions[agent] != self.signals[agent] for agent in actions)
        self.steps += 1
        (observations, infos), rewards = self.deal(), {agent: float(actions[agent]) for agent in actions}
        ended = dict.fromkeys(actions, self.steps == 3)
        return observations, rewards, ended, dict.fromkeys(actions, False), infos


def players(place=None):
    game = supersuit.pettingzoo_env_to_vec_env_v1(Signals(place))
    return supersuit.concat_vec_envs_v1(game, 2, base_class="stable_baselines3")


@pytest.mark.parametrize("place", [None, "info", "observation"])
@pytest.mark.parametrize(
    ("agent", "wrap"), [("approx-rnd", lambda venv: venv), ("bsp", VecMonitor), ("dqn", VecNormalize)]
)
def test_a_game_is_trained_on_within_its_masks(agent, wrap, place, small):
    model = small(agent, wrap(players(place)), seed=None).learn(120)  # SuperSuit's VecEnv takes no seed
    assert model._n_updates and model.replay_buffer.dones.sum() == 40
    assert len(model.masks.seen) == (3 if place else 0)


def test_ppo_trains_on_one():
    assert make_agent("ppo-rnd", players(), n_steps=8, batch_size=16).learn(32)._n_updates
