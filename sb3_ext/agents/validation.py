"""The checks of a deep agent's environment and settings, made before anything is built."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage

from gym_hardexplore.checks import (
    check_arguments,
    check_choice,
    check_flag,
    check_integer,
    check_number,
    check_positive,
)
from sb3_ext.agents.policies import EnsembleQNetwork, MlpPolicy
from sb3_ext.buffers import TransitionBuffer
from sb3_ext.networks.tensors import has_hooks
from sb3_ext.observations import check_observation_space

MAX_BATCH_SIZE = 65_536
MAX_N_STEPS = 1000
MAX_BETAS = 64
_OWN_PREDICTS = ("sb3_ext.", "stable_baselines3.")


def check_spaces(agent: str, env: Any) -> None:
    """Refuse an environment whose actions or observations the deep agents cannot handle."""
    space = env.action_space
    if not isinstance(space, spaces.Discrete):
        kind = "continuous" if isinstance(space, spaces.Box) else "not Discrete"
        raise ValueError(f"{agent} needs a discrete action space, and this one is {kind}: {space}")
    if space.start != 0:
        raise ValueError(f"{agent} needs actions that are numbered from 0, got {space}")
    check_observation_space(env.observation_space)


def check_normaliser(normaliser: VecNormalize | None, env: Any) -> None:
    """The buffer stores what VecNormalize was given, so no wrapper outside it may reshape that."""
    if normaliser is None or _shapes(normaliser) == _shapes(env):
        return
    if isinstance(env, VecTransposeImage) and _shapes(normaliser) == _shapes(env.venv):
        raise ValueError("the images have their channels last: put VecTransposeImage inside VecNormalize")
    raise ValueError("put VecNormalize outside the wrappers that change observations, such as VecFrameStack")


def check_changes(model: Any) -> None:
    """Speak up about what a user has changed that stock DQN's training would use, and this does not."""
    buffer = model.replay_buffer
    if not isinstance(buffer, TransitionBuffer):
        raise ValueError(f"replay_buffer must be a TransitionBuffer, got {type(buffer).__name__}")
    replaced = {
        "the replay buffer's sample()": _is_replaced(buffer, "sample", TransitionBuffer),
        "the replay buffer's _get_samples()": _is_replaced(buffer, "_get_samples", TransitionBuffer),
        "predict()": not getattr(model.predict, "__module__", "").startswith(_OWN_PREDICTS),
        "the policy's predict()": _is_replaced(model.policy, "predict", MlpPolicy),
        "the policy's _predict()": _is_replaced(model.policy, "_predict", MlpPolicy),
        "q_net's _predict()": _is_replaced(model.q_net, "_predict", EnsembleQNetwork),
        "q_net's forward()": _is_replaced(model.q_net, "forward", EnsembleQNetwork),
        "a hook on q_net as a whole (put it on a layer)": has_hooks(model.q_net),
    }
    for name in filter(replaced.__getitem__, replaced):
        warnings.warn(f"training does not call {name}, so your own has no effect on it", stacklevel=2)


def _is_replaced(instance: Any, method: str, owner: type) -> bool:
    return getattr(getattr(instance, method), "__func__", None) is not getattr(owner, method)


def _shapes(env: Any) -> Any:
    return get_obs_shape(env.observation_space)


def check_settings(model: Any, owned: set[str]) -> None:
    """Check ``BaseDQN``'s arguments. The agent itself passes those in ``owned`` to its policy or buffer."""
    if not callable(model.learning_rate):
        check_number("learning_rate", model.learning_rate, 0)
    check_integer("buffer_size", model.buffer_size, 1)
    check_number("learning_starts", model.learning_starts, 0)
    check_integer("batch_size", model.batch_size, 1, MAX_BATCH_SIZE)
    check_integer("gradient_steps", model.gradient_steps, -1)
    check_integer("n_steps", model.n_steps, 1, MAX_N_STEPS)
    check_integer("target_update_interval", model.target_update_interval, 1)
    check_integer("recent_steps", model.recent_steps, 1)
    frequency = model.train_freq
    check_integer("train_freq", frequency[0] if isinstance(frequency, tuple) else frequency, 1)
    shares = ("tau", "gamma", "exploration_initial_eps", "exploration_final_eps", "recent_fraction")
    for name in (*shares, "distinct_fraction", "advantage_coef"):
        check_number(name, getattr(model, name), 0, 1)
    check_number("exploration_fraction", model.exploration_fraction, 0)
    if model.max_grad_norm != math.inf:
        check_positive("max_grad_norm", model.max_grad_norm)
    if model.input_scale is not None:
        check_positive("input_scale", model.input_scale)
    if model.seed is not None:
        model.seed = check_integer("seed", model.seed, 0, 2**32 - 1)
    check_flag("double_q", model.double_q)
    check_choice("loss", model.loss, ("huber", "mse"))
    for name, parent in (("policy_class", MlpPolicy), ("replay_buffer_class", TransitionBuffer)):
        if not (isinstance(given := getattr(model, name), type) and issubclass(given, parent)):
            raise ValueError(
                f"{name} must be a subclass of {parent.__module__}.{parent.__name__}, got {given!r}"
            )
    check_arguments("policy_kwargs", model.policy_kwargs, model.policy_class)
    check_arguments("replay_buffer_kwargs", model.replay_buffer_kwargs, model.replay_buffer_class)
    if misplaced := owned & {*model.policy_kwargs, *model.replay_buffer_kwargs}:
        raise ValueError(f"give {min(misplaced)} to the agent itself, not to its policy or buffer")


def check_task_value(model: Any) -> None:
    """Check ``TaskValueCore``'s arguments."""
    for name in (model.SWITCH, "centre_rewards", "clip_values", "denoise"):
        setattr(model, name, check_flag(name, getattr(model, name)))
    for name in ("revisit_cost", "loop_cost", "trace", "cut_trace", "best_fraction"):
        setattr(model, name, check_number(name, getattr(model, name), 0, 1))
    for name in ("input_decay", "forced_tries"):
        setattr(model, name, check_number(name, getattr(model, name), 0))


def check_novelty(model: Any) -> None:
    """Check ``TwoValueCore``'s arguments."""
    for name in ("first_visits_only", "carry_on"):
        setattr(model, name, check_flag(name, getattr(model, name)))
    for name in ("exploit_share", "novelty_gamma", "novelty_trace", "novelty_advantage"):
        setattr(model, name, check_number(name, getattr(model, name), 0, 1))
    model.revisit_penalty = check_number("revisit_penalty", model.revisit_penalty, 0)
    given = model.betas if isinstance(model.betas, Iterable) else [model.betas]
    model.betas = betas = tuple(check_number("each of betas", beta, 0) for beta in given)
    if not 1 <= len(betas) <= MAX_BETAS or list(betas) != sorted(set(betas), reverse=True):
        raise ValueError(f"betas must be 1 to {MAX_BETAS} different numbers, largest first, got {betas}")


def check_idle(model: Any, names: Iterable[str], defaults: dict[str, Any], needs: str) -> None:
    """Refuse any of these arguments that was given, since without ``needs`` it could have no effect."""
    for name in names:
        # A saved model holds the defaults of its day.
        if model._is_new and getattr(model, name) != defaults[name]:
            raise ValueError(f"{name} has no effect without {needs}")
