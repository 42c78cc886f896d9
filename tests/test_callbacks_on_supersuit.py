"""Counting states in a PettingZoo game, whose VecEnv lacks much of Stable-Baselines3's."""

import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import VecMonitor

from sb3_ext import UniqueStateVisitCallback

pettingzoo, supersuit = pytest.importorskip("pettingzoo"), pytest.importorskip("supersuit")
pytestmark = pytest.mark.filterwarnings("ignore:.*render_mode")


class Counting(pettingzoo.ParallelEnv):
    """Both players see 0, 1, 2, 3, whatever they do."""

    render_mode = None

    def __init__(self, has_ids):
        self.has_ids, self.possible_agents, self.metadata = has_ids, ["left", "right"], {}

    def observation_space(self, agent):
        return spaces.Discrete(4)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def infos(self):
        return {agent: {"state_id": self.steps} if self.has_ids else {} for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self.each(0), self.infos()

    def step(self, actions):
        self.steps += 1
        return (
            self.each(self.steps),
            self.each(0.0),
            self.each(self.steps == 3),
            self.each(False),
            self.infos(),
        )


@pytest.mark.parametrize("wrap", [lambda venv: venv, VecMonitor])
# SuperSuit overwrites a last state's id with the next episode's first.
@pytest.mark.parametrize(("has_ids", "counts"), [(False, [20, 16, 16, 16]), (True, [20, 16, 16])])
def test_each_visit_is_counted_once(has_ids, counts, wrap):
    game = supersuit.pettingzoo_env_to_vec_env_v1(Counting(has_ids))
    venv, visits = (
        supersuit.concat_vec_envs_v1(game, 2, base_class="stable_baselines3"),
        UniqueStateVisitCallback(),
    )
    DQN("MlpPolicy", wrap(venv), buffer_size=100).learn(48, callback=visits)
    assert list(visits.counts.values()) == counts
