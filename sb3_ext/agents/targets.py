"""Temporal-difference targets and losses, as pure functions of (batch, members, actions) tensors."""

import torch as th


def taken(values: th.Tensor, pairs: th.Tensor) -> th.Tensor:
    """Q(s, a) for ``pairs`` given as row * actions + action. Returns (batch, members)."""
    return values.mT.flatten(0, 1).index_select(0, pairs)


def next_value(
    target_values: th.Tensor, online_values: th.Tensor | None = None, optimism: th.Tensor | None = None
) -> th.Tensor:
    """V(s') = max_a (Q_target + optimism)(s', a), for each member. Returns (batch, members).

    With ``online_values`` (double Q), the action is the one that maximises Q_online + optimism.
    ``optimism`` is (batch, actions) or (batch, 1): the bonus times its coefficient.
    """

    def optimistic(values: th.Tensor) -> th.Tensor:
        return values if optimism is None else values + optimism.unsqueeze(1)

    if online_values is None:
        return optimistic(target_values).amax(2)
    best = optimistic(online_values).max(2, keepdim=True).indices
    return optimistic(target_values).gather(2, best).squeeze(2)


def td_target(returns: th.Tensor, discounts: th.Tensor, next_values: th.Tensor) -> th.Tensor:
    """y = R + discount V(s'). The discount, shaped (batch, 1), is gamma^n, or 0 after a real ending."""
    return th.addcmul(returns, discounts, next_values)


def action_gaps(values: th.Tensor) -> th.Tensor:
    """max_b Q(s, b) - Q(s, a). Advantage learning takes a share of it off the target."""
    return values.amax(2, keepdim=True) - values


def loss_and_slopes(errors: th.Tensor, kind: str) -> tuple[float, th.Tensor]:
    """The mean loss of the errors Q - y, and each one's derivative.

    ``"mse"`` is e^2. ``"huber"`` is e^2 / 2 up to |e| = 1, and |e| - 1/2 from there.
    """
    if kind == "mse":
        return errors.square().mean().item(), 2 * errors
    slopes = errors.clamp(-1, 1)
    return errors.sub(slopes, alpha=0.5).mul_(slopes).sum().item() / errors.numel(), slopes
