"""Exact values from a finite environment's model. Returns are undiscounted and end at its horizon."""

from dataclasses import dataclass

import numpy as np

from gym_hardexplore.envs.finite import TabularModel

MAX_Q_VALUES = 100_000_000  # 800 MB


@dataclass(frozen=True, eq=False)
class Solution:
    """The optimal values of a finite-horizon MDP."""

    q_values: np.ndarray  # (horizon, S, A): Q* at each step of an episode, counted from 0
    optimal_return: float  # V* at step 0, averaged over the first state


def value_iteration(model: TabularModel) -> Solution:
    """The slides' Algorithm 2: from V = 0 at the horizon, back up and maximise, one step at a time."""
    _check_model(model)
    if model.horizon * model.rewards.size > MAX_Q_VALUES:
        raise ValueError(f"horizon x states x actions must be at most {MAX_Q_VALUES:,} for value_iteration")
    q_values = np.empty((model.horizon, *model.rewards.shape))
    values = np.zeros(len(model.rewards))
    for step in reversed(range(model.horizon)):
        q_values[step] = model.backup(values)
        values = q_values[step].max(axis=1)
    return Solution(q_values, float(model.start @ values))


def policy_value(model: TabularModel, policy: np.ndarray) -> float:
    """The expected return of a policy, given as action probabilities of shape (S, A) or (horizon, S, A)."""
    _check_model(model)
    policy, shape = np.asarray(policy), (model.horizon, *model.rewards.shape)
    if policy.shape not in (shape, shape[1:]):
        raise ValueError(f"policy must have shape {shape[1:]} or {shape}, got {policy.shape}")
    if not (policy.min() >= 0 and np.abs(policy.sum(axis=-1) - 1).max() < 1e-6):
        raise ValueError("policy must hold probabilities that sum to 1 over the actions")
    values = np.zeros(len(model.rewards))
    for probabilities in np.broadcast_to(policy, shape)[::-1]:
        values = (probabilities * model.backup(values)).sum(axis=1)
    return float(model.start @ values)


def _check_model(model: TabularModel) -> None:
    if not isinstance(model, TabularModel):
        raise ValueError(f"expected a model, as from env.unwrapped.model(), got {type(model).__name__}")
