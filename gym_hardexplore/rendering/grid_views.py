"""How the chain, the maze and DeepSea look."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pygame

from gym_hardexplore.envs.chain import START, RandomisedChain
from gym_hardexplore.envs.deep_sea import DeepSea
from gym_hardexplore.envs.maze import RandomMaze
from gym_hardexplore.rendering import style
from gym_hardexplore.rendering.style import Point, draw_trail, mark, surface_of, write
from gym_hardexplore.rendering.tiles import Tiles
from gym_hardexplore.rendering.view import View

TEXT_COLUMNS = 50


class GridView(View):
    """A finite environment, drawn as tiles with markers on them."""

    landmarks: tuple[tuple[str, int], ...]  # (marker, state id)
    trail_length = 60
    jump = math.inf

    def _lay_tiles(self, ids: np.ndarray, origin: Point, pitch: Point, side: float, scale: float) -> None:
        self.tiles = Tiles(ids, origin, pitch, (side, side), 0.18 * side if side < pitch[0] else 0)
        self._side = side
        self._least_radius = 6.5 * scale  # Markers outgrow tiles that are too small to spot.

    def _lay_squares(self, ids: np.ndarray, area: pygame.Rect, scale: float) -> tuple[Point, float]:
        pitch = min(area.width / ids.shape[1], area.height / ids.shape[0], 96 * scale)
        pitch = math.floor(pitch) if pitch >= 4 else pitch  # Whole pixels keep the grid even.
        origin = (area.centerx - ids.shape[1] * pitch // 2, area.centery - ids.shape[0] * pitch // 2)
        gap = 2 * math.ceil(pitch / 40) if pitch >= 10 else 0
        self._lay_tiles(ids, origin, (pitch, pitch), pitch - gap, scale)
        return origin, pitch

    def draw(self, surface: pygame.Surface, trail: Sequence[int], path: Sequence[int], slim: bool) -> None:
        states = [state for state, _ in groupby(trail) if state >= 0][-self.trail_length :]
        points = [self.tiles.centre(state) for state in states]
        side = self._side * (0.7 if slim else 1)
        line, radius = max(0.18 * side, 2.0), max(0.4 * side, self._least_radius)
        draw_trail(surface, points, line, self.jump)
        for state in path:
            mark(surface, "waypoint", self.tiles.centre(state), 0.75 * line)
        for kind, state in self.landmarks:
            mark(surface, kind, self.tiles.centre(state), radius * (1 if kind == "goal" else 0.65))
        if points:
            mark(surface, "agent", points[-1], 0.9 * radius)


class ChainView(GridView):
    """The chain wraps like text, so that right on the screen is always right along the chain."""

    title = "Chain"
    default_size = (720, 480)
    legend = (("agent", "agent"), ("start", "start"), ("decoy", "pays 0.001"), ("goal", "pays 1"))

    def __init__(self, env: RandomisedChain, frame: np.ndarray, area: pygame.Rect, scale: float) -> None:
        length, margin = env.length, 36 * scale
        self.subtitle = f"{length:,} states"
        self.landmarks = (("start", START), ("decoy", 0), ("goal", length - 1))
        spacing = 1.9 if length <= 200 else 1.2

        def pitch_for(columns: int) -> float:
            rows = math.ceil(length / columns)
            return min((area.width - margin) / columns, area.height / (spacing * rows), 60 * scale)

        columns = max((min(length, n) for n in (200, 125, 100, 50, 40, 25, 20, 10)), key=pitch_for)
        rows, pitch = math.ceil(length / columns), pitch_for(columns)
        pitch = math.floor(pitch) if pitch >= 4 else pitch
        drop = min(area.height / rows, 2.2 * pitch)
        drop = math.floor(drop) if drop >= 4 else drop
        left, top = area.centerx + (margin - columns * pitch) // 2, area.centery - rows * drop // 2
        ids = np.arange(rows * columns).reshape(rows, columns)
        side = pitch - 2 * round(0.11 * pitch)
        self._lay_tiles(np.where(ids < length, ids, -1), (left, top), (pitch, drop), side, scale)
        self.jump = 1.5 * pitch

        surface = surface_of(frame)
        for row in range(rows):
            first, last = (self.tiles.centre(min(state, length - 1)) for state in ids[row, [0, -1]])
            style.stroke(surface, style.RULE, first, last, max(pitch // 14, 1))
            if row + 1 < rows and drop > 1.6 * pitch:
                between, below = first[1] + drop / 2, first[1] + drop
                link = [last, (last[0], between), (first[0], between), (first[0], below)]
                pygame.draw.lines(surface, style.mix(style.BACKGROUND, style.RULE, 0.6), False, link)
            if row % math.ceil(16 * scale / drop) == 0:
                write(
                    surface,
                    str(row * columns),
                    11 * scale,
                    style.MUTED,
                    midright=(left - 5 * scale, first[1]),
                )
        self.tiles.paint(frame, np.tile(style.mix(style.FLOOR, style.RULE, 0.35), (length, 1)))

    @staticmethod
    def text_layout(env: RandomisedChain) -> tuple[np.ndarray, ...]:
        rows, columns = np.divmod(np.arange(env.length), TEXT_COLUMNS)
        return np.full((rows[-1] + 1, TEXT_COLUMNS), " "), rows, columns


class MazeView(GridView):
    title = "Maze"
    legend = (("agent", "agent"), ("start", "start"), ("goal", "goal"))

    def __init__(self, env: RandomMaze, frame: np.ndarray, area: pygame.Rect, scale: float) -> None:
        self.subtitle = f"{env.n_states:,} states, shortest path {env.shortest_path:,}"
        self.landmarks = (("start", env.start_id), ("goal", env.goal_id))
        ids = np.full(env.walls.shape, -1)
        ids[tuple(np.transpose(env.positions))] = np.arange(env.n_states)
        (left, top), pitch = self._lay_squares(ids, area, scale)
        self.tiles.paint(frame, np.tile(style.FLOOR, (env.n_states, 1)))

        # Shrinking the wall cells as one shape leaves slim, joined-up lines.
        inset = round(0.3 * pitch) if pitch >= 3 else 0
        padded = np.pad(env.walls, 1)

        def cells(axis: int, origin: float, shift: float) -> np.ndarray:
            position = (np.arange(frame.shape[axis]) + 0.5 + shift - origin) / pitch
            return np.clip(np.floor(position).astype(int) + 1, 0, padded.shape[axis] - 1)

        corners = [(down, across) for down in (-inset, inset) for across in (-inset, inset)]
        solid = np.all([padded[cells(0, top, dy)[:, None], cells(1, left, dx)] for dy, dx in corners], axis=0)
        frame[np.roll(solid, inset // 2, axis=0)] = style.RULE
        frame[solid] = style.WALL if pitch >= 10 else style.mix(style.RULE, style.WALL, 0.6)

    @staticmethod
    def text_layout(env: RandomMaze) -> tuple[np.ndarray, ...]:
        return np.where(env.walls, "#", " "), *np.transpose(env.positions)


class DeepSeaView(GridView):
    title = "DeepSea"
    legend = (("agent", "diver"), ("start", "start"), ("goal", "treasure"))
    SHALLOWS, DEPTHS = (38, 98, 142), (27, 38, 72)

    def __init__(self, env: DeepSea, frame: np.ndarray, area: pygame.Rect, scale: float) -> None:
        self.subtitle = f"size {env.size:,}, {env.n_states:,} states" + ", stochastic" * env.stochastic
        self.landmarks = (("start", 0), ("goal", env.n_states - 1))
        self.trail_length = env.size
        rows, columns = np.tril_indices(env.size)
        ids = np.full((env.size, env.size), -1)
        ids[rows, columns] = np.arange(env.n_states)
        (left, top), pitch = self._lay_squares(ids, area, scale)

        # Open water fills the half of the square that no dive can reach.
        side = round(env.size * pitch)
        water = np.linspace(style.mix(style.BACKGROUND, self.SHALLOWS, 0.2), style.BACKGROUND, side)
        frame[int(top) : int(top) + side, int(left) : int(left) + side] = water[:, None]
        self.tiles.paint(frame, np.linspace(self.SHALLOWS, self.DEPTHS, env.size)[rows])

    @staticmethod
    def text_layout(env: DeepSea) -> tuple[np.ndarray, ...]:
        return np.full((env.size, env.size), " "), *np.tril_indices(env.size)
