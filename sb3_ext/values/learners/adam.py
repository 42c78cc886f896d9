"""``torch.optim.Adam``'s step, compiled, on the optimiser's own state."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext.values.learners.steps import Adam, Weights, coasting, pack

# Settings of Adam or RMSprop that the kernels do not have.
VARIATIONS = ("weight_decay", "maximize", "amsgrad", "momentum", "centered")


def packed_state(optimizer: th.optim.Optimizer, parameters: list[Any], *moments: str) -> list[np.ndarray]:
    """The step counts and then each moment, packed. They start at zero.

    Do not ask before the first step, since an optimiser that has no state counts as untrained.
    """
    states = optimizer.state
    for p in parameters:
        states[p] = states[p] or {"step": th.zeros(()), **{name: th.zeros_like(p) for name in moments}}
    return [pack([states[p][name] for p in parameters]) for name in ("step", *moments)]


def is_plain(optimizer: th.optim.Optimizer, kind: type, parameters: list[Any]) -> bool:
    """Whether ``optimizer`` is of this kind with no variation, and has treated all ``parameters`` alike."""
    if type(optimizer) is not kind or len(optimizer.param_groups) > 1:
        return False
    settings = optimizer.param_groups[0]
    if any(map(settings.get, VARIATIONS)):
        return False
    counts = {float(optimizer.state.get(p, {}).get("step", 0)) for p in parameters}
    has_all = sorted(map(id, settings["params"])) == sorted(map(id, parameters))
    return has_all and len(counts) == 1 and all(p.requires_grad for p in parameters)


class PackedAdam:
    """Adam on a network's ``Weights``. The state is the optimiser's, which gains each row's last step."""

    def __init__(self, optimizer: th.optim.Optimizer, parameters: list[Any], weights: Weights) -> None:
        self._optimizer, self._parameters, self._weights = optimizer, parameters, weights
        self._adam: Adam | None = None
        self._settings: tuple[float, ...] = ()
        if optimizer.state.get(parameters[0]):  # binding moves the state, which later would look like a load
            self._bind()

    def tuned(self) -> Adam:
        """With the optimiser's present settings. Ask only for a step."""
        adam, group = self._adam or self._bind(), self._optimizer.param_groups[0]
        if (settings := (float(group["lr"]), *group["betas"], group["eps"])) != self._settings:
            adam.rate, adam.beta1, adam.beta2, adam.eps = self._settings = settings
        return adam

    def _bind(self) -> Adam:
        states, group, weights = self._optimizer.state, self._optimizer.param_groups[0], self._weights
        counts, first, second = packed_state(self._optimizer, self._parameters, "exp_avg", "exp_avg_sq")
        count = counts.item(0)
        last = np.full(len(weights.touched), count, np.float32)
        for weight, start in weights.sparse.items():
            own = th.from_numpy(last[start : start + len(weight)])
            states[weight]["row_steps"] = own.copy_(states[weight].get("row_steps", own))
        has_momentum = np.logical_or.reduceat(first != 0, weights.starts[:-1])
        awake_until = (has_momentum & (last == count)) * np.int64(count + coasting(float(group["betas"][0])))
        self._adam = Adam(counts=counts, first=first, second=second, row_steps=last, awake_until=awake_until)
        return self._adam


def wake_all_rows(optimizer: th.optim.Optimizer) -> None:
    """Leave the state as torch's own steps would have, so that they can take over."""
    for weight, state in optimizer.state.items():
        if len(last := state.pop("row_steps", ())):
            missed = (state["step"] - last).view(-1, *[1] * (weight.dim() - 1))
            state["exp_avg_sq"] *= optimizer.param_groups[0]["betas"][1] ** missed
