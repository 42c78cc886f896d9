"""``predict``: the actor of training, given only the task's values, with its trail as SB3's ``state``."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.utils import obs_as_tensor
from torch.utils._pytree import tree_map

from sb3_ext.acting.actor import TRAIL_STEPS, Actor, choose_greedily, choose_randomly, remember
from sb3_ext.acting.masks import Masks
from sb3_ext.compiled.hashing import Random
from sb3_ext.observations import id_of
from sb3_ext.replay.denoise import Denoiser

State = tuple[np.ndarray, ...]
"""Empty, or the actor's ``trail`` and ``lengths``."""


@th.no_grad()
def inspect(
    policy: Any, function: Callable[[Any], th.Tensor], observation: Any, denoiser: Denoiser | None
) -> Any:
    """``function`` of the inputs of one observation or a batch, as an array."""
    policy.set_training_mode(False)
    tensors, is_batch = policy.obs_to_tensor(observation)
    if denoiser is not None:
        tensors = obs_as_tensor(denoiser.arrays(_arrays(tensors)), policy.device)
    values = (
        function(preprocess_obs(tensors, policy.observation_space, policy.normalize_images)).cpu().numpy()
    )
    return values if is_batch else values[0]


def predict(
    value: Any,
    masks: Masks,
    observation: Any,
    state: State | None,
    episode_start: Any,
    epsilon: float,
    given: Any,
) -> tuple[np.ndarray, State]:
    """:param value: the agent's ``MainValue``
    :param given: the caller's action masks, if any
    """
    policy, experience, layout = value.policy, value.experience, masks.layout
    policy.set_training_mode(False)
    tensors, is_batch = policy.obs_to_tensor(observation)
    with th.no_grad():
        values = policy.greedy_net(tensors).cpu().numpy()
    actor = _resumed(values, layout.heads, experience.random, state, episode_start)
    actor.repeat_penalty = value.repeat_penalty
    keys = experience.buffer.codec.encode(_arrays(tensors)) if actor.repeat_penalty or masks.seen else []
    if actor.repeat_penalty:
        actor.states[:] = [
            id_of(key if experience.denoiser is None else experience.denoiser(key)) for key in keys
        ]
    if given is not None:
        actor.legal[:] = layout.legal(given, len(values))
    else:
        _recall_masks(masks, keys if masks.seen else [], actor.legal)
    choose_greedily(actor)
    if epsilon and np.random.rand() < epsilon:
        actor.random = Random(np.random.randint(2**31))  # training's own must not notice
        for env in range(len(values)):
            choose_randomly(actor, env)
    for env in range(len(values)) if actor.repeat_penalty else ():
        remember(actor, env)
    actions = layout.actions(actor.actions)
    return actions if is_batch else actions[0, ...], (
        actor.trail,
        actor.lengths,
    ) if actor.repeat_penalty else ()


def _resumed(
    values: np.ndarray, heads: np.ndarray, random: Random, state: State | None, episode_start: Any
) -> Actor:
    """An actor for ``values`` shaped (n, outputs), which carries on from ``state`` with room for a step."""
    n_envs = len(values)
    fresh = np.zeros((n_envs, 0, len(heads)), np.int64), np.zeros(n_envs, np.int64)
    if state and [np.shape(part)[::2] for part in state] != [part.shape[::2] for part in fresh]:
        raise ValueError(f"state must be None, or what predict last returned for these {n_envs} envs")
    trail, lengths = state or fresh
    if episode_start is not None:
        lengths = np.where(np.ravel(episode_start), 0, lengths)
    actor = Actor(n_envs, 1, heads, random, min(lengths.max() + 1, TRAIL_STEPS))
    kept = trail[:, : actor.trail.shape[1]]
    actor.task_values[:, 0], actor.trail[:, : kept.shape[1]], actor.lengths[:] = values, kept, lengths
    return actor


def _recall_masks(masks: Masks, keys: list[bytes], legal: np.ndarray) -> None:
    """Stand in for the masks that a caller left out, since an action that is never legal is never learnt."""
    for row, own in enumerate(map(id_of, keys)):
        if own in masks.seen:
            legal[row] = masks.recall(own)
        else:
            warnings.warn(
                "this model was trained with action masks, so give predict action_masks", stacklevel=4
            )


def _arrays(tensors: Any) -> Any:
    return tree_map(lambda tensor: tensor.cpu().numpy(), tensors)
