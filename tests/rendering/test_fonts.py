from pathlib import Path

import matplotlib
import pytest

from gym_hardexplore.rendering import fonts

FOLDER = Path(matplotlib.get_data_path(), "fonts", "ttf")


@pytest.fixture(autouse=True)
def installed(monkeypatch, tmp_path):
    (tmp_path / "a.ttf").write_text("damaged")
    paths = [str(tmp_path / "a.ttf"), str(FOLDER / "cmr10.ttf"), str(FOLDER / "STIXGeneral.ttf")]
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: paths)
    fonts._covering.cache_clear()


def test_an_installed_font_stands_in_for_missing_letters():
    assert fonts.font_file("é β").name == "DejaVuSans.ttf"
    assert fonts.font_file("a \N{HIRAGANA LETTER NO}").name == "STIXGeneral.ttf"


def test_letters_that_no_font_has_give_a_warning():
    with pytest.warns(UserWarning, match="no installed font has every letter of '探索'"):
        assert fonts.font_file("探索", bold=True).name == "DejaVuSans-Bold.ttf"
