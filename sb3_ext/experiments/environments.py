"""Making any Gymnasium environment by its id, with errors that name the nearest valid word."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from gym_hardexplore.adapters import import_suite, make
from gym_hardexplore.checks import argument_names, check_choice
from sb3_ext.experiments.user_code import import_user_module


def registered_id(env_id: str) -> str:
    """The id without any ``module:`` prefix, having imported that module, or else the id's suite."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_user_module(module, f"environment {env_id!r}")
    else:
        import_suite(name)
    return check_choice("environment", name, gym.registry)


def env_argument_names(env_id: str) -> list[str]:
    """The keyword arguments that the environment's constructor names."""
    spec: EnvSpec = gym.spec(registered_id(env_id))
    entry_point: Any = spec.entry_point
    return argument_names(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point)


def make_env(env_id: str, arguments: dict[str, Any]) -> gym.Env:
    """``gym_hardexplore.make``, raising ``ValueError`` for a bad id or argument."""
    name = registered_id(env_id)
    try:
        env = (make if name == env_id else gym.make)(name, **arguments)
    except (TypeError, AssertionError, KeyError) as error:
        # Checked only after a failure, since a constructor may take **kwargs.
        valid = [*env_argument_names(name), "max_episode_steps"]
        for argument in arguments:
            check_choice(f"{name} argument", argument, valid)
        raise ValueError(f"cannot make {name}: {error!r}") from error
    # SB3 takes no tuples.
    return (
        gym.wrappers.FlattenObservation(env) if isinstance(env.observation_space, gym.spaces.Tuple) else env
    )


def episode_limit(env: gym.Env) -> int | None:
    """The most steps that an episode can have, where the environment says."""
    limits = env.spec and env.spec.max_episode_steps, getattr(env.unwrapped, "horizon", None)
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


def count_states(env: gym.Env) -> int | None:
    """The environment's ``n_states``, if it has one."""
    n_states = getattr(env.unwrapped, "n_states", None)
    return None if n_states is None else int(n_states)
