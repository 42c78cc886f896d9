"""Which member of an ensemble acts in each episode."""

import numpy as np

from sb3_ext.acting.actor import Actor
from sb3_ext.parts import Part

# One episode in this many makes ``forced_tries``.
SURVEY_INTERVAL = 3


class Turns(Part):
    """Taking turns gives each member the longest time to learn from its last episode before its next."""

    SAVED = ("taken",)

    def __init__(self, actor: Actor) -> None:
        self.actor, self.taken = actor, 0

    def begin_episodes(self, envs: np.ndarray) -> None:
        actor = self.actor
        for env in envs.tolist():
            actor.members[env] = self.taken % actor.task_values.shape[1]
            self.taken += 1
            actor.surveys[env] = self.taken % SURVEY_INTERVAL == 0
