"""The windows of ``hardexplore watch`` and ``hardexplore train --render``."""

import time

import numpy as np

from gym_hardexplore.geometry import VisitMap
from gym_hardexplore.rendering import Window, sidebar
from sb3_ext.experiments.watch.replay import Film, PolicyFilm

_QUIT = {"q", "escape"}
_OVERLAY_KEYS = {
    "0": ("none", "no overlay"),
    "1": ("visits", "training visits"),
    "2": ("value", "value"),
    "3": ("bonus", "bonus"),
    "4": ("spread", "ensemble spread"),
    "5": ("novelty", "value of novelty"),
}
_HOLD_SECONDS = 1.5
_POLL_SECONDS = 0.01
_DRAWING_SHARE = 0.05


class Projector:
    """What each key does to a film, and what is on screen. It needs no window."""

    def __init__(self, film: Film) -> None:
        self.film, self.paused, self._help, self._episode = film, False, True, 0
        self._keys = {key: entry for key, entry in _OVERLAY_KEYS.items() if entry[0] in film.overlays}

    def press(self, key: str) -> None:
        """Act on a key press. A key with no meaning does nothing."""
        key = key.strip("[]")  # the keypad's 1 is "[1]"
        if key in self._keys:
            self.film.overlay = self._keys[key][0]
        elif key == "space":
            self.paused = not self.paused
        elif key == "right":
            self.paused = True
            self.advance()
        elif key == "r":
            self._restart()
        elif key == "h":
            self._help = not self._help

    def advance(self) -> None:
        """Go to the next picture, which after the last is a new episode's first."""
        if self.film.ended:
            self._restart()
        else:
            self.film.advance()

    def frame(self, size: tuple[int, int]) -> np.ndarray:
        """The whole screen, at (width, height) unless the environment draws itself."""
        film, (width, height) = self.film, size
        panel = sidebar.width_in(size)
        if not (self._help and panel):
            return film.frame(size)
        status = [film.title, "Paused" if self.paused else "Playing"]
        if isinstance(film, PolicyFilm):
            status += [f"Greedy episode {self._episode + 1:,}", f"Return {film.player.episode_return:.6g}"]
        keys = [(key, text, name == film.overlay) for key, (name, text) in self._keys.items()]
        keys = keys if len(keys) > 1 else []
        keys += [("Space", "pause", self.paused), ("→", "step", False), ("R", "restart", False)]
        keys += [("H", "this help", True), ("Q", "quit", False)]
        board = film.frame((width - panel, height))
        return np.hstack([board, sidebar.draw_sidebar((panel, len(board)), status, keys, None)])

    def _restart(self) -> None:
        self._episode += 1
        self.film.start(self._episode)


def show_film(film: Film) -> None:
    """Show the film over and over, until Q, Escape or closing the window."""
    projector = Projector(film)
    with Window(f"hardexplore: {film.title}", (720 + sidebar.WIDTH, 720)) as window:
        shown_size, due = None, time.monotonic() + 1 / film.fps
        while not (_QUIT.intersection(keys := window.poll()) or window.closed):
            for key in keys:
                projector.press(key)
            now = time.monotonic()
            moves = now >= due and not projector.paused
            if moves:
                projector.advance()
                # Counted from when this picture was due, so that drawing does not slow the film.
                due = max(due + (_HOLD_SECONDS if film.ended else 1 / film.fps), now)
            if keys or moves or window.size != shown_size:
                shown_size = window.size
                window.show(projector.frame(shown_size))
            else:
                time.sleep(_POLL_SECONDS)


class TrainingWindow(Window):
    """Shows a run's visits as they grow. Closing it ends the drawing, and not the run."""

    def __init__(self, agent: str) -> None:
        super().__init__(f"hardexplore: training {agent}")
        self._agent, self._due = agent, 0.0

    def update(self, visits: VisitMap | None, steps: int) -> None:
        """Redraw, unless that would take over a twentieth of the run's time."""
        if _QUIT.intersection(self.poll()):
            self.close()
        started = time.monotonic()
        if not self.closed and visits is not None and started >= self._due:
            self.show(visits.heatmap(self.size, f"{self._agent}, step {steps:,}: {visits.coverage()}"))
            self._due = started + (time.monotonic() - started) / _DRAWING_SHARE
