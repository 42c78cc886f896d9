"""Stochastic bandits, as episodes of one step."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gym_hardexplore.checks import check_choice, check_flag, check_integer, check_number

MAX_ARMS = 256
MAX_DIMENSION = 1024
PALETTE = np.array([[245, 245, 245], [150, 165, 185], [230, 120, 30]], np.uint8)  # blank, plain, marked


def instance_generator(mapping_seed: int) -> np.random.Generator:
    """The generator that draws an instance.

    It has a stream of its own, or ``reset(seed=mapping_seed)`` would replay the hidden parameter as noise.
    """
    seed = check_integer("mapping_seed", mapping_seed, 0)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))


def unit_vectors(rng: np.random.Generator, count: int, dimension: int) -> np.ndarray:
    """Points drawn uniformly from the unit sphere, of shape (count, dimension)."""
    points = rng.standard_normal((count, dimension))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


class _Bandit(gym.Env):
    """Shows a context for each arm, pays the chosen arm's mean plus Gaussian noise, and terminates.

    The observation is the (arms, dimension) matrix of contexts, flattened row by row.
    ``info["regret"]`` is the best arm's mean less the chosen arm's.
    """

    metadata: dict[str, Any] = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012
    horizon = 1

    def __init__(self, contexts: np.ndarray, fresh: bool, noise: float, render_mode: str | None) -> None:
        if render_mode is not None:
            check_choice("render_mode", render_mode, self.metadata["render_modes"])
        self.render_mode = render_mode
        self.noise = check_number("noise", noise, 0)
        self.arms, self.dimension = contexts.shape
        self.action_space = spaces.Discrete(self.arms)
        self.observation_space = spaces.Box(-1.0, 1.0, (contexts.size,), np.float32)
        self._contexts = contexts.astype(np.float32)
        self._fresh = fresh
        self._last_pull: tuple[int, float] | None = None

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        """The expected reward of each context: (n, dimension) to (n,)."""
        raise NotImplementedError

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if self._fresh:
            self._contexts = unit_vectors(self.np_random, self.arms, self.dimension).astype(np.float32)
        self._last_pull = None
        return self._contexts.flatten(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if isinstance(action, np.ndarray) and action.shape == ():
            action = action.item()
        arm = check_integer("action", action, 0, self.arms - 1)
        means = self.mean_rewards(self._contexts)
        reward = float(means[arm] + self.noise * self.np_random.standard_normal())
        self._last_pull = arm, reward
        return self._contexts.flatten(), reward, True, False, {"regret": float(means.max() - means[arm])}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        means = self.mean_rewards(self._contexts)
        if self.render_mode == "rgb_array":
            return self._bar_chart(means)
        lines = [f"arm {arm}  mean {mean:+.3f}" for arm, mean in enumerate(means)]
        if self._last_pull is not None:
            arm, reward = self._last_pull
            lines[arm] += f"  pulled, paid {reward:+.3f}"
        return "\n".join(lines)

    def _bar_chart(self, means: np.ndarray) -> np.ndarray:
        """The means as bars about the frame's middle, with the pulled arm marked."""
        levels = np.linspace(1.1, -1.1, 128)[:, None] * max(1.0, np.abs(means).max())
        bars = ((np.minimum(means, 0) <= levels) & (levels <= np.maximum(means, 0))).astype(int)
        if self._last_pull is not None:
            bars[:, self._last_pull[0]] *= 2
        return PALETTE[np.kron(bars, np.pad(np.ones(24, int), 4))]


class GaussianBandit(_Bandit):
    """Independent arms. Their contexts are one-hot and never change, so linear agents can play too.

    :param arms: the number of arms; 10 unless ``means`` is given.
    :param means: each arm's mean. By default they are drawn from N(0, 1).
    :param noise: the standard deviation of a reward.
    :param mapping_seed: draws the means.
    """

    def __init__(
        self,
        arms: int | None = None,
        means: Sequence[float] | None = None,
        noise: float = 1.0,
        mapping_seed: int = 0,
        render_mode: str | None = None,
    ) -> None:
        rng = instance_generator(mapping_seed)
        if means is None:
            self.means = rng.standard_normal(_size("arms", arms, 10, 2, MAX_ARMS))
        else:
            if not isinstance(means, list | tuple | np.ndarray) or not 2 <= np.size(means) <= MAX_ARMS:
                raise ValueError(f"means must be a list of 2 to {MAX_ARMS} numbers, got {means!r}")
            if arms not in (None, len(means)):
                raise ValueError(f"arms is {arms!r} but means has {len(means)} entries; give only means")
            self.means = np.array([check_number("each of means", mean) for mean in means])
        super().__init__(np.eye(len(self.means)), False, noise, render_mode)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return contexts @ self.means


class LinearBandit(_Bandit):
    """The mean of a context x is theta.x, with theta and every x on the unit sphere.

    :param arms: the number of arms, 10 by default.
    :param dimension: the length of a context, 5 by default.
    :param fresh_contexts: draw new contexts at every reset (the default), or keep one set.
    :param counterexample: a number c between 0 and 1/2 gives the instance of Chen's Theorem 4.1.1:
        two arms with the fixed contexts (1, 0) and (0, 1), and theta = (c, 2c).
    :param noise: the standard deviation of a reward.
    :param mapping_seed: draws theta, and the contexts if they are fixed.
    """

    def __init__(
        self,
        arms: int | None = None,
        dimension: int | None = None,
        fresh_contexts: bool | None = None,
        counterexample: float | None = None,
        noise: float = 1.0,
        mapping_seed: int = 0,
        render_mode: str | None = None,
    ) -> None:
        rng = instance_generator(mapping_seed)
        if counterexample is None:
            dimension = _size("dimension", dimension, 5, 1, MAX_DIMENSION)
            fresh = fresh_contexts is None or check_flag("fresh_contexts", fresh_contexts)
            self.theta = unit_vectors(rng, 1, dimension)[0]
            contexts = unit_vectors(rng, _size("arms", arms, 10, 2, MAX_ARMS), dimension)
        else:
            if not 0 < check_number("counterexample", counterexample) < 0.5:
                raise ValueError(f"counterexample must lie strictly between 0 and 0.5, got {counterexample}")
            if arms not in (None, 2) or dimension not in (None, 2) or fresh_contexts:
                raise ValueError("counterexample fixes arms=2, dimension=2 and fresh_contexts=False")
            self.theta = np.array([counterexample, 2 * counterexample])
            contexts, fresh = np.eye(2), False
        super().__init__(contexts, fresh, noise, render_mode)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return contexts @ self.theta


class NonlinearBandit(_Bandit):
    """The mean of a context x is cos(3 theta.x): an even function, so no linear model ranks the arms.

    :param arms: the number of arms, each with a fresh context on the unit sphere at every reset.
    :param dimension: the length of a context.
    :param noise: the standard deviation of a reward.
    :param mapping_seed: draws the unit vector theta.
    """

    def __init__(
        self,
        arms: int = 4,
        dimension: int = 10,
        noise: float = 0.1,
        mapping_seed: int = 0,
        render_mode: str | None = None,
    ) -> None:
        rng = instance_generator(mapping_seed)
        arms = check_integer("arms", arms, 2, MAX_ARMS)
        dimension = check_integer("dimension", dimension, 2, MAX_DIMENSION)
        self.theta = unit_vectors(rng, 1, dimension)[0]
        super().__init__(unit_vectors(rng, arms, dimension), True, noise, render_mode)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return np.cos(3 * (contexts @ self.theta))


def _size(name: str, value: int | None, default: int, low: int, high: int) -> int:
    return default if value is None else check_integer(name, value, low, high)
