"""A grid of rounded tiles, one for each state."""

import numpy as np

from gym_hardexplore.rendering.style import Point


class Tiles:
    """Knows the pixels of each state, so that colouring any number of them is one array operation.

    ``ids`` is (rows, columns), with -1 where there is no state. ``origin`` is the top left corner,
    ``pitch`` the distance between centres and ``side`` a tile's extent, all as (x, y) in pixels.
    """

    def __init__(self, ids: np.ndarray, origin: Point, pitch: Point, side: Point, rounding: float) -> None:
        self.n_states = int(ids.max()) + 1
        rows, columns = np.nonzero(ids >= 0)
        self._centres = np.zeros((self.n_states, 2))
        self._centres[ids[rows, columns]] = origin + (np.stack([columns, rows], axis=1) + 0.5) * pitch

        xs, column, beyond_x = _axis(ids.shape[1], origin[0], pitch[0], side[0] / 2 - rounding)
        ys, row, beyond_y = _axis(ids.shape[0], origin[1], pitch[1], side[1] / 2 - rounding)
        self._box = (slice(ys[0], ys[-1] + 1), slice(xs[0], xs[-1] + 1))
        self._ids = ids[row[:, None], column]
        # Distance from a rounded rectangle gives how much of each pixel the tile covers.
        cover = np.clip(rounding + 0.5 - np.hypot(beyond_y[:, None], beyond_x), 0, 1) if rounding else 1.0
        self._cover = np.repeat((256 * cover * (self._ids >= 0)).astype(np.uint16)[..., None], 3, axis=2)

    def centre(self, state: int) -> Point:
        """The (x, y) of a state."""
        x, y = self._centres[state].tolist()
        return x, y

    def paint(self, frame: np.ndarray, colours: np.ndarray) -> None:
        """Give each tile its row of ``colours``, which is (n_states, 3)."""
        paint = colours.astype(np.uint16).take(self._ids, axis=0)
        frame[self._box] = (paint * self._cover + frame[self._box] * (256 - self._cover)) >> 8


def _axis(count: int, origin: float, pitch: float, core: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one axis: the pixels, each one's cell, and its distance outside that cell's core."""
    first = round(origin)
    pixels = np.arange(first, max(round(origin + count * pitch), first + 1))
    position = (pixels + 0.5 - origin) / pitch
    cells = np.clip(position.astype(int), 0, count - 1)
    return pixels, cells, np.maximum(np.abs(position - cells - 0.5) * pitch - core, 0)
