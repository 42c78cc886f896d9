"""Epsilon's schedule, which carries on over calls to ``learn`` and starts again when a user changes it."""

from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from sb3_ext.agents.base import BaseDQN


class EpsilonDQN(BaseDQN):
    """A schedule spans the budget of its first ``learn``, so continuing never raises epsilon."""

    first_budget = schedule_start = 0
    _scheduled: Any

    def _setup_model(self) -> None:
        super()._setup_model()
        saved = getattr(self, "exploration_schedule", None)
        self.exploration_schedule = self._scheduled = LinearSchedule(*self._epsilons())
        self._scheduled_from = self._epsilons()
        has_changed = isinstance(saved, LinearSchedule) and vars(saved) != vars(self.exploration_schedule)
        if has_changed or not self.steps_seen:
            self._restart_epsilon()

    def _setup_learn(self, total_timesteps: int, *args: Any) -> Any:
        if self._epsilons() != self._scheduled_from and self.exploration_schedule is self._scheduled:
            self.exploration_schedule = LinearSchedule(*self._epsilons())
        if self.exploration_schedule is not self._scheduled:
            self._scheduled, self._scheduled_from = self.exploration_schedule, self._epsilons()
            self._restart_epsilon()
        self.first_budget = self.first_budget or total_timesteps
        return super()._setup_learn(total_timesteps, *args)

    def _lower_epsilon(self) -> None:
        done = (self.steps_seen - self.schedule_start) / self.first_budget
        self.exploration_rate = self.exploration_schedule(1 - done)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _epsilons(self) -> tuple[float, float, float]:
        return self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction

    def _restart_epsilon(self) -> None:
        self.first_budget, self.schedule_start = 0, self.steps_seen
        is_level = getattr(self.exploration_schedule, "end_fraction", None) == 0
        self.exploration_rate = self.exploration_schedule(0.0 if is_level else 1.0)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_scheduled", "_scheduled_from"]
