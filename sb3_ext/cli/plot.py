"""Remake the tables and plots of a sweep, or the pictures of a run."""

import argparse
from pathlib import Path

from gym_hardexplore.checks import check_choice
from sb3_ext.cli.printing import print_report, print_values
from sb3_ext.experiments.reports.intervals import BANDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a folder made by run or train")
    add("--band", metavar="|".join(BANDS), help="standard error, 95%% bootstrap interval or quartiles")
    add("--scaling", metavar="ARGUMENT", help="plot a metric against this environment argument, such as size")
    add("--metric", help="the scaling plot's metric (default: the experiment's first)")
    add("--reference", type=float, metavar="EXPONENT", help="a slope to draw on the scaling plot")


def run(args: argparse.Namespace) -> None:
    from sb3_ext.experiments.reports.heatmaps import draw_run
    from sb3_ext.experiments.reports.report import write_report
    from sb3_ext.experiments.runs.folder import CONFIG, MANIFEST, SUMMARY, read_json

    folder, band = args.folder, args.band and check_choice("band", args.band, BANDS)
    given = {"argument": args.scaling, "metric": args.metric, "reference": args.reference}
    scaling = {key: value for key, value in given.items() if value is not None}
    if (folder / MANIFEST).exists():
        print_report(write_report(folder, band, scaling))
    elif (folder / SUMMARY).exists():
        if band or scaling:
            raise ValueError(f"{folder} is one run; bands and scaling plots need a sweep")
        print_values(read_json(folder / SUMMARY))
        for path in draw_run(folder):
            print(f"Wrote {path}")
    elif (folder / CONFIG).exists():
        raise ValueError(f"the run in {folder} has not finished; see hardexplore train --resume")
    else:
        raise ValueError(f"{folder} holds no run or sweep: it has no {CONFIG} or {MANIFEST}")
