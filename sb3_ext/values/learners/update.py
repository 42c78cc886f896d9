"""A whole gradient step as one compiled job, which either core can run."""

from sb3_ext.compiled.jit import Vector, kernel, part
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.chain import is_loaded
from sb3_ext.replay.batch import Backup, Batch
from sb3_ext.values.learners.passes import Chains, loss_and_gradient
from sb3_ext.values.learners.steps import Adam, Weights, adam_step, clip, pull_back


class Update(Struct):
    """It writes only to its own network and optimiser, so two values' can run at once."""

    chains: Chains
    weights: Weights
    batch: Batch
    backup: Backup
    is_packed: bool  # or else the gradient is left as it comes, for torch's optimiser
    max_norm: float
    pull: float
    anchors: Vector
    has_adam: bool
    adam: Adam
    loss: float


@kernel
def is_ready(update: Update) -> bool:
    """Whether the batch's rows are loaded."""
    return is_loaded(update.chains.online, update.batch.ids[: update.batch.n_ids])


@part
def learn(update: Update) -> None:
    update.loss = loss_and_gradient(update.chains, update.batch, update.backup)
    if update.is_packed and update.pull:
        pull_back(update.weights, update.anchors, update.pull)
    if update.is_packed:
        clip(update.weights, update.max_norm)
    if update.has_adam:
        adam_step(update.weights, update.adam)


@kernel
def learn_if_ready(update: Update) -> bool:
    if not is_ready(update):
        return False
    learn(update)
    return True
