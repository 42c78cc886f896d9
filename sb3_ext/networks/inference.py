"""``EnsembleQNetwork.step`` by the layers' twins, for observations that no buffer holds."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.compiled.jit import Cube, Indices, Matrix, deferred
from sb3_ext.compiled.scratch import clear_scratch
from sb3_ext.networks.chain import Chain, forward
from sb3_ext.networks.compile import compile_network, layers_without_twins
from sb3_ext.networks.layers.twin import Site
from sb3_ext.networks.modules import Snapshot, has_global_hooks, has_hooks
from sb3_ext.networks.q import EnsembleQNetwork
from sb3_ext.observations.batches import Reader
from sb3_ext.observations.codec import ObservationCodec
from sb3_ext.observations.inputs import CPU
from sb3_ext.observations.spaces import category_sizes

# A larger batch is left to torch, which is then as quick, and keeps no table of its rows.
MAX_ROWS, MAX_ENTRIES = 1024, 2**21


@deferred
def _step(chain: Chain, ids: Indices, memory: Matrix) -> tuple[Cube, Matrix]:
    """Q, and the outputs of any core."""
    clear_scratch()
    values, tape = forward(chain, ids, memory, False)
    return values, tape[chain.core + 1].copy()


def _has_twins(network: EnsembleQNetwork) -> bool:
    is_changed = any(has_hooks(part) or "forward" in vars(part) for part in network.modules())
    is_plain = type(network) is EnsembleQNetwork and not (is_changed or has_global_hooks())
    return is_plain and network.device == CPU and not layers_without_twins(network)


class Inference:
    """It shares the network's weights. Any other change to the network calls for a new one."""

    def __init__(self, network: EnsembleQNetwork) -> None:
        self.network, self._snapshot, self._n_rows = network, Snapshot(network), 0
        if not _has_twins(network):
            return
        space, self._has_hurried = network.observation_space, network.hurried is not None
        self._n_rows = min(MAX_ROWS, MAX_ENTRIES // spaces.flatdim(space))
        self._ids, self._step = np.arange(self._n_rows), _step()
        self._reader = Reader(ObservationCodec(space), CPU, None, network.normalize_images)
        site = Site(self._reader.tables)
        self.chain = compile_network(network, site)
        self._prior = network.prior and compile_network(network.prior, site)
        self._sources = [*self.chain.sources, *(self._prior.sources if self._prior else ())]
        self._gains = network.core.gains.numpy() if network.core else None
        self._limits = category_sizes(space)
        self._last_layer = [weights.detach().numpy() for weights in network.q_net[-1].parameters()]
        self._last_seen: list[bytes] = []

    def is_of(self, network: EnsembleQNetwork) -> bool:
        return network is self.network and self._snapshot.is_current()

    def takes(self, arrays: Any, count: int) -> bool:
        """Whether it can stand in for torch, which also says what is wrong with a category out of range."""
        if not 0 < count <= self._n_rows:
            return False
        for name, limit in self._limits.items():
            values = arrays if name is None else arrays[name]
            if values.dtype.kind not in "iu" or b"\0" in (values.astype(np.uint64) < limit).tobytes():
                return False
        return True

    def has_new_last_layer(self) -> bool:
        """Since the last call."""
        before, self._last_seen = self._last_seen, list(map(np.ndarray.tobytes, self._last_layer))
        return before != self._last_seen

    def step(self, arrays: Any, memory: np.ndarray, is_hurried: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """The last layer's outputs, shaped (batch, width), and any new carry."""
        network, ids = self.network, self._ids[: len(memory)]
        batch = self._reader.of_ids(ids)
        batch.arrays = arrays
        for source in self._sources:
            source.table.clear()
        for source in self._sources:
            source.load(batch)
        values, outputs = self._step(self.chain, ids, memory)
        if self._prior:
            values += network.prior_scale * self._step(self._prior, ids, memory)[0]
        chosen = values.mean(1) if network.n_members > 1 else values[:, int(is_hurried and self._has_hurried)]
        return chosen, None if self._gains is None else outputs[:, -len(self._gains) :] / self._gains
