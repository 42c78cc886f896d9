"""What a run records as it trains, and the CSV files and summary made from it."""

from array import array
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter

from gym_hardexplore.envs.deep_sea import is_logged_by_bsuite
from sb3_ext.callbacks import UniqueStateVisitCallback
from sb3_ext.experiments.runs import folder as files
from sb3_ext.experiments.runs.environments import learning_clock

# Short episodes would otherwise log a row every few steps.
_STEPS_BETWEEN_ROWS = 100
_STEP_COLUMN = "time/total_timesteps"


class Records(BaseCallback, KVWriter):
    """A callback, and an output for SB3's logger, that keeps a run's history.

    All of it lives in memory and in the checkpoint, and the CSV files are rewritten from it. They
    therefore never hold a torn row, or one from steps that a resumed run takes again.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__()
        self.visits = UniqueStateVisitCallback()
        self.episodes: list[tuple[int, int, float, int]] = []  # step, length, return, unique states
        self.regret = array("d")  # cumulative, for each step
        self.progress: list[dict[str, Any]] = []
        self.evaluations: list[tuple[int, float, int]] = []  # step, greedy return, episodes
        self.seconds = 0.0
        self.resumes = 0
        self._steps_between_rows = _STEPS_BETWEEN_ROWS
        self._clock = learning_clock(env)
        self._bad_episodes: list[bool] = []

    @property
    def time_to_learn(self) -> int | None:
        """The episode at which DeepSea was learnt, if it has been."""
        return self._clock.time_to_learn if self._clock else None

    def is_learnt(self, by_bsuite: bool) -> bool:
        """Whether it has been. bsuite looks only at the episodes that it logs."""
        if by_bsuite:
            return self._clock.is_met and is_logged_by_bsuite(len(self.episodes))
        return self.time_to_learn is not None

    def _on_step(self) -> bool:
        for info, done in zip(self.locals["infos"], self.locals["dones"], strict=True):
            if "intrinsic_reward" in info:
                self.logger.record_mean("exploration/intrinsic_reward", info["intrinsic_reward"])
            if "regret" in info:
                self.regret.append(info["regret"] + (self.regret[-1] if self.regret else 0.0))
            if done:
                length, total = info["episode"]["l"], info["episode"]["r"]
                self.episodes.append((self.num_timesteps, length, total, self.visits.unique_states))
            if done and self._clock:
                self._bad_episodes.append(bool(info["bad_episode"]))
                self._clock.record(info["bad_episode"])
        return True

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, Any], step: int = 0) -> None:
        """Keep a row of SB3's log."""
        if not self.progress or step >= self.progress[-1][_STEP_COLUMN] + self._steps_between_rows:
            row = {name: value for name, value in key_values.items() if "csv" not in key_excluded[name]}
            self.progress.append({**row, _STEP_COLUMN: step})

    def close(self) -> None:
        """There is no open file."""

    def _on_training_end(self) -> None:
        # SB3 does not log the last step, and this row is kept however close to the previous one.
        self._steps_between_rows = 1
        self.model.dump_logs()
        self._steps_between_rows = _STEPS_BETWEEN_ROWS

    def state_dict(self) -> dict[str, Any]:
        """Plain data only, so that a checkpoint does not depend on this class."""
        names = ("episodes", "regret", "progress", "evaluations", "seconds", "resumes")
        state = {name: getattr(self, name) for name in names}
        return {**state, "visits": self.visits.state_dict(), "bad_episodes": self._bad_episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from a checkpoint."""
        self.episodes, self.regret, self.progress = state["episodes"], state["regret"], state["progress"]
        self.seconds, self.resumes = state["seconds"], state["resumes"]
        self.evaluations = state["evaluations"]
        self.visits.load_state_dict(state["visits"])
        self._bad_episodes = state["bad_episodes"]
        if self._clock:
            for bad in self._bad_episodes:
                self._clock.record(bad)

    def write_files(self, folder: Path) -> None:
        """Write the CSV files and, where there is a geometry, the visits."""
        columns = [_STEP_COLUMN, *sorted({name for row in self.progress for name in row} - {_STEP_COLUMN})]
        progress = [[row.get(name) for name in columns] for row in self.progress]
        files.write_log(folder / files.PROGRESS, columns, progress)
        columns = ["episode", "step", "length", "return", "unique_states"]
        episodes = [[number, *row] for number, row in enumerate(self.episodes, start=1)]
        if self._clock:
            columns.append("bad")
            episodes = [[*row, int(bad)] for row, bad in zip(episodes, self._bad_episodes, strict=True)]
        files.write_log(folder / files.EPISODES, columns, episodes)
        if self.evaluations:
            self.write_evaluations(folder)
        files.write_log(folder / files.STATES, ("step", "unique_states"), self.visits.history)
        if self.visits.visit_map is not None:
            files.write_json(folder / files.VISITS, self.visits.visit_map.to_dict())
        if self.regret:
            files.write_log(folder / files.REGRET, ("step", "regret"), list(enumerate(self.regret, start=1)))

    def write_evaluations(self, folder: Path, *last: tuple[int, float, int]) -> None:
        """``last`` is the final evaluation, which replaces any of the same step."""
        rows = {row[0]: row for row in (*self.evaluations, *last)}
        files.write_log(folder / files.EVALUATIONS, files.EVALUATION_COLUMNS, [*rows.values()])

    def summary(self) -> dict[str, Any]:
        """The part of ``summary.json`` that comes from training."""
        summary = {
            "episodes": len(self.episodes),
            "seconds": round(self.seconds, 2),
            "resumes": self.resumes,
            "unique_states": self.visits.unique_states,
            "unique_states_capped": self.visits.saturated,
            "first_positive_step": next((step for step, _, total, _ in self.episodes if total > 0), None),
        }
        if self._clock:
            summary["time_to_learn"] = self.time_to_learn
        if self.regret:
            summary["regret"] = self.regret[-1]
        return summary
