"""The policies that ``predict`` may follow, and the evidence on which one is chosen."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sb3_ext.storage.parts import Saved

if TYPE_CHECKING:
    from sb3_ext.agents.config import Config

# Chance alone puts a gain this many standard errors above zero in one look out of ten.
STANDARD_ERRORS = 1.28
# A round that ended at step t of T so far weighs (t / T) to this power, since the candidates keep learning.
RECENCY = 2
# As shares of the rewards' unit: a smaller gain is a tie, and a smaller loss changes no exploring.
LEAST_GAIN, LEAST_LOSS = 0.002, 0.01


class Candidate(NamedTuple):
    is_hurried: bool
    avoids_repeats: bool  # which needs predict's state
    is_curious: bool = False  # whether it also heeds Q_novel, which learns its way about long before Q_task

    @property
    def name(self) -> str:
        if self.is_curious:
            return "curious"
        return ("hurried" if self.is_hurried else "plain") + ", avoiding repeats" * self.avoids_repeats

    def weights(self, config: "Config") -> tuple[float, float]:
        """Of Q_novel, and of a repeat. See ``Actor``."""
        curiosity = self.is_curious * config.curiosity
        return curiosity, self.avoids_repeats * config.repeat_penalty + curiosity * config.loop_penalty


# The plainest first, since it wins a tie.
CANDIDATES = (
    Candidate(False, False),
    Candidate(True, False),
    Candidate(False, True),
    Candidate(True, True),
    Candidate(True, True, is_curious=True),
)
PLAIN = CANDIDATES[0]


class Evidence(Saved):
    """For each candidate, weighted sums of its gain d: its return less the plain policy's in the same round.

    :ivar assumed: the number of the candidate that is chosen until there has been a round
    :ivar unproven_gain: how much more than the chosen candidate the best one seems to earn
    :ivar favours_hurried: whether training should act on the hurried estimate. That one learns sooner, so it
        has the benefit of any doubt
    """

    SAVED = ("assumed", "n_rounds", "step", "unit", "outlier_size", "weights", "gains", "squares")

    def __init__(self) -> None:
        self.assumed = self.n_rounds = self.step = 0
        self.unit = self.outlier_size = self.weights = 0.0
        self.gains, self.squares = [0.0] * len(CANDIDATES), [0.0] * len(CANDIDATES)
        self._review()

    def add_round(
        self, returns: Sequence[float | None], step: int, unit: float, outlier_size: float = 0.0
    ) -> None:
        """
        :param returns: each candidate's, or None if the agent lacks it
        :param outlier_size: how much one return could owe to chance that the rounds so far may not have shown
        """
        kept = min(self.step / step, 1) ** RECENCY
        self.n_rounds, self.step, self.unit, self.outlier_size = self.n_rounds + 1, step, unit, outlier_size
        self.weights = kept * self.weights + 1
        for i, own in enumerate(returns):
            gain = 0.0 if own is None or returns[0] is None else own - returns[0]
            self.gains[i] = kept * self.gains[i] + gain
            self.squares[i] = kept**2 * self.squares[i] + gain**2
        self._review()

    def gain(self, candidate: Candidate) -> float:
        """The weighted mean of d."""
        return self.gains[CANDIDATES.index(candidate)] / (self.weights or 1)

    def standard_error(self, candidate: Candidate) -> float:
        """That of ``gain`` if each d were as likely to have the other sign. One lucky round is then too few.

        It allows for one more d the size of ``outlier_size``.
        """
        return math.sqrt(self.squares[CANDIDATES.index(candidate)] + self.outlier_size**2) / (
            self.weights or 1
        )

    def choice(self, has_state: bool = True) -> Candidate:
        """The one with the largest gain that chance does not explain, or else the plain one."""
        return self._with_state if has_state else self._without_state

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        super().load_state_dict(state)
        self._review()

    def _review(self) -> None:
        self._without_state = self._best([each for each in CANDIDATES if not each.avoids_repeats])
        self._with_state = self._best(CANDIDATES) if self.n_rounds else CANDIDATES[self.assumed]
        self.unproven_gain = max(map(self.gain, CANDIDATES)) - self.gain(self._with_state)
        plain = max(self.gain(each) for each in CANDIDATES if not each.is_hurried)
        hurried = max(self.gain(each) + self.standard_error(each) for each in CANDIDATES if each.is_hurried)
        self.favours_hurried = hurried + LEAST_LOSS * self.unit >= plain

    def _best(self, among: Sequence[Candidate]) -> Candidate:
        chosen = PLAIN
        for candidate in among:
            chance = STANDARD_ERRORS * self.standard_error(candidate)
            # A state should not bring a change of estimate with it on a lead that chance explains.
            lead = LEAST_GAIN * self.unit + chance * (chosen.is_hurried > candidate.is_hurried)
            if self.gain(candidate) > max(chance, self.gain(chosen) + lead):
                chosen = candidate
        return chosen
