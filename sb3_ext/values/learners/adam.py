"""``torch.optim.Adam``'s step, compiled, on the optimiser's own state."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_ext.compiled.steps import adam_step

# A row's momentum counts as spent once it has faded to this share.
SPENT = 1e-8
# Settings of Adam or RMSprop that the kernels do not have.
VARIATIONS = ("weight_decay", "maximize", "amsgrad", "momentum", "centered")


def pack(tensors: list[Any]) -> np.ndarray:
    """Move the tensors' values into one block of memory, and return that block."""
    block = th.cat([tensor.data.flatten() for tensor in tensors])
    for tensor, part in zip(tensors, block.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = part.view_as(tensor)
    return block.numpy()


def packed_state(optimizer: th.optim.Optimizer, *moments: str) -> list[np.ndarray]:
    """The step counts and then each moment, packed. They start at zero.

    Do not ask before the first step, since an optimiser that has no state counts as untrained.
    """
    states, parameters = optimizer.state, optimizer.param_groups[0]["params"]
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
    has_all = list(map(id, settings["params"])) == list(map(id, parameters))
    return has_all and len(counts) == 1 and all(p.requires_grad for p in parameters)


class PackedAdam:
    """Adam on packed ``weights``, of which the first ``n_rows`` rows may sleep (see ``adam_step``).

    The state is the torch optimiser's, and is saved with it. It gains each row's last step.
    """

    def __init__(
        self, optimizer: th.optim.Optimizer, weights: np.ndarray, n_rows: int, row_size: int
    ) -> None:
        self._optimizer, self._weights, self._n_rows, self._row_size = optimizer, weights, n_rows, row_size
        self._settings = np.zeros(5, np.float32)
        self._is_bound = False

    def step(self, gradient: np.ndarray, touched: np.ndarray, changed: np.ndarray) -> None:
        if not self._is_bound:
            self._bind()
        group = self._optimizer.param_groups[0]
        beta1, beta2 = group["betas"]
        self._counts += 1
        count = int(self._counts.item(0))
        correction = math.sqrt(1 - beta2**count)
        rate = float(group["lr"]) * correction / (1 - beta1**count)
        self._settings[:] = rate, beta1, 1 - beta1, 1 - beta2, group["eps"] * correction
        adam_step(
            *(self._weights, gradient, self._first, self._second, self._row_size, touched, changed),
            *(self._awake_until, self._row_steps, count, _coasting(beta1), beta2, self._settings),
        )

    def _bind(self) -> None:
        states, group = self._optimizer.state, self._optimizer.param_groups[0]
        self._counts, self._first, self._second = packed_state(self._optimizer, "exp_avg", "exp_avg_sq")
        count = int(self._counts.item(0))
        last = states[group["params"][0]].setdefault("row_steps", th.full((self._n_rows,), float(count)))
        self._row_steps = last.numpy()
        has_momentum = self._first[: self._n_rows * self._row_size].reshape(-1, self._row_size).any(1)
        is_awake = has_momentum & (self._row_steps == count)
        self._awake_until = is_awake * np.int64(count + _coasting(group["betas"][0]))
        self._is_bound = True


def wake_all_rows(optimizer: th.optim.Optimizer, first: th.Tensor) -> None:
    """Leave the state as torch's own steps would have, so that they can take over."""
    state = optimizer.state.get(first, {})
    if len(last := state.pop("row_steps", ())):
        missed = (state["step"] - last).view(-1, *[1] * (first.dim() - 1))
        state["exp_avg_sq"] *= optimizer.param_groups[0]["betas"][1] ** missed


def _coasting(beta1: float) -> int:
    return math.ceil(math.log(SPENT) / math.log(beta1)) if beta1 else 0
