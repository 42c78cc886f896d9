"""The font for a piece of text: DejaVu Sans, or an installed one if that lacks some of its letters."""

import unicodedata
import warnings
from functools import cache, lru_cache
from pathlib import Path

import matplotlib


def font_file(text: str, bold: bool = False) -> Path:
    """A font that has all of ``text``, if there is one. Otherwise it warns."""
    usual = Path(matplotlib.get_data_path(), "fonts", "ttf", f"DejaVuSans{'-Bold' * bold}.ttf")
    return usual if text.isascii() else _covering(text, usual)


@lru_cache(maxsize=1024)
def _covering(text: str, usual: Path) -> Path:
    from matplotlib.font_manager import findSystemFonts

    letters = {ord(letter) for letter in text if unicodedata.category(letter) not in ("Cc", "Cf")}
    if letters <= _letters_of(usual):
        return usual
    # Regular weights have the shortest names.
    for path in map(Path, sorted(findSystemFonts(), key=lambda name: (len(Path(name).name), name))):
        if letters <= _letters_of(path):
            return path
    warnings.warn(f"no installed font has every letter of {text!r}; some are drawn as boxes", stacklevel=1)
    return usual


@cache
def _letters_of(path: Path) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(str(path))
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable else ())
