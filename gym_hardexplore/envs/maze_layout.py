"""Maze drawings: the benchmark, generated ones and users' own."""

import os
import re
import textwrap
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gym_hardexplore.checks import check_choice

Cell = tuple[int, int]  # (row, column)

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # up, right, down, left
PITCH = 3  # A room is two pixels wide, and a wall one.
MAX_SIDE = 600
MAX_FILE_BYTES = 1_000_000
# What each character stands for, unless ``symbols`` says otherwise. A drawing is held in the first of each.
SYMBOLS = {"wall": "#", "floor": " .", "start": "Ss", "goal": "Gg"}

# The layout is from Rashid et al. 2020 (OPIQ).
BENCHMARK = """\
########################
#S #                   #
#  #                   #
#  #  #######  ####### #
#  #  #        #       #
#  #  #        #       #
#  ####  #######  ######
#     #  #     #     # #
#     #  #     #     # #
####  #  ####  ####  # #
#     #  #     #     # #
#     #  #     #     # #
#  ####  #  #  #  #### #
#        #  #  #       #
#        #  #  #       #
##########  ########## #
#    G#     #        # #
#     #     #        # #
#  ####  #  #  #  #### #
#     #  #     #     # #
#     #  #     #     # #
#  #  #  ##########  # #
#  #              #    #
########################
"""


@dataclass(frozen=True, eq=False)
class Layout:
    """A valid maze."""

    walls: np.ndarray  # (rows, columns) booleans
    start: Cell
    goal: Cell
    distances: dict[Cell, int]  # steps from the start to each cell that an episode can reach

    def drawing(self) -> str:
        """As text in the usual symbols, which reads back as the same maze."""
        return _drawing(self.walls, self.start, self.goal)


def read_layout(path: str | os.PathLike[str], symbols: Mapping[str, str] | None = None) -> str:
    """Read a UTF-8 maze file and return its tidied drawing. An error names the file, row and column."""
    with Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"a maze file may hold at most {MAX_FILE_BYTES:,} bytes")
        layout = parse_layout(data.decode("utf-8-sig"), symbols)
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; save the maze as plain UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return layout.drawing()


def parse_layout(text: str, symbols: Mapping[str, str] | None = None) -> Layout:
    """Parse a drawing. Errors count lines and columns as an editor does.

    :param symbols: more characters for any of the keys of ``SYMBOLS``, such as ``{"wall": "%"}``
    """
    if not isinstance(text, str):
        raise ValueError(f"layout must be a drawing as text, got {type(text).__name__}; see read_layout()")
    lines = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    kinds = _kinds(symbols)
    if len(lines) == 1 and not set(text) <= kinds.keys() and re.search(r"[/\\]|\.[a-z]{2,4}$", text):
        raise ValueError(f"layout takes a drawing, not a file's name; use read_layout({text!r}), or --layout")
    # Only a space can be a stray one, so other floor is a dot until the edges have been checked.
    usual_marks = {"wall": "#", "floor": ".", "start": "S", "goal": "G"}
    table = {ord(character): usual_marks[kind] for character, kind in kinds.items()}
    if kinds[" "] == "floor":
        del table[ord(" ")]
    rows, top, left = _crop([line.translate(table) for line in lines])

    def place(cell: Cell) -> str:
        return f"row {top + cell[0] + 1}, column {left + cell[1] + 1}"

    height, width = len(rows), max(map(len, rows))
    if max(height, width) > MAX_SIDE:
        raise ValueError(
            f"the maze has {height:,} rows and {width:,} columns; the limit is {MAX_SIDE} of each"
        )
    marks: dict[str, Cell] = {}
    names = {"S": "start", "G": "goal"}
    for r, row in enumerate(rows):
        for c, mark in enumerate(row):
            if mark not in "# .SG":
                raise ValueError(
                    f"{place((r, c))}: unknown character {mark!r}; use '#', ' ' or '.', 'S' and 'G', or name "
                    f"others with symbols, as in symbols={{'wall': {mark!r}}} or --env-arg symbols.wall=..."
                )
            if mark in names and marks.setdefault(mark, (r, c)) != (r, c):
                raise ValueError(
                    f"{place((r, c))}: a second {names[mark]}; the first is at {place(marks[mark])}"
                )
    widths = [len(row) for row in rows]
    usual = max(widths, key=widths.count)
    for r, row in enumerate(rows):
        if len(row) != usual:
            raise ValueError(
                f"{place((r, min(len(row), usual)))}: this row is {len(row)} wide, but most are {usual}"
            )
    for c in (0, width - 1):
        if all(row[c] == " " for row in rows):
            raise ValueError(
                f"{place((0, c))}: this edge column is blank, and could be free cells or stray spaces; "
                "remove it, or close that side with '#'"
            )
    for mark, name in names.items():
        if mark not in marks:
            raise ValueError(f"the maze has no {name}; mark one cell with {mark!r}, or use symbols")

    walls = np.array([[character == "#" for character in row] for row in rows])
    start, goal = marks["S"], marks["G"]
    distances = _distances(walls, start, goal)
    if goal not in distances:
        raise ValueError(f"{place(goal)}: the goal cannot be reached from the start at {place(start)}")
    return Layout(walls, start, goal, distances)


