"""A network's passes and gradient steps: by autograd, which is the definition, and compiled."""

from typing import Any, NamedTuple

import torch as th

from sb3_ext.networks.extractors import has_large_images
from sb3_ext.networks.tensors import CPU, has_global_hooks, has_hooks
from sb3_ext.values.learners.adam import wake_all_rows
from sb3_ext.values.learners.autograd import Learner
from sb3_ext.values.learners.compiled import CompiledLearner


class Obstacle(NamedTuple):
    """Something that the compiled learner cannot do exactly."""

    cause: str
    remedy: str | None  # None if the task needs it


def make_learner(
    policy: Any, online: Any, target: Any, optimizer: th.optim.Optimizer, present: Learner | None = None
) -> Learner:
    """The fastest learner that is exact for these networks of ``policy``, which may be ``present``."""
    parts = _parts(online, target, optimizer)
    kind = Learner if obstacles(policy, online, target, optimizer) else CompiledLearner
    if type(present) is kind and list(map(id, present.parts)) == list(map(id, parts)):
        return present
    learner = kind(online, target, optimizer)
    learner.parts = parts
    if kind is Learner:
        wake_all_rows(optimizer, learner.parameters[0])
    return learner


def obstacles(policy: Any, online: Any, target: Any, optimizer: th.optim.Optimizer) -> list[Obstacle]:
    """All that keeps these networks of ``policy`` from being compiled."""
    found = [] if policy.is_plain_mlp else _obstacles_as_built(policy)
    if policy.device != CPU:
        found.append(Obstacle(f"the device is {policy.device}", 'use device="cpu"'))
    if not all(net.is_as_built() for net in (online, target) if net is not None):
        found.append(Obstacle("a layer has been added or replaced", "shape it with net_arch alone"))
    if has_global_hooks():
        found.append(Obstacle("torch has a hook on all modules or optimisers", "remove that global hook"))
    if hooked := [part for part in _parts(online, target, optimizer) if has_hooks(part)]:
        found.append(Obstacle(f"there is a hook on its {_names(map(type, hooked))}", "remove the hook"))
    return found


def _obstacles_as_built(policy: Any) -> list[Obstacle]:
    found = []
    if kinds := policy.uncompiled["features_extractor_class"]:
        is_needed = has_large_images(policy.observation_space)
        remedy = None if is_needed else "use MlpPolicy on flat observations, with its own extractor"
        found.append(Obstacle(f"the features extractor is {_names(kinds)}", remedy))
    if kinds := policy.uncompiled["activation_fn"]:
        found.append(Obstacle(f"activation_fn is {_names(kinds)}", "make activation_fn ReLU or LeakyReLU"))
    return found or [Obstacle("the policy's is_plain_mlp has been switched off", "leave is_plain_mlp alone")]


def _parts(online: Any, target: Any, optimizer: th.optim.Optimizer) -> list[Any]:
    networks = [online] if target is None else [online, target]
    return [optimizer, *(part for net in networks for part in (*net.modules(), *net.parameters()))]


def _names(kinds: Any) -> str:
    return " and ".join(sorted({getattr(kind, "__name__", repr(kind)) for kind in kinds}))
