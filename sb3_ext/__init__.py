"""Stable-Baselines3 agents for deep exploration. Importing this also registers the environments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gym_hardexplore  # noqa: F401

if TYPE_CHECKING:
    from sb3_ext.agents.bonus_dqn import RNDDQN, ApproxRNDDQN, BonusDQN
    from sb3_ext.agents.bootstrapped_dqn import BootstrappedDQN
    from sb3_ext.agents.registry import make_agent
    from sb3_ext.bonuses.base import Bonus
    from sb3_ext.callbacks import UniqueStateVisitCallback
    from sb3_ext.wrappers import IntrinsicRewardWrapper

__all__ = [
    "RNDDQN",
    "ApproxRNDDQN",
    "Bonus",
    "BonusDQN",
    "BootstrappedDQN",
    "IntrinsicRewardWrapper",
    "UniqueStateVisitCallback",
    "make_agent",
]

# Loaded on first use, so that commands which never train do not wait for torch.
_MODULES = {
    "ApproxRNDDQN": "agents.bonus_dqn",
    "Bonus": "bonuses.base",
    "BonusDQN": "agents.bonus_dqn",
    "BootstrappedDQN": "agents.bootstrapped_dqn",
    "IntrinsicRewardWrapper": "wrappers",
    "RNDDQN": "agents.bonus_dqn",
    "UniqueStateVisitCallback": "callbacks",
    "make_agent": "agents.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
