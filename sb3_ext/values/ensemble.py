"""An ensemble of the task's values, whose priors carry a search."""

import torch as th

from sb3_ext.networks.q import EnsembleQNetwork
from sb3_ext.observations import ObservationBatch
from sb3_ext.parts import Record
from sb3_ext.values.task import TaskValue
from sb3_ext.values.value import Value

# V(s') may lie this many units beyond what the rewards seen allow. Optimism lives there.
MARGIN = 3.0
TRACE = 0.9


class EnsembleValue(TaskValue):
    """It learns as Q_task does, but keeps the priors' optimism alive. It only explores.

    :ivar gap_share: its share of ``advantage_coef``
    :ivar cut_trace: in place of the setting. Other members' failures would wipe out a member's optimism
    """

    LOSS = "train/ensemble_loss"
    IS_BOOTSTRAPPED = True
    gap_share, cut_trace = 1.0, 0.0

    def networks(self) -> tuple[EnsembleQNetwork, EnsembleQNetwork, th.optim.Optimizer]:
        return self.policy.ensemble

    @property
    def advantage_coef(self) -> float:
        return self.config.advantage_coef * self.gap_share

    def tune(self) -> None:
        super().tune()
        backup = self.backup
        backup.low, backup.high = backup.low - MARGIN, max(backup.high, MARGIN)
        backup.trace, backup.cut_trace = TRACE, 0.0 if self.discovery.has_dried_up else self.cut_trace

    def score(self, observations: ObservationBatch, states: ObservationBatch) -> None:
        Value.score(self, observations, states)

    def rescale(self, factor: float) -> None:
        """The priors cannot be rescaled, so the values are learnt anew in the new unit."""

    def log(self, record: Record) -> None:
        """The recipe logs the spread, for the published learner too."""
