"""Argument checks whose errors name the argument and its valid range."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

Class = TypeVar("Class", bound=type)


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Return ``value`` if it is an integer in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer {_range(low, high)}, got {value!r}")
    return int(value)


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return ``value`` if it is a finite number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number {_range(low, high)}, got {value!r}")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    """Return ``value`` if it is a finite number above 0."""
    if check_number(name, value) <= 0:
        raise ValueError(f"{name} must be a number above 0, got {value!r}")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    """Return ``value`` if it is a boolean. The text "false" would otherwise count as true."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_choice(kind: str, value: Any, choices: Collection[str]) -> str:
    """Return ``value`` if it is one of ``choices``; else name the nearest, or all of them."""
    if isinstance(value, str) and value in choices:
        return value
    nearest = difflib.get_close_matches(str(value), list(choices), n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(choices) or 'nothing'}"
    raise ValueError(f"unknown {kind} {value!r}; {hint}")


def without_numpy(value: Any) -> Any:
    """``value`` with Python's numbers for NumPy's scalars, which torch would save but refuse to load."""
    if type(value) is dict:
        return {key: without_numpy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def plain_data(value: Any) -> Any:
    """``value`` in a form that JSON can hold."""
    if isinstance(value, dict):
        return {key: plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    return value if value is None or isinstance(value, bool | int | float | str) else repr(value)


def argument_names(target: Callable[..., Any]) -> list[str]:
    """The keyword arguments of ``target``, following a class's ``**kwargs`` up to its parents.

    A class may list more, which its signature leaves out, in ``OTHER_ARGUMENTS``.
    """
    return list(dict.fromkeys([*_parameters(target), *getattr(target, "OTHER_ARGUMENTS", ())]))


def argument_defaults(target: Callable[..., Any]) -> dict[str, Any]:
    """Those of ``argument_names`` that have a default, with it."""
    return {name: p.default for name, p in _parameters(target).items() if p.default is not p.empty}


def shows_inherited_arguments(cls: Class) -> Class:
    """A decorator after which ``help`` lists the arguments that a constructor hands on to its parents."""
    constructor, kind = vars(cls)["__init__"], inspect.Parameter
    self, *_, rest = inspect.signature(constructor).parameters.values()
    assert rest.kind == kind.VAR_KEYWORD
    constructor.__signature__ = inspect.Signature([self, *_parameters(cls).values(), rest])
    return cls


def _parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    functions = [target]
    if isinstance(target, type):
        functions = [vars(cls)["__init__"] for cls in target.__mro__[:-1] if "__init__" in vars(cls)]
    found: dict[str, inspect.Parameter] = {}
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        for p in parameters:
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name != "self":
                found.setdefault(p.name, p)
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            break
    return found


def check_arguments(owner: str, given: Iterable[str], target: Callable[..., Any]) -> None:
    """Refuse keyword arguments that ``target`` does not take."""
    valid = argument_names(target)
    for name in given:
        check_choice(f"{owner} argument", name, valid)


def _range(low: float, high: float) -> str:
    if high == math.inf:
        return f"of at least {low:,}"
    return f"of at most {high:,}" if low == -math.inf else f"from {low:,} to {high:,}"
