"""Hindsight experience replay (Andrychowicz et al. 2017): a step is replayed with another goal."""

import copy
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import GoalSelectionStrategy

from gym_hardexplore.checks import check_choice, check_flag, check_integer
from sb3_ext.compiled.hashing import Random, below, mixed
from sb3_ext.compiled.jit import Flags, IndexTable, Indices, deferred, part
from sb3_ext.observations.vec_envs import has_attr
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import TransitionBuffer
from sb3_ext.replay.episodes import LONGEST_STINT
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.ring import Ring, has_terminated

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
STRATEGIES = ("future", "final", "episode")
FUTURE, FINAL, EPISODE = range(3)
UNEXPLAINED = (
    "an episode terminated short of its exact goal, and hindsight cannot tell a success from a failure, so "
    "it keeps that ending under every goal; give the env compute_terminated(achieved, desired, info)"
)


class GoalBuffer(TransitionBuffer):
    """What an agent builds when it is given ``HerReplayBuffer``, whose arguments it takes.

    It holds and ``sample``s only the real transitions. Files name this class.

    :ivar has_ended_on_goal: whether a step that landed exactly on its goal has ever terminated
    :ivar has_gone_on_from_goal: whether one has ever not
    """

    has_ended_on_goal = has_gone_on_from_goal = False

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **kwargs: Any,
    ) -> None:
        parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
        if not {ACHIEVED, DESIRED} <= parts.keys() or parts[ACHIEVED].shape != parts[DESIRED].shape:
            raise ValueError(f"HerReplayBuffer needs a Dict with {ACHIEVED!r} and {DESIRED!r} of one shape")
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        self.goal_selection_strategy = check_choice("goal_selection_strategy", strategy, STRATEGIES)
        self.n_sampled_goal = check_integer("n_sampled_goal", n_sampled_goal, 0)
        self.copy_info_dict = check_flag("copy_info_dict", copy_info_dict)
        self.infos: dict[int, dict[str, Any]] = {}  # by a transition's index
        super().__init__(buffer_size, observation_space, action_space, **kwargs)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        super().add(obs, next_obs, action, reward, done, infos)
        ring = self.ring
        first = ring.newest_row.start
        for env in _are_equal(next_obs[ACHIEVED], next_obs[DESIRED], self.n_envs).nonzero()[0]:
            if ring.terminations(first + env):
                self.has_ended_on_goal = True
            else:
                self.has_gone_on_from_goal = True
        if self.copy_info_dict:
            self.infos.update(enumerate(copy.deepcopy(infos), first))


def _are_equal(achieved: Any, desired: Any, count: int) -> np.ndarray:
    return (np.asarray(achieved).reshape(count, -1) == np.asarray(desired).reshape(count, -1)).all(1)


@part
def _steps_within_episode(ring: Ring, index: int, forwards: bool) -> int:
    """How many stored steps of its episode follow this transition, or come before it."""
    count, stride = 0, ring.n_envs if forwards else ring.size - ring.n_envs
    link = index if forwards else (index + stride) % ring.size
    while ring.continues[link] and count < LONGEST_STINT:
        count += 1
        link += stride - ring.size * (link + stride >= ring.size)
    return count


@part
def _draw_goal(ring: Ring, random: Random, index: int, strategy: int) -> int:
    """A transition of the same episode."""
    last = _steps_within_episode(ring, index, True)
    first = last if strategy == FINAL else 0
    if strategy == EPISODE:
        first = -_steps_within_episode(ring, index, False)
    return (index + (first + below(random, last - first + 1)) * ring.n_envs) % ring.size


@deferred
def draw_goals(
    ring: Ring, random: Random, batch: Batch, n_sampled_goal: int, strategy: int
) -> tuple[Indices, IndexTable, IndexTable, Flags]:
    """Give some of the batch's sequences new goals.

    A sequence keeps its goal, so that returns travel back along it. It breaks where it reaches a future one,
    which leaves each step's own as likely to be any of its future as if it had been drawn alone.

    Returns those steps' places; the ids of s, s' and the observation that reached the goal; the ids that
    s and s' now have in ``rows`` and ``next_rows``; and whether each step really terminated.
    """
    places, count, is_real, goal = np.empty(len(batch.indices), np.int64), 0, False, 0
    for i in range(len(places)):
        if not (i and batch.follows[i - 1]):
            is_real = below(random, 1 + n_sampled_goal) == 0
        places[count] = i
        count += not is_real
    real, made_up = np.empty((3, count), np.int64), np.empty((2, count), np.int64)
    ended = np.empty(count, np.bool_)
    for j, i in enumerate(places[:count]):
        index = batch.indices[i]
        if not (i and batch.follows[i - 1]):
            goal = _draw_goal(ring, random, index, strategy)
        real[0, j], real[1, j] = ring.observations[index], ring.next_observations[index]
        real[2, j], ended[j] = ring.next_observations[goal], has_terminated(ring, index)
        batch.rows[i] = made_up[0, j] = mixed(real[0, j], real[2, j])
        batch.next_rows[i] = made_up[1, j] = mixed(real[1, j], real[2, j])
        batch.follows[i] &= strategy != FUTURE or index != goal
    return places[:count], real, made_up, ended


class Relabelled(NamedTuple):
    """The places in a batch that have a new goal, and their rewards and terminations under it."""

    places: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray


