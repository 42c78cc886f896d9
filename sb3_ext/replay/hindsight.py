"""Hindsight experience replay (Andrychowicz et al. 2017): a step is replayed with another goal."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.her import GoalSelectionStrategy

from gym_hardexplore.checks import check_choice, check_flag, check_integer
from sb3_ext.compiled.batch import Batch
from sb3_ext.compiled.jit import Indices, kernel
from sb3_ext.observations import id_of
from sb3_ext.replay.buffer import TransitionBuffer
from sb3_ext.replay.episodes import LONGEST_STINT
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.ring import Ring

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
STRATEGIES = ("future", "final", "episode")


class GoalBuffer(TransitionBuffer):
    """What an agent builds when it is given ``HerReplayBuffer``, whose arguments it takes.

    It holds and ``sample``s only the real transitions. Files name this class.
    """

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
        if self.copy_info_dict:
            self.infos.update(zip(self.ring.newest(self.n_envs).tolist(), copy.deepcopy(infos), strict=True))


@kernel
def steps_within_episode(ring: Ring, indices: Indices, forwards: bool) -> Indices:
    """How many stored steps of its episode follow each transition, or come before it."""
    counts, stride = np.zeros(len(indices), np.int64), ring.n_envs if forwards else -ring.n_envs
    for i, index in enumerate(indices):
        link = index if forwards else (index + stride) % ring.size
        while ring.continues[link] and counts[i] < LONGEST_STINT:
            counts[i] += 1
            link = (link + stride) % ring.size
    return counts


class Relabelled(NamedTuple):
    """The places in a batch that have a new goal, and their rewards and terminations under it."""

    places: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray


class Hindsight:
    """Gives a share of a batch goals that were reached. It never writes to the buffer.

    :ivar env: the ``VecEnv``, whose ``compute_reward`` it calls
    """

    env: Any = None

    def __init__(self, experience: Experience) -> None:
        self.experience = experience

    def relabel(self, batch: Batch) -> Relabelled:
        """Replace the ids in ``rows`` and ``next_rows`` of some sequences, and break those into steps."""
        buffer: Any = self.experience.buffer
        ring, generator = buffer.ring, self.experience.random.generator
        sequences = np.cumsum(~batch.follows) - ~batch.follows
        is_real = generator.integers(1 + buffer.n_sampled_goal, size=len(sequences)) == 0
        places = np.flatnonzero(~is_real[sequences])
        if not len(places):
            return Relabelled(places, np.zeros(0), np.zeros(0, bool))
        indices = batch.indices[places]
        before, after = (buffer.decode(ids[indices]) for ids in (ring.observations, ring.next_observations))
        before[DESIRED] = after[DESIRED] = buffer.decode(ring.next_observations[self._goals(indices)])[
            ACHIEVED
        ]
        infos = np.array([copy.copy(buffer.infos.get(index, {})) for index in indices.tolist()])
        rewards = self._rewards(after, infos)
        keys = [buffer.codec.encode(observations, len(places)) for observations in (before, after)]
        ids = [list(map(id_of, own)) for own in keys]
        self.experience.reader.passing = dict(zip([*ids[0], *ids[1]], [*keys[0], *keys[1]], strict=True))
        batch.rows[places], batch.next_rows[places] = ids
        batch.follows[places] = False
        return Relabelled(places, rewards, self._terminations(indices, rewards))

    def _goals(self, indices: np.ndarray) -> np.ndarray:
        """For each transition, the one of its episode whose outcome becomes its goal."""
        buffer: Any = self.experience.buffer
        ring, strategy = buffer.ring, buffer.goal_selection_strategy
        last = steps_within_episode(ring, indices, True)
        first = -steps_within_episode(ring, indices, False) if strategy == "episode" else 0
        offsets = self.experience.random.generator.integers(last if strategy == "final" else first, last + 1)
        return (indices + offsets * ring.n_envs) % ring.size

    def _rewards(self, after: dict[str, np.ndarray], infos: np.ndarray) -> np.ndarray:
        if self.env is None:
            raise ValueError("HerReplayBuffer needs the env's compute_reward; give the model an env")
        # Stable-Baselines3's own buffer gives a Discrete goal an axis.
        goals = (
            after[name].reshape(len(infos), *after[name].shape[1:] or (1,)) for name in (ACHIEVED, DESIRED)
        )
        rewards = np.asarray(self.env.env_method("compute_reward", *goals, infos, indices=[0])[0], np.float32)
        if rewards.size != len(infos) or not np.isfinite(rewards).all():
            raise ValueError(
                f"compute_reward must give a finite reward for each of a batch of {len(infos)} goals, "
                f"got shape {rewards.shape}"
            )
        return rewards.ravel()

    def _terminations(self, indices: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """Reaching a goal terminates, unless the real steps show that it does not. A failure always does.

        A goal is reached where a step pays more than any real one that went on.
        """
        ring = self.experience.ring
        (least, most), (_, best_ending) = self.experience.episodes.extremes.tolist()
        do_goals_end = best_ending > most or least == most
        ordinary = most if do_goals_end else math.inf
        return (rewards > ordinary) | (ring.terminations(indices) & (ring.rewards[indices] <= ordinary))
