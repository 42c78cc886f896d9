"""Whether new state-action pairs still turn up."""

from typing import Any

import numpy as np

from sb3_ext.acting.detours import Detours
from sb3_ext.parts import Part
from sb3_ext.replay.experience import Experience

FIRST_CHECK = 200
# Finds have dried up if the last half of the steps added no more than this share to them.
LEAST_GROWTH = 0.01


class Discovery(Part):
    """Counts finds, and compares the count each time that the steps have doubled.

    :ivar n_single_steps: how many of the ``n_episodes`` were one step long
    """

    SAVED = ("n_episodes", "n_single_steps", "steps", "finds", "next_check", "finds_at_check", "has_dried_up")

    def __init__(self, experience: Experience, detours: Detours) -> None:
        self.experience, self.detours = experience, detours
        self.steps, self.finds, self.next_check, self.finds_at_check = 0, 0, FIRST_CHECK, 0
        self.has_dried_up, self.n_episodes, self.n_single_steps = False, 0, 0

    def start(self, sample: Any, indices: np.ndarray) -> None:
        self.count(len(indices), self.experience.ring.pairs.n)

    def end_episodes(self, envs: np.ndarray) -> None:
        self.n_episodes += len(envs)
        self.n_single_steps += self.detours.n_steps[envs].tolist().count(1)

    def begin_episodes(self, envs: np.ndarray) -> None:
        for env in envs.tolist():
            self.count(self.detours.n_steps.item(env), self.detours.n_finds.item(env))

    def count(self, steps: int, finds: int) -> None:
        self.steps += steps
        self.finds += finds
        if self.steps >= self.next_check:
            self.has_dried_up = self.finds <= (1 + LEAST_GROWTH) * self.finds_at_check
            self.next_check, self.finds_at_check = 2 * self.steps, self.finds

    def tune(self) -> None:
        self.detours.holds = self.experience.config.hold_actions
        self.detours.forced_tries = self.experience.config.forced_tries if self.has_dried_up else 0.0
