"""Copying and comparing torch modules, and finding their hooks."""

import copy
import sys
from collections.abc import Sequence
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch as th

# torch has no public way to ask whether a module, a parameter or an optimiser has hooks.
_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
)
# The same for those on all modules or all optimisers, by the Python module that holds them.
_GLOBAL_HOOKS = {
    "torch.nn.modules.module": [f"_global{name}" for name in _HOOKS[:4]],
    "torch.optim.optimizer": ["_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"],
}


def has_hooks(part: Any) -> bool:
    if isinstance(part, th.nn.Module):  # which is slow to say that it lacks an attribute
        return any(map(vars(part).get, _HOOKS))
    return any(getattr(part, name, None) for name in _HOOKS)


def has_global_hooks() -> bool:
    return any(_global_hooks())


def _global_hooks() -> list[dict[Any, Any]]:
    return [getattr(sys.modules[owner], name) for owner, names in _GLOBAL_HOOKS.items() for name in names]


class Snapshot:
    """All of a module but its parameters' values: its layers, hooks, buffers, and where its tensors are.

    Comparing takes microseconds, where walking the module would take a hundred.
    """

    def __init__(self, module: th.nn.Module) -> None:
        held = [vars(part) for part in module.modules()]
        self._sized = [*held, *(own[name] for own in held for name in _HOOKS[:2]), *_global_hooks()]
        self._named = [
            own[name] for own in held for name in ("_modules", "_parameters", "_buffers") if own[name]
        ]
        self._numbers = [(own, name) for own in held for name, value in own.items() if type(value) is float]
        self._tensors = [*module.parameters(), *module.buffers()]
        is_readable = all(tensor.is_cpu and tensor.dtype != th.bfloat16 for tensor in self._tensors)
        self._buffers = [buffer.detach().numpy() for buffer in module.buffers() if is_readable]
        # These are kept alive, so that nothing else can take their ids or addresses.
        self._kept = [*module.modules(), *(tensor.data for tensor in self._tensors)]
        self._state = self._read()

    def is_current(self) -> bool:
        return self._read() == self._state

    def _read(self) -> list[Any]:
        return [
            *map(len, self._sized),
            *map(id, chain.from_iterable(map(dict.values, self._named))),
            *starmap(dict.get, self._numbers),
            *map(th.Tensor.data_ptr, self._tensors),
            *map(np.ndarray.tobytes, self._buffers),
        ]


def is_alike(first: Any, second: Any) -> bool:
    """Whether two linear layers have the same weights."""
    return th.equal(first.bias, second.bias) and th.equal(first.weight, second.weight)


def copy_of(module: Any, shared: Sequence[Any] = ()) -> Any:
    """A deep copy, even with ``weight_norm`` or a kept activation, whose tensors torch refuses to copy."""
    held = (value for part in module.modules() for value in vars(part).values() if th.is_tensor(value))
    detached = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
    return copy.deepcopy(module, detached | {id(part): part for part in shared})
