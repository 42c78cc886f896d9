"""Watch a trained agent, or replay its exploration, in a window or as a GIF."""

import argparse
from contextlib import closing
from pathlib import Path

from gym_hardexplore.checks import check_choice

OVERLAYS = ("none", "visits", "value", "bonus", "spread", "novelty")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a run folder")
    add("--gif", type=Path, metavar="FILE", help="write a GIF, and open no window")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--overlay", metavar="NAME", help=f"{', '.join(OVERLAYS)} (default visits)")
    shown.add_argument(
        "--replay-training", action="store_true", help="show the states in the order that training found them"
    )


def run(args: argparse.Namespace) -> None:
    from sb3_ext.experiments.runs.folder import MANIFEST
    from sb3_ext.experiments.watch.gifs import write_gif
    from sb3_ext.experiments.watch.replay import GrowthFilm, PolicyFilm
    from sb3_ext.experiments.watch.windows import show_film

    folder, gif = args.folder, args.gif
    if args.overlay is not None:
        check_choice("overlay", args.overlay, OVERLAYS)
    if (folder / MANIFEST).exists():
        raise ValueError(f"{folder} is a sweep; give one of its runs, whose folders its results.csv lists")
    # The suffix keeps a slip from overwriting some other kind of file.
    if gif is not None and (gif.suffix.lower() != ".gif" or gif.is_dir()):
        raise ValueError(f"--gif needs a file name that ends in .gif, got {gif}")
    with closing(GrowthFilm(folder) if args.replay_training else PolicyFilm(folder, args.overlay)) as film:
        if gif is None:
            try:
                show_film(film)
            except OSError as error:
                raise OSError(f"{error}, or write a GIF with --gif FILE") from None
        else:
            gif.parent.mkdir(parents=True, exist_ok=True)
            frames = write_gif(film, gif)
            print(f"Wrote {gif}: {frames:,} frames, {gif.stat().st_size / 1e3:,.0f} kB")
