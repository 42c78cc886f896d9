"""Every agent by its name. Importing this does not load torch."""

import copy
import logging
import pkgutil
import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

import gymnasium as gym

from gym_hardexplore.checks import check_arguments, check_choice
from sb3_ext.classic.catalogue import CLASSIC_AGENTS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentSpec:
    """A class, as ``module:name``, and the settings that make it this agent."""

    entry_point: str
    description: str
    settings: dict[str, Any] = field(default_factory=dict)

    def load_class(self) -> Any:
        return pkgutil.resolve_name(self.entry_point)


_BONUS = "sb3_ext.agents.bonus_dqn:BonusDQN"
_APPROX = "sb3_ext.agents.bonus_dqn:ApproxRNDDQN"
_ENSEMBLE = "sb3_ext.agents.bootstrapped_dqn:BootstrappedDQN"
_THESIS = {
    "bonus_kwargs": {
        "predictor": "sgd",
        "features": "live",
        "unit_length": False,
        "measure": "scaled_mse",
        "k": 64,
    },
    "bootstrap_coef": 0.0,
    "loop_penalty": 0.0,
    "scale_with_reward": False,
}

AGENTS: dict[str, AgentSpec] = {
    "dqn": AgentSpec(_BONUS, "epsilon-greedy DQN, with no bonus"),
    "rnd": AgentSpec("sb3_ext.agents.bonus_dqn:RNDDQN", "random network distillation, as a reward"),
    "count": AgentSpec(_BONUS, "optimism from exact visit counts", {"bonus": "count"}),
    "approx-rnd": AgentSpec(_APPROX, "optimism from the Q-network's gradient features"),
    "approx-rnd-action": AgentSpec(
        _APPROX, "the thesis's approximate RND, used only when acting", _THESIS | {"action_coef": 0.01}
    ),
    "approx-rnd-reward": AgentSpec(
        _APPROX,
        "the thesis's approximate RND, as a reward",
        _THESIS | {"action_coef": 0.0, "reward_coef": 0.001},
    ),
    "approx-rnd-thompson": AgentSpec(
        _APPROX, "approximate RND that acts on one signed error for each episode", {"thompson": True}
    ),
    "bs": AgentSpec(_ENSEMBLE, "a bootstrapped ensemble", {"prior_scale": 0.0, "mask_prob": 0.5}),
    "bsr": AgentSpec(
        _ENSEMBLE,
        "a bootstrapped ensemble, pulled to its initial weights",
        {"prior_scale": 0.0, "prior_l2": 1e-4, "mask_prob": 0.5},
    ),
    "bsp": AgentSpec(_ENSEMBLE, "a bootstrapped ensemble with random prior networks"),
    "ensemble-rlsvi": AgentSpec(
        _ENSEMBLE,
        "an ensemble with random priors and noisy rewards",
        {"mask_prob": 1.0, "reward_noise": 0.01},
    ),
    **{name: AgentSpec(*entry) for name, entry in CLASSIC_AGENTS.items()},
}


def preset(name: str, env_id: str | None) -> dict[str, Any]:
    """The shipped overrides for this agent on this environment; often there are none."""
    plain_id = (env_id or "").rpartition(":")[2].removeprefix("hardexplore/")
    return copy.deepcopy(_presets().get(check_choice("agent", name, AGENTS), {}).get(plain_id, {}))


def agent_settings(name: str, env_id: str | None, /, **overrides: Any) -> dict[str, Any]:
    """The agent's own settings, then its preset, then ``overrides``. Nested dictionaries are merged."""
    spec = AGENTS[check_choice("agent", name, AGENTS)]
    check_arguments(name, overrides, spec.load_class())
    return _merged(_merged(copy.deepcopy(spec.settings), preset(name, env_id)), overrides)


def make_agent(name: str, env: Any, **overrides: Any) -> Any:
    """Build an agent by its name, with its preset for ``env``: an environment, a ``VecEnv`` or an id."""
    from stable_baselines3.common.preprocessing import is_image_space

    if isinstance(env, str):
        env = gym.make(env)
    env_spec = env.spec if isinstance(env, gym.Env) else env.get_attr("spec", 0)[0]
    env_id = env_spec.id if env_spec else None
    settings = agent_settings(name, env_id, **overrides)
    if applied := preset(name, env_id):
        logger.info("%s uses its preset for %s: %s", name, env_id, applied)
    if name in CLASSIC_AGENTS:
        return AGENTS[name].load_class()(env=env, **settings)
    if isinstance(env.observation_space, gym.spaces.Dict):
        settings.setdefault("policy", "MultiInputPolicy")
    settings.setdefault("policy", "CnnPolicy" if is_image_space(env.observation_space) else "MlpPolicy")
    return AGENTS[name].load_class()(env=env, **settings)


@cache
def _presets() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("presets.toml").read_text("utf-8"))


def _merged(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        both_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_nested else value
    return merged
