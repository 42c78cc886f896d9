"""Pictures of the environments. Importing this package loads pygame; only `Window` needs a display."""

from gym_hardexplore.rendering.frame import can_draw, draw
from gym_hardexplore.rendering.overlay import Overlay
from gym_hardexplore.rendering.text import draw_text
from gym_hardexplore.rendering.window import Window

__all__ = ["Overlay", "Window", "can_draw", "draw", "draw_text"]
