"""``predict``: the actor of training, given only the task's values, with its trail as SB3's ``state``."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.utils import obs_as_tensor
from torch.utils._pytree import tree_map

from sb3_ext.acting.actor import Actor, choose_greedily, choose_randomly, remember, repeats_of
from sb3_ext.acting.candidates import Candidate, Evidence
from sb3_ext.acting.discovery import Discovery
from sb3_ext.acting.dither import place_randomly
from sb3_ext.acting.export import WholePolicy
from sb3_ext.acting.mask_sources import KEY
from sb3_ext.acting.masks import Masks
from sb3_ext.compiled.hashing import Random
from sb3_ext.networks.memory import note_action, note_tries
from sb3_ext.observations.identity import id_of
from sb3_ext.observations.inputs import to_device
from sb3_ext.replay.denoise import Denoiser
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.memories import TRAIL_STEPS

if TYPE_CHECKING:
    from sb3_ext.agents.policies import MlpPolicy

UNLIKELY = 1e-4
# An id in the state loses these, so that a float64 holds it exactly, as JSON may.
SPARE_BITS = 12

State = tuple[np.ndarray, ...]
"""Empty, or the actor's ``trail`` and ``lengths``, and the memory."""


@th.no_grad()
def inspect(
    policy: "MlpPolicy", function: Callable[[Any], th.Tensor], observation: Any, denoiser: Denoiser | None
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


class Predictor:
    """It follows the candidate that the ``evidence`` favours."""

    def __init__(
        self,
        policy: "MlpPolicy",
        experience: Experience,
        masks: Masks,
        evidence: Evidence,
        discovery: Discovery,
    ) -> None:
        self.policy, self.experience, self.masks, self.evidence = policy, experience, masks, evidence
        self.discovery, self._n_unclaimed = discovery, 0
        self._unclaimed: State | None = None  # what the last call returned, if it was given no state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.policy.use_predictor(self)  # which a copy of the policy leaves behind

    def as_module(self) -> WholePolicy:
        experience, masks = self.experience, self.masks
        self.policy.set_training_mode(False)
        noise = experience.grids if experience.denoiser else None
        mask_name = KEY if masks.is_in_observation else None
        return WholePolicy(
            self.policy, self.evidence.choice(), experience.config.repeat_penalty, noise, mask_name
        )

    def __call__(
        self, observation: Any, state: State | None, episode_start: Any, epsilon: float, action_masks: Any
    ) -> tuple[np.ndarray, State]:
        policy, masks = self.policy, self.masks
        policy.set_training_mode(False)
        tensors, is_batch = policy.obs_to_tensor(observation)
        keys = self.experience.buffer.codec.encode(arrays := _arrays(tensors))
        given = self._recovered(episode_start) if policy.memory and state is None else state
        actor, memory = self._resumed(len(keys), given, episode_start)
        candidate = self.evidence.choice()
        is_carried, denoiser = candidate.avoids_repeats or policy.memory, self.experience.denoiser
        actor.playing.repeat_penalties[:] = candidate.avoids_repeats and self.experience.config.repeat_penalty
        if not (given or _all_start(episode_start)):  # the caller may never give a state
            candidate = self.evidence.choice(has_state=False)
        if is_carried:
            actor.states[:] = [
                id_of(key if denoiser is None else denoiser(key)) >> SPARE_BITS for key in keys
            ]
        masks.for_predict(arrays, keys, action_masks, actor.legal)
        self._choose(actor, memory, candidate, tensors, epsilon)
        for env in range(len(keys) if is_carried else 0):
            remember(actor, env)
        carried = (actor.trail, actor.lengths, memory) if is_carried else ()
        self._unclaimed = carried if state is None else None
        self._n_unclaimed = (self._n_unclaimed + 1) * (state is None)
        actions = masks.layout.actions(actor.actions, actor.positions)
        return actions if is_batch else actions[0, ...], carried

    @th.no_grad()
    def _choose(
        self, actor: Actor, memory: np.ndarray, candidate: Candidate, tensors: Any, epsilon: float
    ) -> None:
        """Fill in the actions, and take this step into any memory."""
        policy, envs = self.policy, range(len(actor.actions))
        core = policy.q_net.core
        for env in envs if core else ():
            note_tries(memory[env], core.n_actions, repeats_of(actor, env))
        given = tensors, to_device(memory, policy.device), candidate.is_hurried
        network = policy.greedy_net
        values, carries = network.step(*given) if core or network.head else (network(*given), None)
        actor.task_values = np.ascontiguousarray(values.cpu().numpy()[:, None], np.float32)
        if network.head:
            actor.has_head, actor.greedy_head = True, network.head.twin()
        choose_greedily(actor)
        if epsilon and np.random.rand() < epsilon:
            actor.random = Random(np.random.randint(2**31))  # training's own must not notice
            for env in envs:
                choose_randomly(actor, env)
                place_randomly(actor, env)
        if carries is not None:
            memory[:, -1 - core.carry_size : -1] = carries.cpu().numpy()
            for env in envs:
                note_action(memory[env], core.n_actions, actor.actions[env])

    def _recovered(self, episode_start: Any) -> State | None:
        """A caller that says an episode goes on, but drops its state, gets the last call's."""
        if not self._unclaimed or _all_start(episode_start):
            return None
        has_flags = episode_start is not None
        single = self.discovery.n_single_steps / max(self.discovery.n_episodes, 1)
        if not has_flags and single**self._n_unclaimed > UNLIKELY:
            return None  # each of those episodes may have been one step long
        outcome = "the last call's is used in its place" if has_flags else "it acts as at an episode's start"
        warnings.warn(
            f"this model has memory, but predict was not given back its state, so {outcome}", stacklevel=4
        )
        return self._unclaimed if has_flags else None

    def _resumed(self, n_envs: int, state: State | None, episode_start: Any) -> tuple[Actor, np.ndarray]:
        """An actor that carries on from ``state``, with room for one more step, and its memory."""
        heads, empty = self.masks.layout.heads, np.zeros((n_envs, self.policy.q_net.memory_size), np.float32)
        fresh = np.zeros((n_envs, 0, len(heads)), np.int64), np.zeros(n_envs, np.int64), empty
        if state and [_fixed_axes(part) for part in state] != [_fixed_axes(part) for part in fresh]:
            raise ValueError(f"state must be None, or what predict last returned for these {n_envs} envs")
        # A state that has been through JSON holds lists, or wider numbers.
        trail, lengths, memory = map(np.asarray, state or fresh, (part.dtype for part in fresh))
        if episode_start is not None:
            lengths = np.where(np.ravel(episode_start), 0, lengths)
        actor = Actor(n_envs, heads, self.experience.random, min(lengths.max() + 1, TRAIL_STEPS))
        kept = trail[:, : actor.trail.shape[1]]
        actor.trail[:, : kept.shape[1]], actor.lengths[:] = kept, lengths
        actor.playing.is_greedy[:] = True
        return actor, np.where(lengths[:, None] != 0, memory, empty)


def _all_start(episode_start: Any) -> bool:
    return episode_start is not None and bool(np.all(episode_start))


def _fixed_axes(part: Any) -> tuple[int, ...]:
    return np.shape(part)[:1] + np.shape(part)[-1:]


def _arrays(tensors: Any) -> Any:
    return tree_map(lambda tensor: tensor.cpu().numpy(), tensors)
