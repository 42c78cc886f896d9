"""Small tasks that are solved exactly, to check that an agent ends with the best policy."""

from typing import Any

import gymnasium as gym
import numpy as np

from gym_hardexplore.checks import check_choice, check_integer
from gym_hardexplore.envs.base import MAX_SEED
from gym_hardexplore.envs.finite import TabularModel
from gym_hardexplore.envs.oracle_tasks import END, KINDS, Task, generate

GAMMA = 0.99
# After this many backups, what is left of any error is GAMMA to that power: 1e-13 of it.
N_BACKUPS = 3000


class TabularTask(gym.Env):
    """Plays a ``Task``, and scores policies on it by their expected return at a discount of 0.99.

    Observation: a float32 one-hot of the state. After a termination it is the last state's.
    The time limit only restarts the task: values run on past it, as agents that bootstrap assume.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.horizon = task, task.time_limit
        self.n_states, self._n_actions, _ = task.next_states.shape
        self.observation_space = gym.spaces.Box(0.0, 1.0, (self.n_states,), np.float32)
        dials = list(task.dials)
        self.action_space = gym.spaces.MultiDiscrete(dials) if dials else gym.spaces.Discrete(self._n_actions)
        self._legal = np.ones(task.rewards.shape[:2], bool) if task.legal is None else task.legal
        self._cumulative = task.probabilities.cumsum(axis=2)[..., :-1]
        expected = (task.probabilities * task.rewards).sum(axis=2)
        self._model = TabularModel(
            task.next_states, task.probabilities, expected, self.observation_of(0), N_BACKUPS
        )
        self._state = self._steps = 0
        self._running = False

    def observation_of(self, state_id: int) -> np.ndarray:
        """What the agent observes in that state, as a fresh array."""
        observation = np.zeros(self.n_states, np.float32)
        observation[check_integer("state_id", state_id, 0, self.n_states - 1)] = 1.0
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
        reward = self.task.rewards[pair][outcome] + self.task.noise * self.np_random.standard_normal()
        terminated = bool(self.task.next_states[pair][outcome] == END)
        if not terminated:
            self._state = int(self.task.next_states[pair][outcome])
        self._steps += 1
        truncated = self._steps == self.horizon and not terminated
        self._running = not (terminated or truncated)
        return (
            self.observation_of(self._state),
            float(reward),
            terminated,
            truncated,
            self.info_of(self._state),
        )

    def optimal_q_values(self) -> np.ndarray:
        """Q*, by value iteration: (states, actions). An illegal action's is minus infinity."""
        q_values = np.zeros(self._model.rewards.shape)
        for _ in range(N_BACKUPS):
            q_values = np.where(self._legal, self._model.backup(GAMMA * q_values.max(axis=1)), -np.inf)
        return q_values

    def policy_value(self, policy: np.ndarray) -> float:
        """The first state's value under action probabilities shaped (states, actions)."""
        values = np.zeros(self.n_states)
        for _ in range(N_BACKUPS):
            values = (policy * self._model.backup(GAMMA * values)).sum(axis=1)
        return float(values[0])

    def optimality(self, actions: Any) -> float:
        """The value of taking ``actions[s]`` in each state s: 0 for uniformly random play, 1 for the best."""
        if len(actions) != self.n_states:
            raise ValueError(
                f"there must be an action for each of {self.n_states} states, got {len(actions)}"
            )
        actions = [self._number_of("each action", action, state) for state, action in enumerate(actions)]
        random = self.policy_value(self._legal / self._legal.sum(axis=1, keepdims=True))
        best = self.optimal_q_values()[0].max().item()
        return (self.policy_value(np.eye(self._n_actions)[actions]) - random) / (best - random)

    def _number_of(self, name: str, action: Any, state: int) -> int:
        if self.task.dials:
            if action not in self.action_space:
                raise ValueError(f"{name} must be in {self.action_space}, got {action}")
            action = np.ravel_multi_index(tuple(action), self.task.dials)
        number = check_integer(name, np.asarray(action).item(), 0, self._n_actions - 1)
        if not self._legal[state, number]:
            raise ValueError(f"action {number} is illegal in state {state}")
        return number


class OracleMDP(TabularTask):
    """A generated task of ten states and, in the first twelve kinds, three actions.

    :param kind: ``"dense"``, ``"slippery"``, ``"sparse"``, ``"traps"``, ``"costs"``, ``"retries"``,
        ``"noisy"``, ``"lottery"``, ``"loops"``, ``"survival"``, ``"hurried"``, ``"endless"``,
        ``"masked"``, ``"dials"`` or ``"factored"``
    :param mapping_seed: draws the task.
    """

    def __init__(self, kind: str = "slippery", mapping_seed: int = 0) -> None:
        seed = check_integer("mapping_seed", mapping_seed, 0, MAX_SEED)
        super().__init__(generate(check_choice("kind", kind, KINDS), seed))
