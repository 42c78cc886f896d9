"""``torch.optim.Adam``'s step, compiled, on the optimiser's own state."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext.compiled.mlp import Network
from sb3_ext.compiled.steps import Adam, adam_step, coasting

# Settings of Adam or RMSprop that the kernels do not have.
VARIATIONS = ("weight_decay", "maximize", "amsgrad", "momentum", "centered")


def pack(tensors: list[Any]) -> np.ndarray:
    """Move the tensors' values into one block of memory, and return that block."""
    block = th.cat([th.empty(0), *(tensor.data.flatten().cpu() for tensor in tensors)])
    for tensor, part in zip(tensors, block.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = part.view_as(tensor)
    return block.numpy()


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
    """Adam on a ``Network``. The state is the torch optimiser's, which gains each row's last step."""

    def __init__(self, optimizer: th.optim.Optimizer, parameters: list[Any], network: Network) -> None:
        self._optimizer, self._parameters, self._network = optimizer, parameters, network
        self._adam: Adam | None = None
        self._settings: tuple[float, ...] = ()

    def step(self) -> None:
        adam_step(self._network, self.current())

    def current(self) -> Adam:
        """With the settings that the optimiser has now."""
        adam, group = self._adam or self._bind(), self._optimizer.param_groups[0]
        if (settings := (float(group["lr"]), *group["betas"], group["eps"])) != self._settings:
            adam.rate, adam.beta1, adam.beta2, adam.eps = self._settings = settings
        return adam

    def _bind(self) -> Adam:
        states, group, network = self._optimizer.state, self._optimizer.param_groups[0], self._network
        counts, first, second = packed_state(self._optimizer, self._parameters, "exp_avg", "exp_avg_sq")
        count = int(counts.item(0))
        last = (
            states[self._parameters[0]]
            .setdefault("row_steps", th.full((network.n_rows,), float(count)))
            .numpy()
        )
        has_momentum = first[: network.n_rows * network.row_size].reshape(-1, network.row_size).any(1)
        awake_until = (has_momentum & (last == count)) * np.int64(count + coasting(float(group["betas"][0])))
        self._adam = Adam(counts=counts, first=first, second=second, row_steps=last, awake_until=awake_until)
        return self._adam


def wake_all_rows(optimizer: th.optim.Optimizer, first: th.Tensor) -> None:
    """Leave the state as torch's own steps would have, so that they can take over."""
    state = optimizer.state.get(first, {})
    if len(last := state.pop("row_steps", ())):
        missed = (state["step"] - last).view(-1, *[1] * (first.dim() - 1))
        state["exp_avg_sq"] *= optimizer.param_groups[0]["betas"][1] ** missed
