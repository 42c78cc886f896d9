"""A network's passes and gradient steps: by autograd, which is the definition, and compiled."""

from typing import Any

import torch as th

from sb3_ext.networks.tensors import CPU, has_global_hooks, has_hooks
from sb3_ext.values.learners.adam import wake_all_rows
from sb3_ext.values.learners.autograd import Learner
from sb3_ext.values.learners.compiled import CompiledLearner


def make_learner(
    policy: Any, online: Any, target: Any, optimizer: th.optim.Optimizer, present: Learner | None = None
) -> Learner:
    """The fastest learner that is exact for these networks of ``policy``, which may be ``present``."""
    networks = [online] if target is None else [online, target]
    parts = [optimizer, *(part for net in networks for part in (*net.modules(), *net.parameters()))]
    is_plain = policy.is_plain_mlp and policy.device == CPU and all(net.is_as_built() for net in networks)
    is_hooked = has_global_hooks() or any(map(has_hooks, parts))
    kind = CompiledLearner if is_plain and not is_hooked else Learner
    if type(present) is kind and list(map(id, present.parts)) == list(map(id, parts)):
        return present
    learner = kind(online, target, optimizer)
    learner.parts = parts
    if kind is Learner:
        wake_all_rows(optimizer, learner.parameters[0])
    return learner
