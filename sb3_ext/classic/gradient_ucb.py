"""Chen's Algorithm 3: a neural reward model, with LinUCB's width on its gradients."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import GymEnv
from torch import nn

from gym_hardexplore.checks import check_choice, check_flag, check_integer, check_number, check_positive
from sb3_ext.bonuses.approx_rnd import ApproxRND
from sb3_ext.classic.base import Statistics
from sb3_ext.classic.linear_bandits import ContextualAgent
from sb3_ext.classic.regression import RidgeRegression

PULLS_TO_HALVE_RATE = 200


class RecentPulls(Statistics):
    """The inputs (size, d) and rewards (size,) of the latest pulls."""

    def __init__(self, size: int, dimension: int) -> None:
        self.inputs = np.zeros((size, dimension), np.float32)
        self.rewards = np.zeros(size, np.float32)
        self.count = np.zeros((), np.int64)

    def add(self, x: np.ndarray, reward: float) -> None:
        row = self.count % len(self.rewards)
        self.inputs[row], self.rewards[row] = x, reward
        self.count += 1


class GradientUCB(ContextualAgent):
    """Pull argmax of f(x) + beta sqrt(phi' (ridge I + sum of phi phi')^-1 phi), with phi the gradient of f.

    ``features="live", unit_length=False`` is Algorithm 3 as printed. The defaults are the deep agents'
    choices, and suit contexts of about unit length and rewards of about unit size.

    :param beta: the bonus's coefficient. 0 gives a greedy network.
    :param k: None computes the width exactly. A number estimates it by approximate RND, from k noisy
        random targets.
    :param features: take the gradient at the ``"frozen"`` initial weights, or at the ``"live"`` ones.
    :param unit_length: scale each phi to length 1.
    :param net_arch: the hidden layers of f, which use SiLU. With none, f is linear and is fitted exactly.
    :param learning_rate: Adam's first rate. After t pulls it is divided by 1 + t / 200.
    :param weight_decay: the weight of |theta|^2 beside the sum of squared errors.
    :param gradient_steps: minibatches of ``batch_size`` after each pull, from the last ``buffer_size``.
    """

    _fixed_settings = ("ridge", "k", "features", "unit_length", "net_arch", "buffer_size")

    def __init__(
        self,
        env: GymEnv | str | None,
        *,
        beta: float = 0.1,
        ridge: float = 0.01,
        k: int | None = None,
        features: str = "frozen",
        unit_length: bool = True,
        net_arch: Sequence[int] = (8,),
        learning_rate: float = 0.03,
        weight_decay: float = 0.1,
        gradient_steps: int = 6,
        batch_size: int = 32,
        buffer_size: int = 10_000,
        **kwargs: Any,
    ) -> None:
        self.beta = check_number("beta", beta, 0)
        self.ridge = check_positive("ridge", ridge)
        self.k = None if k is None else check_integer("k", k, 1)
        self.features = check_choice("features", features, ("frozen", "live"))
        self.unit_length = check_flag("unit_length", unit_length)
        if not isinstance(net_arch, list | tuple):
            raise ValueError(f"net_arch must be a list of layer widths, got {net_arch!r}")
        self.net_arch = [check_integer("each width in net_arch", width, 1, 4096) for width in net_arch]
        self.learning_rate: float = check_positive("learning_rate", learning_rate)
        self.weight_decay = check_number("weight_decay", weight_decay, 0)
        self.gradient_steps = check_integer("gradient_steps", gradient_steps, 1)
        self.batch_size = check_integer("batch_size", batch_size, 1)
        self.buffer_size = check_integer("buffer_size", buffer_size, 1)
        super().__init__(env, **kwargs)

    def _setup_model(self) -> None:
        dimension, deep = self._dimension, bool(self.net_arch)
        self.network = nn.Sequential(*create_mlp(dimension, 1, self.net_arch, nn.SiLU, with_bias=deep))
        if not deep:
            nn.init.zeros_(next(self.network.parameters()))  # the ridge solution for no data
        self.optimiser = th.optim.Adam(self.network.parameters(), fused=True)
        self.statistics = (
            RecentPulls(self.buffer_size, dimension) if deep else RidgeRegression(dimension, self.ridge)
        )
        self.bonus = ApproxRND(
            self.network,
            th.zeros(1, dimension),
            k=self.k,
            predictor="ridge",
            features=self.features,
            unit_length=self.unit_length,
            ridge=self.ridge,
            target_noise=math.sqrt(self.ridge),
        )

    def _inputs(self, observation: np.ndarray) -> th.Tensor:
        # Hidden layers start out expecting entries of unit variance, not a vector of unit length.
        scale = math.sqrt(self._dimension) if self.net_arch else 1.0
        return th.from_numpy(scale * self._contexts(observation)).float()

    def _width(self, inputs: th.Tensor) -> th.Tensor:
        """sqrt(phi' Sigma^-1 phi), (arms, d) to (arms, 1). RND's error is sqrt(ridge) times this."""
        return self.bonus(inputs) / math.sqrt(self.ridge)

    @th.no_grad()
    def _explore(self, observation: np.ndarray, rng: np.random.Generator) -> int:
        inputs = self._inputs(observation)
        return int((self.network(inputs) + self.beta * self._width(inputs)).argmax())

    @th.no_grad()
    def _exploit(self, observation: np.ndarray) -> int:
        return int(self.network(self._inputs(observation)).argmax())

    def _update(
        self, observation: np.ndarray, action: int, reward: float, next_observation: np.ndarray | None
    ) -> None:
        pulled = self._inputs(observation)[action, None]
        self.bonus.update(pulled, th.zeros(1, dtype=th.long), pulled)
        self.statistics.add(pulled[0].numpy(), reward)
        if isinstance(self.statistics, RecentPulls):
            self._descend(self.statistics)
        else:
            nn.utils.vector_to_parameters(th.tensor(self.statistics.theta).float(), self.network.parameters())

    def _descend(self, pulls: RecentPulls) -> None:
        """Move towards argmin of the sum of (r - f(x))^2, plus weight_decay |theta|^2."""
        count = int(pulls.count)
        stored = min(count, self.buffer_size)
        self.optimiser.param_groups[0].update(
            lr=self.learning_rate / (1 + count / PULLS_TO_HALVE_RATE),
            weight_decay=2 * self.weight_decay / stored,
        )
        rows = self._rng.integers(stored, size=(self.gradient_steps, self.batch_size))
        for inputs, rewards in zip(
            th.tensor(pulls.inputs[rows]), th.tensor(pulls.rewards[rows]), strict=True
        ):
            self.optimiser.zero_grad()
            nn.functional.mse_loss(self.network(inputs)[:, 0], rewards).backward()
            self.optimiser.step()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["statistics", "network", "optimiser", "bonus"], []
