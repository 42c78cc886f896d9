"""Training speed beside stock Stable-Baselines3 DQN, in environment steps."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from gym_hardexplore.envs.finite import FiniteEnv
from sb3_ext.agents.registry import make_quietly
from sb3_ext.experiments.timing import Comparison, Work, compare

STEPS = 100
SEEDED_TRANSITIONS = 4_000
_STOCK_BUFFER_SIZE = 50_000  # It is dense, and its size has no effect on its speed.
_SHARED_SETTINGS = (
    *("learning_rate", "batch_size", "gamma", "tau", "n_steps", "max_grad_norm"),
    *("gradient_steps", "target_update_interval"),
)
CONTESTS = (
    ("dqn", "RandomisedChain-v0", "chain"),
    ("approx-rnd", "RandomisedChain-v0", "chain"),
    ("dqn", "MountainCar-v0", "MountainCar"),
    ("approx-rnd", "MountainCar-v0", "MountainCar"),
    ("approx-rnd", "RandomMaze-v0", "maze"),
)


class Transition(NamedTuple):
    observation: np.ndarray
    action: int
    reward: float
    next_observation: np.ndarray
    terminated: bool


class PublishedMazeExtractor(BaseFeaturesExtractor):
    """The convolutions of Rashid et al. 2020, which layers of 400 and 200 units follow."""

    def __init__(self, observation_space: gym.spaces.Box) -> None:
        shape = observation_space.shape
        layers = nn.Sequential(
            nn.Conv2d(shape[0], 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU(), nn.Flatten()
        )
        super().__init__(observation_space, layers(th.zeros(1, *shape)).shape[1])
        self.layers = layers

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations)


def measure(seconds: float) -> list[Comparison]:
    """Run each side of each comparison for about ``seconds``."""
    comparisons = []
    for agent, env_id, place in CONTESTS:
        ours, theirs = build_pair(agent, env_id)
        peer = "SB3 DQN, published CNN" if env_id == "RandomMaze-v0" else "SB3 DQN"
        comparisons.append(
            compare(f"{agent}, {place}", peer, "steps", _training(ours), _training(theirs), seconds)
        )
    return comparisons


def build_pair(agent: str, env_id: str) -> tuple[Any, DQN]:
    """Our agent with its preset, and a stock DQN with its settings, both past their warm-up."""
    ours = make_quietly(agent, gym.make(env_id), seed=0, device="cpu", exploration_fraction=0.0)
    network = {"net_arch": ours.policy.net_arch, "activation_fn": ours.policy.activation_fn}
    if env_id == "RandomMaze-v0":
        network = {"net_arch": [400, 200], "features_extractor_class": PublishedMazeExtractor}
    theirs = DQN(
        "MlpPolicy",
        gym.make(env_id),
        policy_kwargs=network,
        buffer_size=_STOCK_BUFFER_SIZE,
        learning_starts=ours.learning_starts,
        train_freq=(ours.train_freq.frequency, ours.train_freq.unit.value),
        exploration_initial_eps=ours.exploration_final_eps,
        exploration_final_eps=ours.exploration_final_eps,
        seed=0,
        device="cpu",
        **{name: getattr(ours, name) for name in _SHARED_SETTINGS},
    )
    data = sample_transitions(gym.make(env_id))
    for model in (ours, theirs):
        warm_up(model, data)
    return ours, theirs


def sample_transitions(env: gym.Env) -> list[Transition]:
    """Transitions from all of a finite environment's states alike, or else from random play.

    A young run's buffer holds few states, which would flatter a learner that merges repeats.
    """
    rng, core = np.random.default_rng(0), env.unwrapped
    assert isinstance(env.action_space, gym.spaces.Discrete)
    actions = rng.integers(env.action_space.n, size=SEEDED_TRANSITIONS).tolist()
    return list(_anywhere(core, actions, rng) if isinstance(core, FiniteEnv) else _played(env, actions))


def warm_up(model: Any, data: list[Transition]) -> None:
    """Take the model past its random steps and its first update, then add ``data`` to its buffer."""
    model.set_logger(Logger(None, []))
    model.learn(int(model.learning_starts) + 2 * model.train_freq.frequency)
    for observation, action, reward, next_observation, terminated in data:
        rest = (np.array([value]) for value in (action, reward, terminated))
        model.replay_buffer.add(observation[None], next_observation[None], *rest, [{}])


def _anywhere(env: FiniteEnv, actions: list[int], rng: np.random.Generator) -> Iterator[Transition]:
    model = env.model()
    observations = [env.observation_of(state) for state in range(env.n_states)]
    observations.append(np.zeros_like(observations[0]))  # index -1, after the episode's end
    for state, action in zip(rng.integers(env.n_states, size=len(actions)), actions, strict=True):
        reached, reward = model.next_states[state, action, 0], model.rewards[state, action]
        yield Transition(observations[state], action, float(reward), observations[reached], reached < 0)


def _played(env: gym.Env, actions: list[int]) -> Iterator[Transition]:
    observation, _ = env.reset(seed=0)
    for action in actions:
        reached, reward, terminated, truncated, _ = env.step(action)
        yield Transition(observation, action, float(reward), reached, terminated)
        observation = env.reset()[0] if terminated or truncated else reached


def _training(model: Any) -> Work:
    def work() -> int:
        before = model.num_timesteps
        model.learn(STEPS, reset_num_timesteps=False)
        return model.num_timesteps - before

    return work
