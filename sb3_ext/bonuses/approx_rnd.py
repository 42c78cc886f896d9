"""Approximate RND (Chen 2021): RND with a linear predictor on the Q-network's gradient features."""

import math
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from gym_hardexplore.checks import check_choice, check_flag, check_integer, check_number, check_positive
from sb3_ext.bonuses.approx.fast_features import Shortcut
from sb3_ext.bonuses.approx.gradients import Features, GradientFeatures
from sb3_ext.bonuses.approx.predictors import Predictor, ProjectionPredictor, RidgePredictor, SGDPredictor
from sb3_ext.bonuses.approx.projection import MAX_PAIRS
from sb3_ext.bonuses.base import Bonus, KeyedBatch, Waiting
from sb3_ext.observations.inputs import Inputs, to_device
from sb3_ext.observations.scaling import RunningMoments, begins_with_scaler, weigh_inputs

# The gap holds k floats for each parameter of the network: 2 GB at most.
MAX_GAP_FLOATS = 500_000_000
_FORMULAS = ("forward", "errors", "update")


class ApproxRND(Bonus):
    """b(s, a) = sqrt(mean(((W - V) phi(s, a))^2)), over the k rows of W and V.

    :param network: maps a batch of observations to (batch, actions)
    :param example: a batch of one observation
    :param k: rows of the target. ``None``, with the ridge predictor, gives the exact limit
        sqrt(ridge phi' (X'X + ridge I)^-1 phi)
    :param predictor: ``"projection"``, ``"sgd"`` or ``"ridge"``
    :param features: gradients of the ``"frozen"`` initial network, of the ``"live"`` one, or of a
        ``"periodic"`` copy, taken every ``refresh_every`` updates
    :param unit_length: scale each phi to length 1, so that the bonus starts near 1
    :param measure: ``"rms"`` as above, or the thesis's ``"scaled_mse"``: the mean squared error over
        its running standard deviation
    :param ridge: of the projection and ridge predictors
    :param target_noise: standard deviation of the noise added to V phi in each update
    :param n_replayed: replayed pairs in each update of the projection predictor
    :param learning_rate: of the sgd predictor
    :param update_every: the sgd predictor takes one step on each run of this many new pairs
    :param cache: use the compiled form where it is exact (see ``Shortcut``)
    :param cap: the largest bonus, before the agent's coefficient. OPIQ's code has 1 on the chain
    :param forget_steps: over so many steps, the projection predictor forgets what it has learnt about the
        inputs that are in ``focus``, so that a rare thing keeps a bonus. With 0 it never does
    """

    n_updates: th.Tensor

    def __init__(
        self,
        network: nn.Module,
        example: Inputs,
        k: int | None = 16,
        predictor: str = "projection",
        features: str = "frozen",
        refresh_every: int = 1000,
        unit_length: bool = True,
        measure: str = "rms",
        ridge: float = 1.0,
        target_noise: float = 0.0,
        n_replayed: int = 16,
        learning_rate: float = 1e-2,
        update_every: int = 2,
        cache: bool = True,
        cap: float | None = None,
        forget_steps: float = 4000,
    ) -> None:
        super().__init__()
        check_choice("predictor", predictor, ("projection", "sgd", "ridge"))
        self.features = check_choice("features", features, ("frozen", "periodic", "live"))
        self.measure = check_choice("measure", measure, ("rms", "scaled_mse"))
        self.refresh_every = check_integer("refresh_every", refresh_every, 1)
        self.unit_length = check_flag("unit_length", unit_length)
        self.k = None if k is None and predictor == "ridge" else check_integer("k", k, 1)
        self.cap = None if cap is None else check_positive("cap", cap)
        self.forget_steps = check_number("forget_steps", forget_steps, 0)
        check_positive("ridge", ridge)
        check_positive("learning_rate", learning_rate)
        check_number("target_noise", target_noise, 0)
        check_integer("n_replayed", n_replayed, 0, 1024)
        check_integer("update_every", update_every, 1)

        self.gradients = GradientFeatures(network, example)
        size, rows = self.gradients.size, self.k or 1
        if size * rows > MAX_GAP_FLOATS:
            raise ValueError(
                f"k={k} on a network of {size:,} parameters needs {size * rows * 4 / 1e9:,.1f} GB, and the "
                f"limit is {MAX_GAP_FLOATS * 4 / 1e9:.0f} GB; lower k"
            )
        self.predictor: Predictor
        if predictor == "projection":
            self.predictor = ProjectionPredictor(size, rows, target_noise, ridge)
            self.n_replayed = n_replayed
        elif predictor == "sgd":
            self.predictor = SGDPredictor(size, rows, target_noise, learning_rate)
        else:
            self.predictor = RidgePredictor(size, rows, target_noise, ridge)
        self.waiting = Waiting(update_every) if predictor == "sgd" else None
        self.error_moments = RunningMoments() if measure == "scaled_mse" else None
        self.register_buffer("n_updates", th.tensor(0))

        is_fixed_map = predictor == "projection" and features == "frozen" and measure == "rms"
        has_own_formula = any(getattr(type(self), name) is not getattr(ApproxRND, name) for name in _FORMULAS)
        is_exact = is_fixed_map and not (target_noise or cap or has_own_formula)
        self.shortcut = Shortcut(
            self.gradients, self.predictor, unit_length, ridge, check_flag("cache", cache) and is_exact
        )

    @classmethod
    def for_agent(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        network: nn.Module,
        example: Inputs,
        **kwargs: Any,
    ) -> Self:
        return cls(network, example, **kwargs)

    def start(self, observations: Inputs) -> None:
        self._copy_network()  # the network is still untrained, but now knows its inputs' scale
        self.shortcut.forget()

    def set_focus(self, weights: th.Tensor) -> None:
        if begins_with_scaler(self.gradients.network):  # a subclass may have brought a network of its own
            weigh_inputs(self.gradients.network, weights / self.focus)
            super().set_focus(weights)
            self.shortcut.forget()

    def age_focus(self, n_steps: int, generator: np.random.Generator) -> None:
        """Let the target drift, in the first layer's features of the inputs that are in focus.

        The gap there keeps its first spread, so a pair's squared error settles at about 1 / its frequency.
        """
        if self.focus.dim() and self.forget_steps and isinstance(self.predictor, ProjectionPredictor):
            (n_inputs, n_signals), gap = self.gradients.first_block, self.predictor.gap.data
            block = gap[: n_inputs * n_signals].view(n_inputs, -1)
            rows = (self.focus > 1).nonzero()[:, 0]
            noise = to_device(generator.standard_normal((len(rows), block.shape[1]), np.float32), gap.device)
            kept = math.exp(-n_steps / self.forget_steps)
            block[rows] = kept**0.5 * block[rows] + (1 - kept) ** 0.5 * noise

    def forward(self, observations: Inputs) -> th.Tensor:
        if self.k is None:
            assert isinstance(self.predictor, RidgePredictor)
            return self._score(self.predictor.expected_squared_error(self._features(observations)))
        return self._score(self.errors(observations).square().mean(2))

    def errors(self, observations: Inputs) -> th.Tensor:
        """The k signed errors (W - V) phi, shaped (batch, actions, k): samples of the uncertainty."""
        features = map(self._features, self.gradients.chunks(observations))
        return th.cat([self.predictor.errors(chunk) for chunk in features])

    def update(self, observations: Inputs, actions: th.Tensor, next_observations: Inputs) -> None:
        if self.waiting is None:
            self._fit(observations, actions)
        else:
            parts, structure = tree_flatten(observations)
            for taken, *rows in self.waiting.push(actions, *parts):
                self._fit(tree_unflatten(rows, structure), taken)
        if self.features == "periodic":
            self.n_updates += 1
            if self.n_updates % self.refresh_every == 0:
                self._copy_network()

    def _copy_network(self) -> None:
        self.gradients.refresh()
        if self.focus.dim():
            weigh_inputs(self.gradients.network, self.focus)

    def _features(self, observations: Inputs, actions: th.Tensor | None = None) -> Features:
        if self.features == "live":
            self._copy_network()
        features = self.gradients(observations, actions)
        return features.unit_length() if self.unit_length else features

    def _fit(self, observations: Inputs, actions: th.Tensor) -> None:
        features, errors = self._features(observations, actions), None
        if self.error_moments is not None:
            errors = self.predictor.errors(features)
            self.error_moments.update(errors.square().mean(2).flatten())
        self.predictor.update(features, errors)

    def _score(self, squared_error: th.Tensor) -> th.Tensor:
        moments = self.error_moments
        score = squared_error.sqrt_() if moments is None else moments.divide(squared_error)
        return score if self.cap is None else score.clamp(max=self.cap)

    # As agents call it: the same, by compiled kernels where they apply.

    def evaluate(self, batch: KeyedBatch) -> np.ndarray:
        return self.shortcut.values(batch) if self.shortcut.takes(batch) else super().evaluate(batch)

    def evaluate_errors(self, batch: KeyedBatch) -> np.ndarray:
        if self.shortcut.takes(batch):
            return self.shortcut.errors(batch)
        return self.errors(batch.inputs).cpu().numpy()

    def learn(self, batch: KeyedBatch, actions: np.ndarray, next_batch: KeyedBatch) -> None:
        if self.shortcut.takes(batch):
            self.shortcut.project(batch, actions)
            return
        size = MAX_PAIRS if isinstance(self.predictor, ProjectionPredictor) else len(actions)
        for rows in (slice(start, start + size) for start in range(0, len(actions), size)):
            inputs = batch.inputs if size >= len(actions) else batch.subset(rows).inputs
            self.update(inputs, to_device(actions[rows], batch.device), inputs)  # the next are not used

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.shortcut.forget()
        super()._load_from_state_dict(*args, **kwargs)
