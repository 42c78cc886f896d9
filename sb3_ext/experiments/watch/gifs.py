"""Saving a film as a small GIF."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from gym_hardexplore.rendering import style
from sb3_ext.experiments.runs import folder as files
from sb3_ext.experiments.watch.replay import Film

WIDTH = 540
MAX_FRAMES = 300
HOLD_MILLISECONDS = 2_000


def write_gif(film: Film, path: Path) -> int:
    """Save one showing of the film, and return the number of pictures. A long one is sped up."""
    film.start()
    height, width, _ = film.frame().shape
    size = (WIDTH, round(WIDTH * height / width))
    # A first showing finds the length and the colours, so that full-colour frames are never all held.
    first, length = _picture(film, size), 0
    while not film.ended:
        film.advance()
        length += 1
    palette = _palette(first, _picture(film, size))
    stride = math.ceil(length / (MAX_FRAMES - 1))
    # With one palette and no dithering, a frame stores only what has changed.
    frames = [
        picture.quantize(palette=palette, dither=Image.Dither.NONE) for picture in _show(film, size, stride)
    ]
    durations = [10 * round(100 / film.fps)] * (len(frames) - 1) + [HOLD_MILLISECONDS]
    with files.replacing(path) as partial:
        frames[0].save(partial, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return len(frames)


def _palette(first: Image.Image, last: Image.Image) -> Image.Image:
    trail = np.linspace(style.FLOOR, style.AGENT, first.width).astype(np.uint8)  # neither may show much of it
    sample = Image.fromarray(np.vstack([np.asarray(first), np.asarray(last), trail[None]]))
    return sample.quantize(255, Image.Quantize.MAXCOVERAGE)


def _show(film: Film, size: tuple[int, int], stride: int) -> Iterator[Image.Image]:
    film.start()
    yield _picture(film, size)
    while not film.ended:
        for _ in range(stride):
            film.advance()
        yield _picture(film, size)


def _picture(film: Film, size: tuple[int, int]) -> Image.Image:
    picture = Image.fromarray(film.frame(size))
    picture.thumbnail(size)  # for an environment that draws itself
    return picture
