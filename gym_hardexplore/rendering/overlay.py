"""A number for each state, its colours and its legend."""

from dataclasses import dataclass

import matplotlib
import numpy as np
import numpy.typing as npt
import pygame

from gym_hardexplore.checks import check_number, check_positive
from gym_hardexplore.rendering.style import FLOOR, MUTED, RULE, before_lightening, surface_of, write

# Viridis without its darkest end, which would pass for a state that has no value.
COLOURS = matplotlib.colormaps["viridis"](np.linspace(0.2, 1.0, 256), bytes=True)[:, :3]


@dataclass(frozen=True, eq=False)
class Overlay:
    """Values to show on an environment's own geometry, with a colour bar.

    ``values`` has an entry for each state id (for the swing-up, each cell of its `PhaseGrid`). An entry
    that is not finite stays blank, and the legend calls it ``missing``. With ``log``, which suits counts,
    so does an entry of 0 or less. ``limits`` fixes the colour bar's ends; by default it spans the values.
    """

    values: npt.ArrayLike
    title: str
    log: bool = False
    limits: tuple[float, float] | None = None
    missing: str = "unvisited"

    def __post_init__(self) -> None:
        if self.limits is not None:
            check = check_positive if self.log else check_number
            low, high = (check("each of limits", limit) for limit in self.limits)
            if low >= high:
                raise ValueError(f"limits must be (low, high) with low below high, got {self.limits!r}")


class ColourScale:
    """An overlay's colour for each of ``n_states``, and the legend that explains them."""

    def __init__(self, overlay: Overlay, n_states: int, light: bool = False) -> None:
        # On white, darker is more.
        self._palette = before_lightening(COLOURS[::-1]) if light else COLOURS
        values = np.asarray(overlay.values, float)
        if values.shape != (n_states,):
            raise ValueError(
                f"the overlay needs one value for each of {n_states} states, got shape {values.shape}"
            )
        known = np.isfinite(values) & (values > 0 if overlay.log else True)
        shown = values[known]
        self._overlay, self._complete = overlay, bool(known.all())
        self._limits = overlay.limits or ((shown.min(), shown.max()) if shown.size else None)
        self.colours = np.tile(np.array(FLOOR, np.uint8), (n_states, 1))
        if self._limits is not None:
            (low, high), shown = (
                (np.log(self._limits), np.log(shown)) if overlay.log else (self._limits, shown)
            )
            shares = (shown - low) / (high - low) if high > low else np.zeros(len(shown))
            self.colours[known] = self._palette[np.rint(255 * np.clip(shares, 0, 1)).astype(int)]

    def draw_legend(self, surface: pygame.Surface, area: pygame.Rect, scale: float) -> None:
        """Draw the title, the colour bar with its ends and, if any state is blank, a swatch for that."""
        overlay, size, gap, y = self._overlay, 13 * scale, 8 * scale, area.centery
        right: float = area.right
        if not self._complete:
            label = write(surface, overlay.missing, size, MUTED, room=area.width / 5, midright=(right, y))
            swatch = pygame.Rect(label.left - gap - size, y - size / 2, size, size)
            pygame.draw.rect(surface, FLOOR, swatch, border_radius=2)
            pygame.draw.rect(surface, RULE, swatch, 1, border_radius=2)
            right = swatch.left - 3 * gap
        if self._limits is not None:
            low, high = self._limits
            right = write(surface, _number(high), size, midright=(right, y)).left - gap
            shares = np.linspace(0, 255 if high > low else 0, round(area.width / 4)).astype(int)
            bar = surface_of(np.tile(self._palette[shares], (round(11 * scale), 1, 1)))
            right = surface.blit(bar, bar.get_rect(midright=(right, y))).left - gap
            right = write(surface, _number(low), size, midright=(right, y)).left - 2 * gap
        title = write(surface, overlay.title, size, bold=True, room=right - area.left, midleft=(area.left, y))
        if overlay.log:
            left = title.right + gap
            write(surface, "log scale", size, MUTED, room=right - left, midleft=(left, y))


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