def generate_layout(cells: int, seed: int) -> str:
    """Draw a depth-first maze of ``cells`` x ``cells`` rooms, with the goal at the farthest cell."""
    rng = np.random.RandomState(seed)
    walls = np.ones((PITCH * cells, PITCH * cells), bool)
    stack, seen = [(0, 0)], {(0, 0)}
    while stack:
        row, column = stack[-1]
        around = ((row + down, column + across) for down, across in MOVES)
        fresh = [room for room in around if min(room) >= 0 and max(room) < cells and room not in seen]
        if not fresh:
            stack.pop()
            continue
        room = fresh[rng.randint(len(fresh))]
        (top, bottom), (left, right) = sorted((row, room[0])), sorted((column, room[1]))
        walls[PITCH * top + 1 : PITCH * (bottom + 1), PITCH * left + 1 : PITCH * (right + 1)] = False
        seen.add(room)
        stack.append(room)
    walls[-1, :] = walls[:, -1] = True
    distances = _distances(walls, (1, 1), None)
    return _drawing(walls, (1, 1), max(distances, key=distances.__getitem__))


def _kinds(symbols: Mapping[str, str] | None) -> dict[str, str]:
    """Each character's meaning."""
    if not isinstance(symbols, Mapping | None):
        raise ValueError(f"symbols must be a table such as {{'wall': '%', 'start': 'P'}}, got {symbols!r}")
    given: dict[str, str] = {}
    for kind, characters in (symbols or {}).items():
        check_choice("key of symbols", kind, SYMBOLS)
        # A command line reads the 1 of a maze of ones and zeros as a number.
        characters = str(characters) if type(characters) is int else characters
        if not (isinstance(characters, str) and characters):
            raise ValueError(f"symbols[{kind!r}] must be one or more characters, got {characters!r}")
        for character in characters:
            if given.setdefault(character, kind) != kind:
                raise ValueError(f"symbols gives {character!r} as both {given[character]} and {kind}")
    return {character: kind for kind, characters in SYMBOLS.items() for character in characters} | given


def _crop(lines: list[str]) -> tuple[list[str], int, int]:
    """The drawing without the blank space around it, and how many lines and columns came before it."""
    inked = [number for number, line in enumerate(lines) if line.strip()]
    if not inked:
        raise ValueError("the maze is empty; draw it with '#', ' ', 'S' and 'G'")
    top, left = inked[0], 0
    rows = lines[top : inked[-1] + 1]
    # A space is also a free cell, so it is a margin only where a wall shuts it out.
    trimmed = [row.rstrip() for row in rows]
    if all(row.endswith("#") for row in trimmed) and len(set(map(len, trimmed))) == 1:
        rows = trimmed
    dedented = textwrap.dedent("\n".join(rows)).split("\n")
    if all(row.startswith("#") for row in dedented):
        rows, left = dedented, len(rows[0]) - len(dedented[0])
    return rows, top, left


def _distances(walls: np.ndarray, start: Cell, goal: Cell | None) -> dict[Cell, int]:
    """Breadth-first search that, like an episode, stops at the goal."""
    free = {(row, column) for row, column in np.argwhere(~walls).tolist()}
    distances, queue = {start: 0}, deque([start])
    while queue:
        cell = queue.popleft()
        if cell == goal:
            continue
        for down, across in MOVES:
            neighbour = (cell[0] + down, cell[1] + across)
            if neighbour in free and neighbour not in distances:
                distances[neighbour] = distances[cell] + 1
                queue.append(neighbour)
    return distances


def _drawing(walls: np.ndarray, start: Cell, goal: Cell) -> str:
    characters = np.where(walls, "#", " ")
    characters[start], characters[goal] = "S", "G"
    for edge in (characters[0], characters[-1], characters[:, 0], characters[:, -1]):
        if set(edge) <= {" ", "."}:
            edge[:] = "."  # as spaces, it would be taken for a margin
    return "".join("".join(row) + "\n" for row in characters)
