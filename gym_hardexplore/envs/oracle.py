"""Small tasks that are solved exactly, to check that an agent ends with the best policy."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from gym_hardexplore.checks import check_choice, check_integer
from gym_hardexplore.envs import oracle_model as exact
from gym_hardexplore.envs.base import MAX_SEED
from gym_hardexplore.envs.oracle_model import END, Task
from gym_hardexplore.envs.oracle_tasks import KINDS, generate


class TabularTask(gym.Env):
    """Plays a ``Task``, and scores policies on it by their expected return at a discount of 0.99.

    Observation: a float32 one-hot of the state, or of its look. After a termination it is the last state's.
    The time limit only restarts the task: values run on past it, as agents that bootstrap assume.

    :ivar steps_taken: Its steps in all episodes, by which its rewards may change. Scores use the final ones.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.horizon = task, task.time_limit
        self.n_states, self._n_actions, _ = task.next_states.shape
        self._looks, self._legal = exact.looks_of(task), exact.legal_actions(task)
        self.n_observations = int(self._looks.max()) + 1
        self.observation_space = gym.spaces.Box(0.0, 1.0, (self.n_observations,), np.float32)
        dials = list(task.dials)
        self.action_space = gym.spaces.MultiDiscrete(dials) if dials else gym.spaces.Discrete(self._n_actions)
        if task.is_continuous:
            self.action_space = gym.spaces.Box(-1.0, 1.0, (len(dials),), np.float32)
        self._cumulative = task.probabilities.cumsum(axis=2)[..., :-1]
        self._state = self._steps = self.steps_taken = 0
        self._running = False

    def observation_of(self, state_id: int) -> np.ndarray:
        """What the agent observes in that state, as a fresh array."""
        observation = np.zeros(self.n_observations, np.float32)
        observation[self._looks[check_integer("state_id", state_id, 0, self.n_states - 1)]] = 1.0
        return observation

    def info_of(self, state_id: int) -> dict[str, Any]:
        """What ``info`` holds in that state."""
        mask = {} if self.task.legal is None else {"action_mask": self._legal[state_id].astype(np.int8)}
        return {"state_id": state_id} | mask

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._steps, self._running = 0, 0, True
        return self.observation_of(0), self.info_of(0)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        pair = self._state, self._number_of("action", action, self._state)
        if not self._running:
            raise gym.error.ResetNeeded("no episode is running; call reset() before step()")
        outcome = self._cumulative[pair].searchsorted(self.np_random.random(), side="right")
        early = self.task.early_rewards if self.steps_taken < self.task.early_steps else None
        rewards = self.task.rewards if early is None else early
        reward = rewards[pair][outcome] + self.task.noise * self.np_random.standard_normal()
        terminated = bool(self.task.next_states[pair][outcome] == END)
        if not terminated:
            self._state = int(self.task.next_states[pair][outcome])
        self._steps += 1
        self.steps_taken += 1
        truncated = self._steps == self.horizon and not terminated
        self._running = not (terminated or truncated)
        return (
            self.observation_of(self._state),
            float(reward),
            terminated,
            truncated,
            self.info_of(self._state),
        )

    def skip_to_final_rewards(self) -> None:
        """Pay from now on what a trained agent is scored on."""
        self.steps_taken = max(self.steps_taken, self.task.early_steps)

    def optimal_q_values(self) -> np.ndarray:
        """Q* of an agent that sees the state: (states, actions). An illegal action's is minus infinity."""
        return exact.optimal_q_values(self.task)

    def policy_value(self, policy: np.ndarray) -> float:
        """The first state's value under action probabilities shaped (states, actions)."""
        return float(exact.policy_values(self.task, policy)[0])

    def optimality(self, actions: Any) -> float:
        """The value of taking ``actions[i]`` on observation i: 0 for random play, 1 for the best policy.

        Where states look alike, that is the best one that takes a fixed action on each observation.
        """
        if len(actions) != self.n_observations:
            raise ValueError(
                f"there must be an action for each of {self.n_observations} observations, got {len(actions)}"
            )
        numbers = [self._number_of("each action", actions[look], s) for s, look in enumerate(self._looks)]
        return self._scaled(self.policy_value(exact.always(self.task, numbers)))

    def played_optimality(
        self, act: Callable[[np.ndarray, dict[str, Any], Any], tuple[Any, Any]], is_exact: bool = True
    ) -> float:
        """``optimality`` for a policy that carries something from step to step, and so may score over 1.

        :param act: From an observation, its ``info`` and the carry (at first None) to an action and a carry.
        :param is_exact: Follow every possible episode, which needs a task that leaves little to chance.
            Otherwise it estimates the score from 100 of them.
        """

        def act_in(state: int, carry: Any) -> tuple[int, Any]:
            # Episodes that part share a carry, which ``act`` may change in place.
            action, carry = act(self.observation_of(state), self.info_of(state), copy.deepcopy(carry))
            return self._number_of("action", action, state), carry

        return self._scaled((exact.played_value if is_exact else exact.sampled_value)(self.task, act_in))

    @cached_property
    def _best_value(self) -> float:
        if self.task.looks is None:
            return float(self.optimal_q_values()[0].max())
        return exact.best_memoryless(self.task)[1]

    def _scaled(self, value: float) -> float:
        random = exact.random_value(self.task)
        return (value - random) / (self._best_value - random)

    def _number_of(self, name: str, action: Any, state: int) -> int:
        if self.task.dials:
            if action not in self.action_space:
                raise ValueError(f"{name} must be in {self.action_space}, got {action}")
            if self.task.is_continuous:
                action = np.rint((np.asarray(action) + 1) / 2 * np.subtract(self.task.dials, 1)).astype(int)
            action = np.ravel_multi_index(tuple(action), self.task.dials)
        number = check_integer(name, np.asarray(action).item(), 0, self._n_actions - 1)
        if not self._legal[state, number]:
            raise ValueError(f"action {number} is illegal in state {state}")
        return number


class OracleMDP(TabularTask):
    """A generated task that has, in most kinds, ten states and three actions.

    :param kind: ``"dense"``, ``"slippery"``, ``"sparse"``, ``"traps"``, ``"costs"``, ``"retries"``,
        ``"noisy"``, ``"lottery"``, ``"loops"``, ``"survival"``, ``"hurried"``, ``"endless"``,
        ``"masked"``, ``"dials"``, ``"factored"``, ``"striped"``, ``"aliased"``, ``"skewed"``,
        ``"jackpot"``, ``"redrawn"``, ``"overtaken"``, ``"hazards"``, ``"aimed"`` or ``"agreeing"``
    :param mapping_seed: draws the task.
    """

    def __init__(self, kind: str = "slippery", mapping_seed: int = 0) -> None:
        seed = check_integer("mapping_seed", mapping_seed, 0, MAX_SEED)
        super().__init__(generate(check_choice("kind", kind, KINDS), seed))
