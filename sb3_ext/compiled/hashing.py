"""Hashes, random numbers and a hash map, for kernels."""

from typing import Any

import numpy as np

from sb3_ext.compiled.jit import Columns, Indices, U, inlined, kernel, part
from sb3_ext.compiled.structs import Struct

ABSENT = -1


@inlined
def mixed(first: int, second: int) -> int:
    """A hash of two numbers, by SplitMix64's finaliser (Steele et al. 2014). It is odd, so never 0."""
    z = U(first) * U(0xD1342543DE82EF95) + (U(second) + U(1)) * U(0x9E3779B97F4A7C15)
    z = (z ^ (z >> U(30))) * U(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> U(27))) * U(0x94D049BB133111EB)
    return np.int64((z ^ (z >> U(31))) | U(1))  # type: ignore[return-value]


class Random(Struct):
    """An agent's random numbers: a stream that kernels draw from, and a ``generator`` for NumPy."""

    key: int
    count: int

    def __init__(self, entropy: Any = None) -> None:
        super().__init__()
        self.seed(entropy)

    def seed(self, entropy: Any) -> None:
        # The spawn key keeps it apart from the generator of an environment that has the same seed.
        self.generator = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[1]))
        self.key, self.count = int(self.generator.integers(2**63)), 0


@kernel
def uniform(random: Random) -> float:
    """From [0, 1)."""
    random.count += 1
    return float(U(mixed(random.key, random.count)) >> U(11)) / 2**53


@inlined
def below(random: Random, limit: int) -> int:
    """From 0 to ``limit`` - 1."""
    return int(uniform(random) * limit)


class HashMap(Struct):
    """From up to ``capacity`` results of ``mixed`` to unsigned 32-bit numbers, by linear probing."""

    keys: Indices
    values: Columns
    count: int

    def __init__(self, capacity: int) -> None:
        slots = capacity * 3 // 2 + 2
        super().__init__(keys=np.zeros(slots, np.int64), values=np.zeros(slots, np.uint32))


@inlined
def _home(table: HashMap, key: int) -> int:
    return np.int64((U(key) >> U(32)) * U(len(table.keys)) >> U(32))  # type: ignore[return-value]


@part
def _slot(table: HashMap, key: int) -> int:
    keys, slot = table.keys, _home(table, key)
    while keys[slot] != key and keys[slot] != 0:
        slot = slot + 1 if slot + 1 < len(keys) else 0
    return slot


@kernel
def find(table: HashMap, key: int) -> int:
    """The key's value, or ``ABSENT``."""
    slot = _slot(table, key)
    return np.int64(table.values[slot]) if table.keys[slot] else ABSENT  # type: ignore[return-value]


@kernel
def put(table: HashMap, key: int, value: int) -> None:
    """A map that is full starts afresh."""
    slot = _slot(table, key)
    if not table.keys[slot]:
        if 3 * table.count >= 2 * (len(table.keys) - 1):
            table.keys.fill(0)
            table.count, slot = 0, _home(table, key)
        table.count += 1
    table.keys[slot], table.values[slot] = key, value


@kernel
def remove(table: HashMap, key: int) -> None:
    """The key must be there. Later ones move back into its place, so that no search stops short."""
    keys, gap = table.keys, _slot(table, key)
    slot = (gap + 1) % len(keys)
    while keys[slot]:
        if (slot - _home(table, keys[slot])) % len(keys) >= (slot - gap) % len(keys):
            keys[gap], table.values[gap], gap = keys[slot], table.values[slot], slot
        slot = (slot + 1) % len(keys)
    keys[gap] = 0
    table.count -= 1
