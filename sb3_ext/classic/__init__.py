"""Bandit and least-squares agents, small enough to read beside the papers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_ext.classic.catalogue import CLASSIC_AGENTS

if TYPE_CHECKING:
    from sb3_ext.classic.gradient_ucb import GradientUCB
    from sb3_ext.classic.linear_bandits import LinearThompson, LinUCB, PreProjection
    from sb3_ext.classic.lsvi import LSVI, RLSVI
    from sb3_ext.classic.multi_armed import UCB, Thompson
    from sb3_ext.classic.planning import policy_value, value_iteration
    from sb3_ext.classic.regret import RegretCallback

__all__ = [
    "LSVI",
    "RLSVI",
    "UCB",
    "GradientUCB",
    "LinUCB",
    "LinearThompson",
    "PreProjection",
    "RegretCallback",
    "Thompson",
    "policy_value",
    "value_iteration",
]

# Loaded on first use, so that listing the agents does not wait for torch.
_MODULES = {
    "RegretCallback": f"{__name__}.regret",
    "policy_value": f"{__name__}.planning",
    "value_iteration": f"{__name__}.planning",
    **{path.split(":")[1]: path.split(":")[0] for path, _ in CLASSIC_AGENTS.values()},
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
