"""Nested keyword arguments, written with dots: ``bonus_kwargs.k``."""

from collections.abc import Iterable, Mapping
from typing import Any


def flatten(arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Turn ``{"a": {"b": 1}}`` into ``[("a.b", 1)]``."""
    items = []
    for name, value in arguments.items():
        if isinstance(value, Mapping) and value:
            items += [(f"{name}.{inner}", leaf) for inner, leaf in flatten(value)]
        else:
            items.append((name, value))
    return items


def nest(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The inverse of ``flatten``. A name given twice is an error, since one value would be ignored."""
    arguments: dict[str, Any] = {}
    for name, value in items:
        *parents, last = name.split(".")
        level = arguments
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                raise ValueError(f"argument {parent!r} is given twice")
        if last in level:
            raise ValueError(f"argument {name!r} is given twice")
        level[last] = dict(value) if isinstance(value, dict) else value
    return arguments


def overridden(items: list[tuple[str, Any]], overrides: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Flattened arguments, in which ``overrides`` replace those of the same name."""
    names = {name for name, _ in overrides}
    return [item for item in items if item[0] not in names] + overrides


def describe(arguments: Mapping[str, Any]) -> str:
    """The arguments as they would be typed: ``a.b=1, c=2``."""
    return ", ".join(f"{name}={value}" for name, value in flatten(arguments))


def labelled(label: str, setting: str) -> str:
    """A label, followed by the values that set it apart if there are any."""
    return f"{label} ({setting})" if setting else label
