"""Stored transitions grouped by observation and action, to replay rare pairs as often as any."""

import numpy as np

Pair = tuple[bytes, int]


class PairGroups:
    """For each distinct pair, the indices of its transitions. Adding and drawing take constant time."""

    def __init__(self) -> None:
        self._places: dict[Pair, int] = {}
        self._pairs: list[Pair] = []
        self._groups: list[list[int]] = []

    def __len__(self) -> int:
        return len(self._pairs)

    def count(self, pair: Pair) -> int:
        return len(self.members(pair))

    def members(self, pair: Pair) -> list[int]:
        return self._groups[self._places[pair]] if pair in self._places else []

    def add(self, pair: Pair, index: int) -> None:
        place = self._places.setdefault(pair, len(self))
        if place == len(self):
            self._pairs.append(pair)
            self._groups.append([index])
        else:
            self._groups[place].append(index)

    def drop_oldest(self, pair: Pair) -> None:
        place = self._places[pair]
        del self._groups[place][0]
        if not self._groups[place]:
            # The last pair moves into the gap, so that places stay contiguous.
            self._pairs[place], self._groups[place] = self._pairs[-1], self._groups[-1]
            self._places[self._pairs[place]] = place
            del self._pairs[-1], self._groups[-1], self._places[pair]

    def draw(self, count: int, rng: np.random.Generator) -> list[int]:
        """A random pair, then a random one of its transitions, which keeps chance outcomes in proportion."""
        of_pairs, within = rng.random((2, count)).tolist()
        groups = [self._groups[int(share * len(self._groups))] for share in of_pairs]
        return [group[int(share * len(group))] for group, share in zip(groups, within, strict=True)]
