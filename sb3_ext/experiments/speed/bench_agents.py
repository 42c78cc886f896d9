"""Training speed beside stock Stable-Baselines3 DQN and SBX's, in environment steps."""

import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import psutil
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.logger import Logger

from gym_hardexplore.envs.finite import FiniteEnv
from sb3_ext.agents.policies import CnnPolicy
from sb3_ext.agents.registry import make_quietly, policy_for
from sb3_ext.experiments.speed.contests import CONTESTS, Contest
from sb3_ext.experiments.speed.timing import Choice, Comparison, Work, compare, everything
from sb3_ext.networks.extractors import GridExtractor, SmallImageExtractor

STEPS = 400
SEEDED_TRANSITIONS = 4_000
NO_EXTRA = "the task's extra is not installed"
_PEER_BUFFER_SIZE = 20_000  # It is dense, and its size has no effect on its speed.
_SHARED_SETTINGS = ("learning_rate", "batch_size", "gamma", "tau", "gradient_steps", "target_update_interval")
# Stock DQN has no CNN for small grids. This has fewer weights than ours.
SMALL_CNN = {"features_extractor_class": SmallImageExtractor, "net_arch": [64, 64]}


class Transition(NamedTuple):
    observation: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool = False


def measure(seconds: float, is_chosen: Choice = everything) -> list[Comparison]:
    """Run each side of each comparison for about ``seconds``."""
    return [row for contest in CONTESTS if is_chosen(contest.name) for row in _rows(contest, seconds)]


def _rows(contest: Contest, seconds: float) -> Iterator[Comparison]:
    try:
        data = sample_transitions(contest.make_env())
    except gym.error.DependencyNotInstalled:
        yield Comparison(contest.name, "SB3 DQN", "steps", skipped=NO_EXTRA)
        return
    ours = build_ours(contest, data)

    def beside(peer: str, kind: Any, cnn: Any = None) -> Comparison:
        with warnings.catch_warnings(action="ignore"):  # about its settings, which are not the user's
            theirs = build_peer(kind, ours, contest, data, cnn)
        return compare(contest.name, peer, "steps", training(ours), training(theirs), seconds)

    stock = stock_class(ours)
    yield beside(f"SB3 {stock.__name__}", stock)
    extractor = ours.policy.features_extractor_class
    if extractor is GridExtractor or stock is not DQN or isinstance(ours.observation_space, gym.spaces.Dict):
        return
    if isinstance(ours.policy, CnnPolicy):
        layers = ours.policy.ensemble_networks().online.net_arch
        yield beside("SB3 DQN, our CNN", DQN, {"features_extractor_class": extractor, "net_arch": layers})
    elif find_spec("sbx") is None:
        yield Comparison(contest.name, "SBX DQN", "steps", skipped="sbx-rl is not installed")
    else:
        yield beside("SBX DQN", _sbx_dqn())


def stock_class(ours: Any) -> type[DQN | SAC]:
    return DQN if isinstance(ours.action_space, gym.spaces.Discrete) else SAC


def _sbx_dqn() -> Any:
    """SBX's DQN, on JAX. JAX sizes its thread pools by the cores that it may use when it starts."""
    process = psutil.Process()
    cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    try:
        if cores:
            process.cpu_affinity(cores[:1])
        import jax
        import sbx

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        jax.devices()
    finally:
        if cores:
            process.cpu_affinity(cores)
    return sbx.DQN


def build_ours(contest: Contest, data: list[Transition]) -> Any:
    """Our agent, past its warm-up."""
    model = make_quietly(contest.agent, contest.make_envs(), seed=0, device="cpu", **contest.settings)
    # Q_task rests until there has been a reward, which would flatter it.
    warm_up(model, [data[0]._replace(reward=data[0].reward + 1), *data[1:]])
    return model


def build_peer(kind: Any, ours: Any, contest: Contest, data: list[Transition], cnn: Any = None) -> Any:
    """A DQN or SAC with our layers and rates of update, past its warm-up. ``cnn`` replaces its own CNN."""
    is_flat = not isinstance(ours.policy, CnnPolicy)
    cnn = SMALL_CNN if ours.policy.features_extractor_class is GridExtractor else cnn
    network = {"net_arch": ours.policy.ensemble_networks().online.net_arch}
    epsilons = dict.fromkeys(["exploration_initial_eps", "exploration_final_eps"], ours.exploration_final_eps)
    model = kind(
        policy_for(ours.observation_space) if is_flat else "CnnPolicy",
        contest.make_envs(),
        policy_kwargs=network if is_flat else cnn,
        buffer_size=_PEER_BUFFER_SIZE,
        replay_buffer_class=contest.settings.get("replay_buffer_class"),
        learning_starts=ours.learning_starts,
        train_freq=ours.train_freq.frequency,
        seed=0,
        device="cpu",
        **{} if kind is SAC else epsilons,
        **{name: getattr(ours, name) for name in _SHARED_SETTINGS},
    )
    warm_up(model, data)
    return model


def sample_transitions(env: gym.Env) -> list[Transition]:
    """Transitions from all of a finite environment's states alike, or else from random play.

    A young run's buffer holds few states, which would flatter a learner that merges repeats.
    """
    rng, core = np.random.default_rng(0), env.unwrapped
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(SEEDED_TRANSITIONS)]
    return list(_anywhere(core, actions, rng) if isinstance(core, FiniteEnv) else _played(env, actions))


def warm_up(model: Any, data: list[Transition]) -> None:
    """Take the model past its random steps and its first update, then add ``data`` to its buffer."""
    model.set_logger(Logger(None, []))
    model.learn(int(model.learning_starts) + 2 * model.train_freq.frequency)
    # Each env takes its own stretch of the steps, so that its episodes hold together.
    length = len(data) // model.n_envs
    for start in range(length):
        steps = data[start::length][: model.n_envs]
        before, actions, rewards, after, terminated, truncated = map(stacked, zip(*steps, strict=True))
        infos = [{"TimeLimit.truncated": is_cut} for is_cut in truncated & ~terminated]
        model.replay_buffer.add(before, after, actions, rewards, terminated | truncated, infos)


def stacked(rows: Any) -> Any:
    """A batch of these arrays, or of these dictionaries of arrays."""
    if isinstance(rows[0], dict):
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return np.array(rows)


def _anywhere(env: FiniteEnv, actions: list[Any], rng: np.random.Generator) -> Iterator[Transition]:
    model = env.model()
    observations = [env.observation_of(state) for state in range(env.n_states)]
    observations.append(np.zeros_like(observations[0]))  # index -1, after the episode's end
    for state, action in zip(rng.integers(env.n_states, size=len(actions)), actions, strict=True):
        reached, reward = model.next_states[state, action, 0], model.rewards[state, action]
        yield Transition(observations[state], action, float(reward), observations[reached], reached < 0)


def _played(env: gym.Env, actions: list[Any]) -> Iterator[Transition]:
    observation, _ = env.reset(seed=0)
    for action in actions:
        reached, reward, terminated, truncated, _ = env.step(action)
        yield Transition(observation, action, float(reward), reached, terminated, truncated)
        observation = env.reset()[0] if terminated or truncated else reached


def training(model: Any) -> Work:
    def work() -> int:
        before = model.num_timesteps
        model.learn(STEPS, reset_num_timesteps=False)
        return model.num_timesteps - before

    return work
