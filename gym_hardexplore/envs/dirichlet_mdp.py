"""A finite-horizon MDP drawn from the prior of RLSVI's regret bound."""

from typing import Any

import gymnasium as gym
import numpy as np

from gym_hardexplore.checks import check_choice, check_integer, check_number
from gym_hardexplore.envs.bandits import PALETTE, instance_generator
from gym_hardexplore.envs.finite import FiniteEnv, TabularModel

MAX_OUTCOMES = 10_000_000  # The table of outcome probabilities is then 80 MB.


class DirichletMDP(FiniteEnv):
    """Assumptions 2 and 3 of Osband et al. 2019: ``horizon`` periods, each with its own ``states`` states.

    An action's outcome is a reward, 0 or 1, and a state of the next period. Every (period, state, action)
    has its own distribution over the 2 x ``states`` outcomes, drawn from a symmetric Dirichlet.

    Observation: a float32 one-hot of the id ``period * states + state``; blank after the last step.
    Episode: starts in state 0 of period 0 and terminates after ``horizon`` steps.
    ``info["regret"]`` is V*(s) - Q*(s, a). Its expected sum over an episode is that episode's regret.

    :param concentration: the sum beta of the Dirichlet's parameters. The bound needs at least 3.
    :param mapping_seed: draws the MDP.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        states: int = 4,
        actions: int = 2,
        horizon: int = 4,
        concentration: float = 3.0,
        mapping_seed: int = 0,
        render_mode: str | None = None,
    ) -> None:
        if render_mode is not None:
            check_choice("render_mode", render_mode, self.metadata["render_modes"])
        self.render_mode = render_mode
        self.states = states = check_integer("states", states, 1)
        self.actions = actions = check_integer("actions", actions, 2)
        self.horizon = horizon = check_integer("horizon", horizon, 1)
        self.n_states = horizon * states
        check_integer(
            "2 x horizon x actions x states^2", 2 * self.n_states * actions * states, 1, MAX_OUTCOMES
        )
        alpha = np.full(2 * states, check_number("concentration", concentration, 0.01) / (2 * states))
        # (ids, actions, outcomes), where outcome o pays o // states and leads to state o % states.
        self._outcomes = instance_generator(mapping_seed).dirichlet(alpha, (self.n_states, actions))
        self._cumulative = self._outcomes.cumsum(axis=2)
        self._gaps = self._action_gaps()
        self.action_space = gym.spaces.Discrete(actions)
        self.observation_space = gym.spaces.Box(0.0, 1.0, (self.n_states,), np.float32)
        self._state = -1

    def observation_of(self, state_id: int) -> np.ndarray:
        return self._one_hot(check_integer("state_id", state_id, 0, self.n_states - 1))

    def model(self) -> TabularModel:
        unpaid, paid = np.split(self._outcomes, 2, axis=2)
        periods = np.arange(self.n_states)[:, None, None] // self.states
        next_states = (periods + 1) * self.states + np.arange(self.states)
        next_states = np.where(next_states < self.n_states, next_states, -1).repeat(self.actions, axis=1)
        return TabularModel(
            next_states, unpaid + paid, paid.sum(axis=2), self._one_hot(0).astype(float), self.horizon
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = 0
        return self._one_hot(0), {"state_id": 0}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if isinstance(action, np.ndarray) and action.shape == ():
            action = action.item()
        pair = self._state, check_integer("action", action, 0, self.actions - 1)
        if self._state < 0:
            raise gym.error.ResetNeeded("no episode is running; call reset() before step()")
        outcome = self._cumulative[pair][:-1].searchsorted(self.np_random.random(), side="right")
        reward, state = divmod(int(outcome), self.states)
        period = self._state // self.states + 1
        self._state = period * self.states + state if period < self.horizon else -1
        info = {"state_id": self._state, "regret": float(self._gaps[pair])}
        return self._one_hot(self._state), float(reward), self._state < 0, False, info

    def render(self) -> Any:
        """A row for each period, with the agent marked."""
        if self.render_mode is None:
            return None
        cells = self._one_hot(self._state).astype(int).reshape(self.horizon, self.states)
        if self.render_mode == "rgb_array":
            return PALETTE[np.kron(1 + cells, np.pad(np.ones((28, 28), int), 2))]
        return "\n".join("".join(".A"[cell] for cell in row) for row in cells)

    def _one_hot(self, state_id: int) -> np.ndarray:
        observation = np.zeros(self.n_states, np.float32)
        if state_id >= 0:
            observation[state_id] = 1.0
        return observation

    def _action_gaps(self) -> np.ndarray:
        """V*(s) - Q*(s, a), of shape (ids, actions)."""
        values, gaps = np.zeros(self.states), []
        for outcomes in np.split(self._outcomes, self.horizon)[::-1]:
            q_values = outcomes @ np.concatenate([values, 1 + values])
            values = q_values.max(axis=1)
            gaps.append(values[:, None] - q_values)
        return np.concatenate(gaps[::-1])
