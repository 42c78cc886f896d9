"""Reading a TOML file and its tables, with errors that say what is wrong and where."""

import tomllib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 1_000_000
_TYPE_NAMES: dict[type, str] = {str: "text in quotes", list: "a list", dict: "a table"}


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Say where in the experiment an error lies."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def read_toml(path: Path) -> dict[str, Any]:
    """The file's top-level table."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"an experiment file may hold at most {MAX_FILE_BYTES:,} bytes")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None


def get(table: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    """A value of the given type. Without a default it is required."""
    value = table.get(key, default)
    if value is None:
        raise ValueError(f"{key} is missing")
    if not isinstance(value, kind):
        raise ValueError(f"{key} must be {_TYPE_NAMES[kind]}, got {value!r}")
    if value == []:
        raise ValueError(f"{key} is empty")
    return value


def get_tables(data: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """The ``[[key]]`` tables, of which there must be one or more."""
    tables = data.get(key)
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError(f"the file needs at least one [[{key}]] table, with double brackets")
    return tables


def check_distinct(kind: str, values: Iterable[Hashable]) -> None:
    """Refuse a value that is repeated."""
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{kind} {value!r} appears {count} times; each must be different")
