"""Finished runs in one small file, so that others can compare with them without training them.

Each line is a run as JSON: its names in the sweep, its ``config.json`` and ``summary.json``, and its
evaluations. Models and the other logs are left out.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_ext.experiments.reports.metrics import RunData
from sb3_ext.experiments.runs import folder as files
from sb3_ext.storage.formats import check_format
from sb3_ext.storage.runs import STORED_RUN_FORMAT, upgrade_config

MAX_FILE_BYTES = 200_000_000

Names = tuple[str, str, str, int]  # environment, agent, tuned setting, seed


@dataclass(frozen=True)
class StoredRun:
    environment: str
    agent: str
    setting: str
    seed: int
    config: dict[str, Any]
    summary: dict[str, Any]
    evaluations: list[list[float]]

    @classmethod
    def of(cls, names: Names, folder: Path) -> "StoredRun":
        run = RunData(folder)
        rows = run.evaluations.to_numpy().tolist() if run.config["run"].get("eval_every") else []
        summary = {name: value for name, value in run.summary.items() if name != "stored_in"}
        return cls(*names, run.config, summary, [[int(step), value, int(n)] for step, value, n in rows])

    @property
    def names(self) -> Names:
        return self.environment, self.agent, self.setting, self.seed

    def check(self) -> None:
        """Refuse what would otherwise fail far from its line."""
        tables = [self.summary, *map(self.config.get, ("run", "settings", "versions"))]
        if not all(isinstance(table, dict) for table in tables) or "steps" not in self.summary:
            raise ValueError("its config or summary is incomplete")
        rows = np.array(self.evaluations, float).shape[1:]
        if rows != ((len(files.EVALUATION_COLUMNS),) if self.config["run"].get("eval_every") else ()):
            raise ValueError("its evaluations are incomplete")

    def data(self, folder: Path) -> RunData:
        """As if it had been unpacked there."""
        run = RunData(folder, self.summary)
        run.config = self.config
        run.evaluations = pd.DataFrame(self.evaluations, columns=list(files.EVALUATION_COLUMNS))
        return run

    def unpack(self, folder: Path, source: Path) -> None:
        """Write it as a finished run's folder, whose summary says where it came from."""
        with files.locked(folder):
            files.write_json(folder / files.CONFIG, self.config)
            if self.evaluations:
                files.write_csv(folder / files.EVALUATIONS, files.EVALUATION_COLUMNS, self.evaluations)
            files.write_json(folder / files.SUMMARY, self.summary | {"stored_in": source.name})


def read_stored(path: Path) -> dict[Names, StoredRun]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    runs: dict[Names, StoredRun] = {}
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            check_format("it", fields.pop("format"), STORED_RUN_FORMAT)
            run = StoredRun(**fields)
            run.check()
            upgrade_config(run.config)
            if runs.setdefault(run.names, run) != run:
                raise ValueError("an earlier line has other results for the same run")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{path}, line {number:,}, cannot be read as a stored run: {error}") from None
    return runs


def store(path: Path, runs: Iterable[StoredRun]) -> int:
    """Add runs to a file, in place of any of the same names. Return how many it then holds."""
    held = (read_stored(path) if path.exists() else {}) | {run.names: run for run in runs}
    lines = (
        json.dumps({"format": STORED_RUN_FORMAT, **asdict(held[names])}) + "\n" for names in sorted(held)
    )
    with files.replacing(path) as partial:
        partial.write_text("".join(lines), encoding="utf-8")
    return len(held)
