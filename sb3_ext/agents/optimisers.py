"""Cheaper ways to take the very step that the policy's optimiser would take."""

from typing import Any

import torch as th

# Adam's moments for a weight that gets no gradient fade into denormals, which are slow on many CPUs.
FLUSH_INTERVAL = 128
FLUSH_BELOW = 1e-30


def is_plain_adam(optimizer: th.optim.Optimizer) -> bool:
    if type(optimizer) is not th.optim.Adam or len(optimizer.param_groups) > 1:
        return False
    settings = optimizer.param_groups[0]
    return bool(settings["fused"]) and not (
        settings["weight_decay"] or settings["amsgrad"] or settings["maximize"]
    )


class Stepper:
    """``optimizer.step()``. For plain Adam it calls the fused kernel itself, on the optimiser's own state.

    On a small network, the Python around that kernel takes five times as long as the kernel.
    """

    def __init__(self, optimizer: th.optim.Optimizer, parameters: list[Any]) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._calls = 0

    def __call__(self) -> None:
        optimizer = self._optimizer
        parameters = [parameter for parameter in self._parameters if parameter.grad is not None]
        states = [optimizer.state[parameter] for parameter in parameters]
        if all(states) and is_plain_adam(optimizer):
            _fused_adam(parameters, states, optimizer.param_groups[0])
        else:
            optimizer.step()
        self._calls += 1
        if self._calls % FLUSH_INTERVAL == 0:
            for state in states:
                for moment in filter(th.is_tensor, state.values()):
                    moment.masked_fill_(moment.abs() < FLUSH_BELOW, 0)


def _fused_adam(parameters: list[Any], states: list[dict[str, Any]], settings: dict[str, Any]) -> None:
    steps = [state["step"] for state in states]
    th._foreach_add_(steps, [th.ones_like(steps[0])] * len(steps))
    th._fused_adam_(
        [parameter.data for parameter in parameters],
        [parameter.grad for parameter in parameters],
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        steps,
        lr=settings["lr"],
        beta1=settings["betas"][0],
        beta2=settings["betas"][1],
        eps=settings["eps"],
        weight_decay=0.0,
        amsgrad=False,
        maximize=False,
    )


class LazyAdam:
    """Steps only the rows of one weight that have a gradient, with the same result as Adam's.

    Without momentum, a row whose gradient is zero stays put, and its second moment is multiplied
    by beta2. That can be made up when the row is next used, so a step's cost does not grow with the
    number of inputs. The state is the optimiser's own, plus the step at which each row was last used.
    """

    def __init__(self, optimizer: th.optim.Optimizer, weight: th.Tensor) -> None:
        self._optimizer, self._weight = optimizer, weight

    @property
    def is_exact(self) -> bool:
        has_rows = self._weight.dim() == 3  # a FanOutLinear's weight
        return has_rows and is_plain_adam(self._optimizer) and not self._optimizer.param_groups[0]["betas"][0]

    def step(self, rows: th.Tensor, gradients: th.Tensor) -> None:
        settings, state = self._optimizer.param_groups[0], self._state()
        beta2 = settings["betas"][1]
        step = state["step"].add_(1).item()
        moments = state["exp_avg_sq"].flatten(1)
        decay = beta2 ** (step - state["row_steps"].index_select(0, rows))
        state["row_steps"].index_fill_(0, rows, step)

        second = moments.index_select(0, rows).mul_(decay.unsqueeze(1))
        second.addcmul_(gradients, gradients, value=1 - beta2).clamp_(min=1e-30)  # never a denormal
        moments.index_copy_(0, rows, second)
        correction = (1 - beta2**step) ** 0.5
        weights = self._weight.data.flatten(1)
        moved = weights.index_select(0, rows)
        moved.addcdiv_(
            gradients, second.sqrt_().add_(settings["eps"] * correction), value=-settings["lr"] * correction
        )
        weights.index_copy_(0, rows, moved)

    def settle(self) -> None:
        """Bring every row up to date, so that the optimiser itself can take the next step."""
        state = self._optimizer.state.get(self._weight, {})
        if "row_steps" in state:
            decay = self._optimizer.param_groups[0]["betas"][1] ** (state["step"] - state.pop("row_steps"))
            state["exp_avg_sq"].mul_(decay.view(-1, 1, 1))

    def _state(self) -> dict[str, Any]:
        state, weight = self._optimizer.state[self._weight], self._weight.data
        if not state:
            state.update(
                step=weight.new_zeros(()), exp_avg=th.zeros_like(weight), exp_avg_sq=th.zeros_like(weight)
            )
        if "row_steps" not in state:
            state["row_steps"] = weight.new_full((len(weight),), float(state["step"]))
        return state
