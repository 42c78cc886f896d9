"""Observations as numbers, for exact counts."""

import hashlib

from sb3_ext.networks.tensors import Inputs, flatten_inputs


def digests(observations: Inputs) -> list[int]:
    """64 bits for each observation: the same in every process, and small however large it is."""
    rows = flatten_inputs(observations).contiguous().numpy(force=True)
    return [int.from_bytes(hashlib.sha256(row).digest()[:8], signed=True) for row in rows]
