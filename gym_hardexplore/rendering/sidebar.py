"""The panel beside a game: its status, its keys and the agent's own observation."""

import math
from collections.abc import Sequence

import numpy as np
import pygame

from gym_hardexplore.rendering import style
from gym_hardexplore.rendering.style import surface_of, write

WIDTH = 280


def width_in(size: tuple[int, int]) -> int:
    """The panel's width in a window of (width, height), or 0 if it would leave the game too little."""
    width, height = size
    panel = round(min(WIDTH * max(height / 720, 1), width / 3))
    return panel if width - panel >= style.MIN_SIZE[0] else 0


def draw_sidebar(
    size: tuple[int, int],
    status: Sequence[str],
    keys: Sequence[tuple[str, str, bool]],
    observation: np.ndarray | None,
    names: Sequence[str] = (),
) -> np.ndarray:
    """Draw the panel. ``keys`` holds (key, meaning, switched on); ``names`` label a vector's entries."""
    frame = style.blank(size, style.PANEL)
    frame[:, 0] = style.RULE
    surface, scale = surface_of(frame), min(size[0] / WIDTH, size[1] / 680)
    left, room, y = 20 * scale, size[0] - 36 * scale, 26 * scale
    for index, line in enumerate(status):
        colour = style.MUTED if index else style.INK
        write(surface, line, 14 * scale, colour, bold=index == 0, room=room, midleft=(left, y))
        y += 23 * scale
    y += 16 * scale
    for key, meaning, on in keys:
        cap = pygame.Rect(left, y - 11 * scale, 62 * scale, 23 * scale)
        pygame.draw.rect(surface, style.AGENT if on else style.RULE, cap, border_radius=round(5 * scale))
        write(surface, key, 12 * scale, style.BACKGROUND if on else style.INK, bold=True, center=cap.center)
        write(surface, meaning, 13 * scale, room=room - 74 * scale, midleft=(left + 74 * scale, y))
        y += 31 * scale
    if observation is not None:
        write(surface, "What the agent sees", 14 * scale, bold=True, midleft=(left, y + 10 * scale))
        kind = f"{observation.dtype}, shape {observation.shape}"
        write(surface, kind, 12 * scale, style.MUTED, room=room, midleft=(left, y + 31 * scale))
        area = pygame.Rect(left, y + 48 * scale, size[0] - 2 * left, max(size[1] - y - 64 * scale, 1))
        if names:
            _list_values(surface, area, observation, names, scale)
        else:
            _show_image(surface, area, observation)
    return frame


def _list_values(
    surface: pygame.Surface, area: pygame.Rect, values: np.ndarray, names: Sequence[str], scale: float
) -> None:
    for index, (name, value) in enumerate(zip(names, values.tolist(), strict=True)):
        y = area.top + 22 * scale * index
        write(surface, name, 13 * scale, style.MUTED, topleft=(area.left, y))
        write(surface, f"{value:+.3f}", 13 * scale, topright=(area.right, y))


def _show_image(surface: pygame.Surface, area: pygame.Rect, observation: np.ndarray) -> None:
    grey = observation if observation.dtype == np.uint8 else np.rint(255 * observation).astype(np.uint8)
    pixels = np.repeat(grey[..., None], 3, axis=-1)
    if observation.ndim == 1:
        columns = math.ceil(math.sqrt(len(pixels)))
        padding = np.tile(np.array(style.PANEL, np.uint8), (-len(pixels) % columns, 1))
        pixels = np.concatenate([pixels, padding]).reshape(-1, columns, 3)
    image = surface_of(pixels.reshape(pixels.shape[-3:]))
    place = image.get_rect().fit(area)
    place.top = area.top
    surface.blit(pygame.transform.scale(image, place.size), place)
    pygame.draw.rect(surface, style.RULE, place.inflate(2, 2), 1)