class Hindsight:
    """Gives a share of a batch goals that were reached. It never writes to the buffer.

    Give it the ``VecEnv`` whose ``compute_reward`` and ``compute_terminated`` it calls with ``use_env``.
    """

    env: Any = None
    _examined: Any = None  # the env that these two are about
    _has_terminated = _takes_batches = False

    def __init__(self, experience: Experience) -> None:
        self.experience = experience

    def use_env(self, env: VecEnv | None) -> None:
        self.env = env

    def relabel(self, batch: Batch) -> Relabelled:
        """Replace the ids in ``rows`` and ``next_rows`` of some sequences."""
        buffer: Any = self.experience.buffer
        strategy = STRATEGIES.index(buffer.goal_selection_strategy)
        places, real, made_up, has_ended = draw_goals()(
            buffer.ring, self.experience.random, batch, buffer.n_sampled_goal, strategy
        )
        if not len(places):
            return Relabelled(places, np.zeros(0), np.zeros(0, bool))
        indices, parts = batch.indices[places], buffer.decode(real)
        (_, achieved, desired), real_goals = parts[ACHIEVED], parts[DESIRED][1].copy()
        parts[DESIRED][:2] = desired
        reader = self.experience.reader
        rows = {name: part[:2].reshape(-1, *part.shape[2:]) for name, part in parts.items()}
        reader.passing = reader.of_ids(made_up.ravel(), rows)
        rewards = self._rewards(indices, achieved, desired)
        ended = self._terminations(indices, has_ended, achieved, desired, real_goals)
        return Relabelled(places, rewards, ended)

    def _rewards(self, indices: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self.env is None:
            raise ValueError("HerReplayBuffer needs the env's compute_reward; give the model an env")
        given = self._arguments(indices, achieved, desired)
        rewards = np.asarray(self._call("compute_reward", *given), np.float32)
        if rewards.size != len(indices) or not np.isfinite(rewards).all():
            raise ValueError(
                f"compute_reward must give a finite reward for each of a batch of {len(indices)} goals, "
                f"got shape {rewards.shape}"
            )
        return rewards.ravel()

    def _terminations(
        self,
        indices: np.ndarray,
        has_ended: np.ndarray,
        achieved: np.ndarray,
        desired: np.ndarray,
        real_goals: np.ndarray,
    ) -> np.ndarray:
        """A step ends if its new goal ends it. A real ending that its real goal does not explain stays."""
        if self._examined is not self.env:
            self._examined, self._takes_batches = self.env, True
            self._has_terminated = has_attr(self.env, "compute_terminated")
        ends = self._are_terminal if self._has_terminated else self._land_on_goals
        has_failed = has_ended.copy()
        if b"\1" in has_failed.tobytes():  # sooner than any()
            has_failed[has_failed] = ~ends(indices[has_failed], achieved[has_failed], real_goals[has_failed])
            if not (self._has_terminated or self._are_exact(real_goals)[has_failed].all()):
                warnings.warn(UNEXPLAINED, stacklevel=2)
        return has_failed | ends(indices, achieved, desired)

    def _land_on_goals(self, indices: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """In place of ``compute_terminated``: landing on a goal terminates, until a real step goes on."""
        buffer: Any = self.experience.buffer
        if buffer.has_gone_on_from_goal:
            return np.zeros(len(indices), bool)
        return _are_equal(achieved, desired, len(indices)) & self._are_exact(desired)

    def _are_exact(self, goals: np.ndarray) -> np.ndarray:
        """Whether each is reached only by landing on it. A continuous one may be reached by coming near."""
        buffer: Any = self.experience.buffer
        if buffer.has_ended_on_goal or goals.dtype.kind != "f":
            return np.ones(len(goals), bool)
        return _are_equal(goals, goals.round(), len(goals))

    def _are_terminal(self, indices: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Stable-Baselines3 never calls ``compute_terminated``, so many take only one step at a time."""
        given = self._arguments(indices, achieved, desired)
        if self._takes_batches:
            with suppress(TypeError, ValueError, IndexError, AttributeError):  # a true fault recurs below
                answers = np.ravel(self._call("compute_terminated", *given))
                if len(answers) == len(indices) > 1:
                    return answers.astype(bool)
            self._takes_batches = len(indices) == 1  # which shows nothing
        answers = np.ravel([self._call("compute_terminated", *step) for step in zip(*given, strict=True)])
        if len(answers) != len(indices) or answers.dtype == object:
            raise ValueError("compute_terminated must give True or False for a goal, or for each of a batch")
        return answers.astype(bool)

    def _arguments(self, indices: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> tuple[Any, ...]:
        """As Stable-Baselines3 gives them: a ``Discrete`` goal has an axis, and only kept infos an array."""
        buffer: Any = self.experience.buffer
        goals = (part.reshape(len(indices), *part.shape[1:] or (1,)) for part in (achieved, desired))
        if not buffer.copy_info_dict:
            return *goals, [{} for _ in range(len(indices))]
        return *goals, np.array([copy.copy(buffer.infos.get(index, {})) for index in indices.tolist()])

    def _call(self, method: str, *arguments: Any) -> Any:
        buffer: Any = self.experience.buffer
        try:
            return self.env.env_method(method, *arguments, indices=[0])[0]
        except KeyError as error:
            if buffer.copy_info_dict:
                raise
            raise ValueError(
                f"{method} found no {error}; if that is in info, give the buffer copy_info_dict=True"
            ) from error
