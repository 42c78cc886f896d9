"""A resizable window that shows frames and reports keys."""

import os
import sys
from typing import ClassVar, Self
from weakref import WeakSet

import numpy as np
import pygame

from gym_hardexplore.rendering.style import BACKGROUND, MAX_SIDE, MIN_SIZE, surface_of

NO_DISPLAY = "no display to open a window on; use a desktop or ssh -X"


class Window:
    """A window of its own: any number may be open, and closing one leaves the rest alone.

    Call `poll` often, and draw at `size` for a sharp picture. Once the user or `close` has closed it,
    ``closed`` is true and the methods do nothing. With no display, opening one raises ``OSError``.
    ``held`` has the names of the keys that are down. It works in a ``with`` block.
    """

    _open: ClassVar[WeakSet["Window"]] = WeakSet()
    _destroyed: ClassVar[list[pygame.Window]] = []

    def __init__(self, title: str, size: tuple[int, int] = (720, 720)) -> None:
        self.closed = False
        self.held: set[str] = set()  # the names of the keys that are down
        self._title, self._size = title, size
        self._pressed: list[str] = []
        self._frame: np.ndarray | None = None
        self._clock = pygame.time.Clock()
        self._create()
        self._open.add(self)

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) that a frame should have to fill the window."""
        if self._alive():
            self._size = self._window.size
        width, height = self._size
        return min(max(width, MIN_SIZE[0]), MAX_SIDE), min(max(height, MIN_SIZE[1]), MAX_SIDE)

    def poll(self) -> list[str]:
        """Handle events, and return the keys pressed since the last call, by name: "left", "q", "space"."""
        if self.closed:
            return []
        self._revive()
        # pygame has one queue for all windows, so whoever reads it delivers the others' events too.
        for event in pygame.event.get():
            source = getattr(event, "window", None)
            for window in list(self._open):
                if (
                    event.type == pygame.QUIT
                    or source is window._window
                    or (source is None and window is self)
                ):
                    window._receive(event)
        pressed, self._pressed = self._pressed, []
        return pressed

    def show(self, frame: np.ndarray, fps: float = 0) -> None:
        """Show a (height, width, 3) uint8 frame, scaled to fit. ``fps`` waits so as to keep to that rate."""
        if self.closed:
            return
        self._revive()
        self._frame = frame
        screen, image = self._window.get_surface(), surface_of(np.ascontiguousarray(frame, np.uint8))
        place = image.get_rect().fit(screen.get_rect())
        if place.size != image.get_size():
            image = pygame.transform.smoothscale(image, place.size)
        screen.fill(BACKGROUND)
        screen.blit(image, place)
        self._window.flip()
        self._clock.tick(fps)

    def close(self) -> None:
        """Close this window. pygame itself stays up, as others may be using it."""
        if self._alive():
            self._window.destroy()
        elif not self.closed:
            self._destroyed.append(self._window)
        self.closed = True
        self._open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _create(self) -> None:
        _start_display()
        self._window = pygame.Window(self._title, self._size, resizable=True)
        self._window.minimum_size = MIN_SIZE
        self._id = self._window.id

    def _revive(self) -> None:
        if not self._alive():
            # Freeing the old handle could destroy whichever window has since taken its address.
            self._destroyed.append(self._window)
            self._create()

    def _alive(self) -> bool:
        # Gymnasium's own environments call pygame.quit() on closing, which destroys every window.
        if self.closed or not pygame.display.get_init():
            return False
        try:
            return self._window.id == self._id and self._window.title == self._title
        except pygame.error:
            return False

    def _receive(self, event: pygame.event.Event) -> None:
        if event.type in (pygame.QUIT, pygame.WINDOWCLOSE):
            self.close()
        elif event.type == pygame.KEYDOWN:
            self._pressed.append(pygame.key.name(event.key))
            self.held.add(self._pressed[-1])
        elif event.type == pygame.KEYUP:
            self.held.discard(pygame.key.name(event.key))
        elif event.type == pygame.WINDOWFOCUSLOST:
            self.held.clear()
        elif event.type == pygame.WINDOWEXPOSED and self._frame is not None:
            self.show(self._frame)


def _start_display() -> None:
    chosen = bool(os.environ.get("SDL_VIDEODRIVER"))
    if sys.platform == "linux" and not (
        chosen or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    ):
        raise OSError(NO_DISPLAY)
    # SDL would otherwise turn `kill` into a closed window, and leave a training run going.
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    try:
        pygame.display.init()
    except pygame.error as error:
        raise OSError(f"{NO_DISPLAY} ({error})") from None
    if not chosen and pygame.display.get_driver() in ("offscreen", "dummy"):
        raise OSError(NO_DISPLAY)
