"""Stored transitions grouped by a key, such as their state-action pair. Nothing is ever searched."""

import numpy as np

from sb3_ext.compiled.hashing import ABSENT, HashMap, Random, below, find, mixed, put, remove
from sb3_ext.compiled.jit import Indices, kernel, part
from sb3_ext.compiled.structs import Struct


class Groups(Struct):
    """``n`` groups, at the start of three arrays. Members are numbered as they join, and leave in turn."""

    n: int
    keys: Indices
    firsts: Indices  # the number of the oldest member
    counts: Indices
    places: HashMap  # by key
    members: HashMap  # by key and number

    def __init__(self, capacity: int) -> None:
        super().__init__(places=HashMap(capacity), members=HashMap(capacity))
        self.keys, self.firsts, self.counts = np.zeros((3, capacity), np.int64)


@kernel
def join(groups: Groups, key: int, member: int) -> None:
    place = find(groups.places, key)
    if place == ABSENT:
        place = groups.n
        groups.n += 1
        groups.keys[place], groups.firsts[place], groups.counts[place] = key, 0, 0
        put(groups.places, key, place)
    put(groups.members, mixed(key, groups.firsts[place] + groups.counts[place]), member)
    groups.counts[place] += 1


@kernel
def drop_oldest(groups: Groups, key: int) -> None:
    place = find(groups.places, key)
    remove(groups.members, mixed(key, groups.firsts[place]))
    groups.firsts[place] += 1
    groups.counts[place] -= 1
    if not groups.counts[place]:  # the last group moves into the gap
        groups.n = last = groups.n - 1
        groups.keys[place], groups.firsts[place] = groups.keys[last], groups.firsts[last]
        groups.counts[place] = groups.counts[last]
        put(groups.places, groups.keys[place], place)
        remove(groups.places, key)


@kernel
def count_of(groups: Groups, key: int) -> int:
    place = find(groups.places, key)
    return 0 if place == ABSENT else groups.counts[place]


@part
def any_member(groups: Groups, key: int, random: Random) -> int:
    """One at random, which keeps a pair's chance outcomes in proportion."""
    place = find(groups.places, key)
    return find(groups.members, mixed(key, groups.firsts[place] + below(random, groups.counts[place])))


@part
def recent_member(groups: Groups, key: int, back: int) -> int:
    """The member that joined this many before the newest, or else the oldest."""
    place = find(groups.places, key)
    return find(groups.members, mixed(key, groups.firsts[place] + max(groups.counts[place] - 1 - back, 0)))
