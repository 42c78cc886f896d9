"""A network's passes and gradient steps: by autograd, which is the definition, and compiled."""

from typing import Any

import torch as th

from sb3_ext.agents.learners.autograd import Learner
from sb3_ext.agents.learners.compiled import CompiledLearner
from sb3_ext.networks import CPU


def make_learner(policy: Any, online: Any, target: Any, optimizer: th.optim.Optimizer) -> Learner:
    """The fastest learner that is exact for these networks of ``policy``."""
    kind = CompiledLearner if policy.is_plain_mlp and policy.device == CPU else Learner
    return kind(online, target, optimizer)
