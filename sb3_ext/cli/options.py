"""Options that several commands share."""

import argparse
import ast
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gym_hardexplore.envs.maze_layout import read_layout
from sb3_ext.experiments.runs.arguments import nest

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def add_env_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--env-arg`` and ``--layout``, which ``env_arguments`` reads."""
    parser.add_argument(
        "--env-arg",
        action="append",
        default=[],
        metavar="K=V",
        help="an environment argument, such as length=200; may be repeated",
    )
    parser.add_argument("--layout", type=Path, metavar="FILE", help="a text drawing of your own maze")


def add_eval_env_option(parser: argparse.ArgumentParser) -> None:
    """Add ``--eval-env-arg``."""
    parser.add_argument(
        "--eval-env-arg",
        action="append",
        default=[],
        metavar="K=V",
        help="also evaluate on held-out levels, where this environment argument differs; may be repeated",
    )


def env_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for ``gym.make``. A layout is held as text, so a run outlives its file."""
    arguments = parse_pairs("--env-arg", args.env_arg)
    if args.layout is not None:
        if "layout" in arguments:
            raise ValueError("give --layout or --env-arg layout=..., not both")
        arguments["layout"] = read_layout(args.layout, arguments.pop("symbols", None))
    return arguments


def parse_pairs(option: str, pairs: Iterable[str]) -> dict[str, Any]:
    """Turn ``["a=1", "b.c=true"]`` into ``{"a": 1, "b": {"c": True}}``."""
    items = []
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not (name and equals and text):
            raise ValueError(f"{option} takes NAME=VALUE, got {pair!r}")
        items.append((name, parse_value(text)))
    return nest(items)


def parse_value(text: str) -> Any:
    """Read a number, true, false, none, a list or a dictionary; anything else is text."""
    try:
        return ast.literal_eval(_BareWords().visit(ast.parse(text, mode="eval")))
    except (SyntaxError, ValueError, TypeError):
        if text.startswith(("[", "{", "(")):
            raise ValueError(f"cannot read {text!r}; write a list as [64,64]") from None
        return text


class _BareWords(ast.NodeTransformer):
    """The shell eats quotes, so a bare word is text."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))
