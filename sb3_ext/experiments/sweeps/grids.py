"""The points of a ``grid`` or ``tune`` table: every combination of its lists, or a random search."""

import itertools
import math
import re
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gym_hardexplore.checks import check_choice
from sb3_ext.experiments.runs.arguments import describe, flatten
from sb3_ext.experiments.sweeps.toml_tables import check_distinct, get, naming

RANGES = ("uniform", "loguniform", "integers")

Items = list[tuple[str, Any]]


class Search(NamedTuple):
    """How many settings to draw where ``tune`` has a range, and the seed of those draws."""

    samples: int = 10
    seed: int = 0


class Range(NamedTuple):
    """As in ``"loguniform(0.001, 1)"``. Both ends are included."""

    kind: str
    low: float
    high: float

    @classmethod
    def parse(cls, text: str) -> "Range":
        if not (match := re.fullmatch(r"\s*(\w+)\s*\(([^,]+),([^,]+)\)\s*", text)):
            raise ValueError(f'give a list, or a range such as "loguniform(0.001, 1)", got {text!r}')
        kind = check_choice("range", match[1], RANGES)
        try:
            low, high = map(int if kind == "integers" else float, match.groups()[1:])
        except ValueError:
            raise ValueError(
                f"the ends of {text!r} must be plain {'whole ' * (kind == 'integers')}numbers"
            ) from None
        least = 0 if kind == "loguniform" else -math.inf
        if not least < low < high < math.inf:
            raise ValueError(f"{text!r} needs {'0 < ' * (not least)}low < high")
        return cls(kind, low, high)

    def at(self, share: float) -> float:
        """The value at this quantile, rounded to about a thousandth of the range so that labels are short."""
        kind, low, high = self
        if kind == "integers":
            return low + int(share * (high - low + 1))
        if kind == "loguniform":
            value = low * (high / low) ** share
            precision = value * min(math.log(high / low), 1)
        else:
            value, precision = low + share * (high - low), high - low
        return min(max(round(value, 2 - math.floor(math.log10(precision))), low), high)


def count_points(table: dict[str, Any], key: str, search: Search | None = None) -> int:
    """At most how many ``points`` there are, without multiplying them out."""
    axes = _axes(table, key, search)
    return search.samples if search and has_ranges(table) else math.prod(map(len, axes.values()))


def has_ranges(table: dict[str, Any]) -> bool:
    return any(isinstance(values, str) for _, values in flatten(get(table, "tune", dict, {})))


def points(table: dict[str, Any], key: str, search: Search | None = None) -> list[tuple[str, Items]]:
    """Each point, as text and as arguments."""
    axes = _axes(table, key, search)
    rows: Iterable[Any] = itertools.product(*axes.values())
    if search and has_ranges(table):
        drawn = zip(*(_draw(axis, values, search) for axis, values in axes.items()), strict=True)
        rows = {repr(row): row for row in drawn}.values()
    found = []
    for values in rows:
        point = dict(zip(axes, values, strict=True))
        # An axis named "a,b" gives each of its values to both arguments.
        tied = [(part.strip(), value) for axis, value in point.items() for part in axis.split(",")]
        found.append((describe(point), tied))
    return found


def _axes(table: dict[str, Any], key: str, search: Search | None) -> dict[str, Any]:
    axes = flatten(get(table, key, dict, {}))
    check_distinct(f"{key} argument", (axis for axis, _ in axes))
    return {axis: _axis(axis, values, search) for axis, values in axes}


def _axis(name: str, values: Any, search: Search | None) -> Any:
    if not (search and isinstance(values, str)):
        return get({name: values}, name, list)
    with naming(name):
        return Range.parse(values)


def _draw(axis: str, values: Any, search: Search) -> list[Any]:
    """Each axis has a stream of its own, so that more samples or axes leave the earlier draws as they are."""
    shares = np.random.RandomState([search.seed, zlib.crc32(axis.encode())]).rand(search.samples).tolist()
    return [values.at(s) if isinstance(values, Range) else values[int(s * len(values))] for s in shares]
