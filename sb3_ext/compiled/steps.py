"""Steps on a vector of weights that begins with a row for each input. Idle rows cost nothing."""

from typing import Any

import numpy as np

from sb3_ext.compiled.jit import F, Flags, Indices, Vector, kernel, part

# Smaller moments become zero: they would fade into denormals, which are slow on many CPUs.
FLUSH_BELOW = F(1e-30)


@kernel
def squared_length(gradient: Vector, row_size: int, touched: Flags) -> float:
    """|gradient|^2, where the rows that are not ``touched`` are zero."""
    total = F(0)
    for row in range(len(touched) + 1):
        if row == len(touched) or touched[row]:
            piece = gradient[row * row_size : len(gradient) if row == len(touched) else (row + 1) * row_size]
            for j in range(len(piece)):
                total += piece[j] * piece[j]
    return float(total)


@part
def _adam(
    weights: Vector, gradient: Vector, first: Vector, second: Vector, decay: float, settings: Vector
) -> None:
    rate, beta1, share1, share2, eps = settings[0], settings[1], settings[2], settings[3], settings[4]
    for j in range(len(weights)):
        m = beta1 * first[j] + share1 * gradient[j]
        v = decay * second[j] + share2 * gradient[j] * gradient[j]
        weights[j] -= rate * m / (np.sqrt(v) + eps)
        first[j], second[j] = F(0) if abs(m) < FLUSH_BELOW else m, F(0) if v < FLUSH_BELOW else v
        gradient[j] = 0


@kernel
def adam_step(
    weights: Vector,
    gradient: Vector,
    first: Vector,
    second: Vector,
    row_size: int,
    touched: Flags,
    changed: Flags,
    awake_until: Indices,
    row_steps: Vector,
    step: int,
    coasting: int,
    beta2: float,
    settings: Vector,
) -> None:
    """One step of Adam. It clears ``gradient`` and ``touched``, and flags the rows that it ``changed``.

    A row sleeps once it has had no gradient for ``coasting`` steps, by when its momentum is spent. The
    decay that its second moment misses is made up on waking, from its last step in ``row_steps``.

    :param settings: the step size, beta1, 1 - beta1, 1 - beta2 and eps, corrected for bias
    """
    for row in range(len(touched) + 1):
        start, end, decay = row * row_size, len(weights), beta2
        if row < len(touched):
            if touched[row]:
                touched[row], awake_until[row] = False, step + coasting
            if awake_until[row] < step:
                continue
            if row_steps[row] < step - 1:
                decay = beta2 ** (F(step) - row_steps[row])
            end, row_steps[row], changed[row] = start + row_size, step, True
        _adam(weights[start:end], gradient[start:end], first[start:end], second[start:end], decay, settings)


def rmsprop_settings(group: dict[str, Any]) -> np.ndarray:
    """A torch optimiser's settings, as the kernels take them."""
    return np.array([float(group["lr"]), group["alpha"], 1 - group["alpha"], group["eps"]], F)


@part
def rmsprop(weights: Vector, gradient: Vector, squares: Vector, decay: float, settings: Vector) -> None:
    """One step of RMSprop, which clears ``gradient``.

    :param settings: the step size, alpha, 1 - alpha and eps
    """
    rate, share, eps = settings[0], settings[2], settings[3]
    for j in range(len(weights)):
        v = decay * squares[j] + share * gradient[j] * gradient[j]
        weights[j] -= rate * gradient[j] / (np.sqrt(v) + eps)
        squares[j], gradient[j] = F(0) if v < FLUSH_BELOW else v, 0


@kernel
def rmsprop_step(weights: Vector, gradient: Vector, squares: Vector, settings: Vector) -> None:
    """``rmsprop`` on every weight."""
    rmsprop(weights, gradient, squares, settings[1], settings)


@kernel
def follow(target: Vector, weights: Vector, tau: float, row_size: int, changed: Flags) -> None:
    """target += tau (weights - target), where the rows that are not ``changed`` are equal already."""
    for row in range(len(changed) + 1):
        start, end = row * row_size, len(weights)
        if row < len(changed):
            if not changed[row]:
                continue
            end, changed[row] = start + row_size, tau < 1
        own, other = target[start:end], weights[start:end]
        for j in range(len(own)):
            own[j] = own[j] + tau * (other[j] - own[j]) if tau < 1 else other[j]
