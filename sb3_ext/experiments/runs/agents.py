"""A run's agent: one of ours by its name, or any Stable-Baselines3 algorithm as ``module:Class``."""

from typing import Any

from gym_hardexplore.checks import argument_defaults, argument_names, check_arguments, check_choice
from sb3_ext.agents import registry
from sb3_ext.experiments.runs.spec import RunSpec
from sb3_ext.experiments.runs.user_code import load_class, with_classes


def is_ours(name: str) -> bool:
    """Whether ``name`` is meant as one from ``hardexplore list``."""
    return ":" not in name


def agent_class(name: str) -> Any:
    """The class that builds and loads this agent."""
    from stable_baselines3.common.base_class import BaseAlgorithm

    if is_ours(name):
        return registry.AGENTS[check_choice("agent", name, registry.AGENTS)].load_class()
    cls = load_class(name, "agent")
    if not issubclass(cls, BaseAlgorithm):
        raise ValueError(f"agent {name!r} must be a subclass of a Stable-Baselines3 algorithm")
    return cls


def agent_preset(name: str, env_id: str) -> dict[str, Any]:
    """The shipped overrides, which only our own agents have."""
    return registry.preset(name, env_id) if is_ours(name) else {}


def parallel_envs(spec: RunSpec) -> int | None:
    """The run's ``n_envs``, or else its agent's. The usual single one stays None, which keeps its folder."""
    own = registry.AGENTS[spec.agent].n_envs if is_ours(spec.agent) else 1
    return None if own == 1 and spec.n_envs in (None, 1) else spec.n_envs or own


def agent_arguments(spec: RunSpec) -> dict[str, Any]:
    """The run's arguments, checked by name, over those that the agent's name and preset stand for."""
    if is_ours(spec.agent):
        return registry.agent_settings(spec.agent, spec.env_id, **spec.agent_args)
    check_arguments(spec.agent, spec.agent_args, agent_class(spec.agent))
    return spec.agent_args


def build_agent(spec: RunSpec, env: Any) -> Any:
    """A new, seeded model."""
    from stable_baselines3.common.utils import set_random_seed

    from sb3_ext.observations import check_observation_space

    arguments = with_classes(spec.agent_args)
    if is_ours(spec.agent):
        return registry.make_quietly(spec.agent, env, seed=spec.seed, **arguments)
    cls = agent_class(spec.agent)
    check_observation_space(env.observation_space)  # SB3 would fail inside torch, and some steps later
    if "policy" in argument_names(cls):
        arguments.setdefault("policy", registry.policy_for(env.observation_space))
    if isinstance(arguments.get("train_freq"), list):
        arguments["train_freq"] = tuple(arguments["train_freq"])  # TOML has no tuples
    # The class may draw random numbers before it reaches SB3's own seeding.
    set_random_seed(spec.seed)
    try:
        return cls(env=env, seed=spec.seed, **arguments)
    except TypeError:
        # Checked only after a failure, since the class may take some of these for itself.
        policy = cls.policy_aliases.get(arguments.get("policy"), arguments.get("policy"))
        if isinstance(policy, type):
            check_arguments("policy_kwargs", arguments.get("policy_kwargs") or {}, policy)
        raise


def agent_settings(spec: RunSpec, model: Any) -> dict[str, Any]:
    """The model's arguments with their defaults, so that a changed default can be noticed."""
    if is_ours(spec.agent):
        return model.settings()
    defaults = argument_defaults(type(model)).items()
    plain = {name: value for name, value in defaults if isinstance(value, bool | int | float | str | None)}
    return {name: value for name, value in plain.items() if name not in ("seed", "env")} | spec.agent_args
