"""``predict``: the actor of training, as it plays a trial, with its trail as SB3's ``state``."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ext.acting.actor import Actor, choose_greedily, choose_randomly, remember, repeats_of
from sb3_ext.acting.candidates import Candidate, Evidence
from sb3_ext.acting.discovery import Discovery
from sb3_ext.acting.dither import place_randomly
from sb3_ext.acting.export import WholePolicy
from sb3_ext.acting.mask_sources import KEY
from sb3_ext.acting.masks import Masks
from sb3_ext.compiled.hashing import Random
from sb3_ext.networks.heads.dimensions import Head
from sb3_ext.networks.inference import Inference
from sb3_ext.networks.memory import note_action, note_tries
from sb3_ext.networks.q import EnsembleQNetwork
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
    arrays, is_batch = policy.obs_to_arrays(observation)
    tensors = obs_as_tensor(arrays if denoiser is None else denoiser.arrays(arrays), policy.device)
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
        # A call takes these out and puts them back, so that two threads never share one.
        self._spare: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spare": {}}  # they hold addresses

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.policy.use_predictor(self)  # which a copy of the policy leaves behind

    def as_module(self) -> WholePolicy:
        experience, masks = self.experience, self.masks
        self.policy.set_training_mode(False)
        noise = experience.grids if experience.denoiser else None
        mask_name = KEY if masks.is_in_observation else None
        chosen = self.evidence.choice()
        return WholePolicy(
            self.policy, chosen.is_hurried, *chosen.weights(experience.config), noise, mask_name
        )

    def __call__(
        self, observation: Any, state: State | None, episode_start: Any, epsilon: float, action_masks: Any
    ) -> tuple[np.ndarray, State]:
        policy, masks, candidate = self.policy, self.masks, self.evidence.choice()
        arrays, is_batch = policy.obs_to_arrays(observation)
        n_envs = len(next(iter(arrays.values())) if type(arrays) is dict else arrays)
        given = self._recovered(episode_start) if policy.memory and state is None else state
        network = policy.greedy_net
        actor = self._actor(n_envs, network.width)
        memory = np.zeros((n_envs, network.memory_size), np.float32)
        if given:
            self._check(given, memory)
        if is_carried := candidate.avoids_repeats or policy.memory:
            self._resume(actor, memory, given, episode_start, arrays)
        if not (given or _all_start(episode_start)):  # the caller may never give a state
            candidate = self.evidence.choice(has_state=False)
        curiosity, penalty = candidate.weights(self.experience.config)
        actor.playing.curiosities.fill(curiosity)
        actor.playing.repeat_penalties.fill(penalty)
        masks.for_predict(arrays, action_masks, actor.legal)
        self._choose(actor, network, memory, candidate, arrays, epsilon)
        for env in range(n_envs if is_carried else 0):
            remember(actor, env)
        carried = (actor.trail, actor.lengths, memory) if is_carried else ()
        self._unclaimed = carried if state is None else None
        self._n_unclaimed = (self._n_unclaimed + 1) * (state is None)
        actions, self._spare["actor"] = masks.layout.actions(actor.actions, actor.positions), actor
        return actions if is_batch else actions[0, ...], carried

    def _actor(self, n_envs: int, width: int) -> Actor:
        actor = self._spare.pop("actor", None)
        if actor is None or actor.task_values.shape != (n_envs, 1, width):
            actor = Actor(n_envs, self.masks.layout.heads, self.experience.random, 1)
            actor.task_values = np.zeros((n_envs, 1, width), np.float32)
            actor.playing.is_greedy.fill(True)
        actor.legal.fill(True)
        return actor

    def _choose(
        self,
        actor: Actor,
        network: EnsembleQNetwork,
        memory: np.ndarray,
        candidate: Candidate,
        arrays: Any,
        epsilon: float,
    ) -> None:
        """Fill in the actions, and take this step into any memory."""
        envs = range(len(memory))
        core: Any = network.core if memory.shape[1] else None
        for env in envs if core else ():
            note_tries(memory[env], core.n_actions, repeats_of(actor, env))
        if candidate.is_curious:
            novelty = self._borrow("novelty", self.policy.novelty_net)
            actor.exploring_values[:, 0] = self._step(novelty, arrays, memory[:, :0].copy(), False)[0]
            self._spare["novelty"] = novelty
        task = self._borrow("task", network)
        actor.task_values[:, 0], carries, head = self._step(task, arrays, memory, candidate.is_hurried)
        if head:
            actor.has_head, actor.greedy_head = True, head
        choose_greedily(actor)
        self._spare["task"] = task
        if epsilon and np.random.rand() < epsilon:
            actor.random = Random(np.random.randint(2**31))  # training's own must not notice
            for env in envs:
                choose_randomly(actor, env)
                place_randomly(actor, env)
        if core:
            memory[:, -1 - core.carry_size : -1] = carries
            for env in envs:
                note_action(memory[env], core.n_actions, actor.actions[env])

    def _borrow(self, name: str, network: EnsembleQNetwork) -> Inference:
        inference = self._spare.pop(name, None)
        return inference if inference is not None and inference.is_of(network) else Inference(network)

    def _step(
        self, inference: Inference, arrays: Any, memory: np.ndarray, is_hurried: bool
    ) -> tuple[np.ndarray, np.ndarray | None, Head | None]:
        """The last layer's outputs, any new carry, and any head that reads the outputs."""
        network = inference.network
        if not inference.takes(arrays, len(memory)):
            values, carries = self._step_in_torch(network, arrays, memory, is_hurried)
            return values, carries, network.head and network.head.twin()
        if inference.has_new_last_layer() or self.policy.training:
            self.policy.set_training_mode(False)  # which passes on a user's writes
        head = inference.chain.head if inference.chain.has_head else None
        return *inference.step(arrays, memory, is_hurried), head

    @th.no_grad()
    def _step_in_torch(
        self, network: EnsembleQNetwork, arrays: Any, memory: np.ndarray, is_hurried: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """What ``Inference.step`` is the twin of."""
        policy = self.policy
        policy.set_training_mode(False)
        given: Any = obs_as_tensor(arrays, policy.device), to_device(memory, policy.device), is_hurried
        values, carries = network.step(*given) if network.core or network.head else (network(*given), None)
        return values.cpu().numpy(), None if carries is None else carries.cpu().numpy()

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

    def _check(self, state: State, memory: np.ndarray) -> None:
        n_envs = len(memory)
        wanted = [(n_envs, len(self.masks.layout.heads)), (n_envs, n_envs), memory.shape]
        if [shape[:1] + shape[-1:] for shape in map(np.shape, state)] != wanted:
            raise ValueError(f"state must be None, or what predict last returned for these {n_envs} envs")

    def _resume(
        self, actor: Actor, memory: np.ndarray, state: State | None, episode_start: Any, arrays: Any
    ) -> None:
        """Carry on from ``state`` to these observations, in new arrays that have room for one more step."""
        n_envs, denoiser = len(memory), self.experience.denoiser
        # A state that has been through JSON holds lists, or wider numbers.
        lengths = np.array(state[1], np.int64) if state else np.zeros(n_envs, np.int64)
        if state and episode_start is not None:
            lengths = np.where(np.ravel(episode_start), 0, lengths)
        room = min(max(lengths.tolist(), default=0) + 1, TRAIL_STEPS)
        actor.lengths, actor.trail = lengths, np.zeros((n_envs, room, actor.trail.shape[2]), np.int64)
        if state:
            kept = np.asarray(state[0])[:, :room]
            actor.trail[:, : kept.shape[1]] = kept
        if state and memory.shape[1]:
            np.copyto(memory, state[2], "unsafe", lengths[:, None] != 0)
        keys = self.experience.buffer.codec.encode(arrays, n_envs)
        actor.states[:] = [id_of(key if denoiser is None else denoiser(key)) >> SPARE_BITS for key in keys]


def _all_start(episode_start: Any) -> bool:
    return episode_start is not None and all(np.ravel(episode_start).tolist())
