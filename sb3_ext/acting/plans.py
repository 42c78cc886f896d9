"""What the parts that steer an episode tell the actor. Each of these has one part that writes it."""

import numpy as np

from sb3_ext.compiled.jit import Doubles, Flags, Indices
from sb3_ext.compiled.structs import Struct


class Exploring(Struct):
    """How each env's episode explores. Without a ``BetaScheduler``, all do so alike."""

    betas: Doubles
    exploits: Flags  # whether it may be given to a trial
    explores: Flags  # whether it may spend steps on holding an action
    surveys: Flags  # whether it makes forced tries

    def __init__(self, n_envs: int, explores: bool = False, surveys: bool = False) -> None:
        super().__init__(betas=np.ones(n_envs), exploits=np.ones(n_envs, bool))
        self.explores, self.surveys = np.full(n_envs, explores), np.full(n_envs, surveys)


class Playing(Struct):
    """Which of Q_task's policies each env follows."""

    estimates: Indices
    is_greedy: Flags  # whether it acts as ``predict`` does
    # If so:
    curiosities: Doubles
    repeat_penalties: Doubles

    def __init__(self, n_envs: int) -> None:
        super().__init__(estimates=np.zeros(n_envs, np.int64), is_greedy=np.zeros(n_envs, bool))
        self.curiosities, self.repeat_penalties = np.zeros((2, n_envs))


class Progress(Struct):
    """Counts of each env's present episode."""

    n_steps: Indices
    n_finds: Indices  # of new state-action pairs
    n_forced: Indices  # tries that found nothing new

    def __init__(self, n_envs: int) -> None:
        super().__init__()
        self.n_steps, self.n_finds, self.n_forced = np.zeros((3, n_envs), np.int64)
