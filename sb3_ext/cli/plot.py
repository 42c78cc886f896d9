"""Remake the tables and plots of a sweep, or the pictures of a run."""

import argparse
from pathlib import Path

from gym_hardexplore.checks import check_choice
from sb3_ext.cli.printing import print_report, print_values
from sb3_ext.experiments.reports.intervals import BANDS

_LOOK = ("size", "font_size", "title", "columns", "captions", "short_legends", "light")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a folder made by run or train")
    add("--band", metavar="|".join(BANDS), help="standard error, 95%% bootstrap interval or quartiles")
    add("--scaling", metavar="ARGUMENT", help="plot a metric against this environment argument, such as size")
    add("--metric", help="the scaling plot's metric (default: the experiment's first)")
    add("--reference", type=float, metavar="EXPONENT", help="a slope to draw on the scaling plot")
    add = parser.add_argument_group(
        "how figures look (default: as the experiment's figures table says)"
    ).add_argument
    add("--size", type=float, nargs=2, metavar=("WIDTH", "HEIGHT"), help="of each figure, in inches")
    add("--font-size", type=float, metavar="POINTS", help="default 10")
    add("--title", metavar="TEXT", help='in place of the experiment\'s; "" for none')
    add("--columns", type=int, metavar="N", help="panels in a row (default 3)")
    add("--name", action="append", nargs=2, metavar=("LABEL", "NAME"), help="rename an agent or environment")
    switch = argparse.BooleanOptionalAction
    add("--captions", action=switch, help="say above each panel what its lines and bands are")
    add("--short-legends", action=switch, help="leave tuned settings out of the agents' labels")
    add("--light", action=switch, help="draw heatmaps on white")


def run(args: argparse.Namespace) -> None:
    from sb3_ext.experiments.reports.heatmaps import draw_run
    from sb3_ext.experiments.reports.report import write_report
    from sb3_ext.experiments.runs.folder import CONFIG, MANIFEST, SUMMARY, read_json

    folder, band = args.folder, args.band and check_choice("band", args.band, BANDS)
    given = {"argument": args.scaling, "metric": args.metric, "reference": args.reference}
    scaling = {key: value for key, value in given.items() if value is not None}
    given = {name: getattr(args, name) for name in _LOOK} | {"names": args.name and dict(args.name)}
    figures = {key: value for key, value in given.items() if value is not None}
    if (folder / MANIFEST).exists():
        print_report(write_report(folder, band, scaling, figures=figures))
    elif (folder / SUMMARY).exists():
        if band or scaling or figures:
            raise ValueError(
                f"{folder} is one run; bands, scaling plots and the figures' options need a sweep"
            )
        print_values(read_json(folder / SUMMARY))
        for path in draw_run(folder):
            print(f"Wrote {path}")
    elif (folder / CONFIG).exists():
        raise ValueError(f"the run in {folder} has not finished; see hardexplore train --resume")
    else:
        raise ValueError(f"{folder} holds no run or sweep: it has no {CONFIG} or {MANIFEST}")
