"""Remake the tables and plots of a sweep, or the pictures of a run."""

import argparse
from pathlib import Path

from sb3_ext.cli.printing import print_report, print_values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder made by run or train")


def run(args: argparse.Namespace) -> None:
    from sb3_ext.experiments.folder import CONFIG, SUMMARY, read_json
    from sb3_ext.experiments.heatmaps import plot_visits
    from sb3_ext.experiments.plots import plot_run
    from sb3_ext.experiments.report import MANIFEST, write_report

    folder = args.folder
    if (folder / MANIFEST).exists():
        print_report(write_report(folder))
    elif (folder / SUMMARY).exists():
        print_values(read_json(folder / SUMMARY))
        for path in filter(None, (plot_run(folder), plot_visits(folder))):
            print(f"Wrote {path}")
    elif (folder / CONFIG).exists():
        raise ValueError(f"the run in {folder} has not finished; see hardexplore train --resume")
    else:
        raise ValueError(f"{folder} holds no run or sweep: it has no {CONFIG} or {MANIFEST}")
