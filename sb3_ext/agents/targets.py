"""Temporal-difference targets and losses, as pure functions of (batch, members, actions) arrays."""

import numpy as np


def taken(values: np.ndarray, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Q(s, a) for each given row and action. Returns (batch, members)."""
    return values[rows, :, actions]


def best(values: np.ndarray) -> np.ndarray:
    """max_a Q(s, a). Returns (batch, members)."""
    return values.T.copy().max(0).T  # NumPy is slow to reduce a short last axis


def next_value(
    target_values: np.ndarray, online_values: np.ndarray | None = None, optimism: np.ndarray | None = None
) -> np.ndarray:
    """V(s') = max_a (Q_target + optimism)(s', a), for each member. Returns (batch, members).

    With ``online_values`` (double Q), the action is the one that maximises Q_online + optimism.
    ``optimism`` is (batch, actions) or (batch, 1): the bonus times its coefficient.
    """

    def optimistic(values: np.ndarray) -> np.ndarray:
        return values if optimism is None else values + optimism[:, None]

    if online_values is None:
        return best(optimistic(target_values))
    chosen = optimistic(online_values).argmax(2)
    starts = np.arange(0, target_values.size, target_values.shape[2]).reshape(chosen.shape)
    return optimistic(target_values).take(starts + chosen)


def td_target(returns: np.ndarray, discounts: np.ndarray, next_values: np.ndarray) -> np.ndarray:
    """y = R + discount V(s'). The discount, shaped (batch, 1), is gamma^n, or 0 after a real ending."""
    return returns + discounts * next_values


def action_gaps(values: np.ndarray) -> np.ndarray:
    """max_b Q(s, b) - Q(s, a). Advantage learning takes a share of it off the target."""
    return best(values)[:, :, None] - values


def loss_and_slopes(errors: np.ndarray, kind: str) -> tuple[float, np.ndarray]:
    """The mean loss of the errors Q - y, and each one's derivative.

    ``"mse"`` is e^2. ``"huber"`` is e^2 / 2 up to |e| = 1, and |e| - 1/2 from there.
    """
    if kind == "mse":
        return float(np.vdot(errors, errors)) / errors.size, 2 * errors
    slopes = np.minimum(np.maximum(errors, -1), 1)
    return float(np.vdot(errors - slopes / 2, slopes)) / errors.size, slopes
