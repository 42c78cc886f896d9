"""Checkpoints: a model, its replay buffer and the run's records, saved as one set.

A set is written under a temporary name and renamed to ``checkpoint-<steps>``, and only then is the
previous one removed. So a kill at any moment leaves a whole set.
"""

import pickle
import shutil
from pathlib import Path
from typing import Any

from sb3_ext.experiments.folder import MODEL, sync

_BUFFER = "buffer.pkl"
_RECORDS = "records.pkl"


def latest(folder: Path) -> Path | None:
    """The newest checkpoint in a run folder."""
    found = [path for path in folder.glob("checkpoint-*") if path.name.partition("-")[2].isdecimal()]
    return max(found, key=lambda path: int(path.name.partition("-")[2]), default=None)


def save(folder: Path, model: Any, records: dict[str, Any]) -> None:
    """Make the model's present state the folder's checkpoint."""
    target, previous = folder / f"checkpoint-{model.num_timesteps}", latest(folder)
    if target == previous:
        return
    partial = _fresh_partial(folder)
    partial.mkdir()
    try:
        model.save(partial / MODEL)
        if getattr(model, "replay_buffer", None) is not None:
            model.save_replay_buffer(partial / _BUFFER)
        with (partial / _RECORDS).open("wb") as file:
            pickle.dump(records, file)
        for path in partial.iterdir():
            sync(path)
        partial.rename(target)
    finally:
        _fresh_partial(folder)
    remove(folder, keep=target)


def load_records(checkpoint: Path) -> dict[str, Any]:
    """The records that were given to ``save``."""
    try:
        return pickle.loads((checkpoint / _RECORDS).read_bytes())
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{checkpoint / _RECORDS} is damaged or cut short: {error}") from None


def load_model(checkpoint: Path, agent_class: Any, env: Any, device: str = "auto") -> Any:
    """The model, with its replay buffer if it has one."""
    model = agent_class.load(checkpoint / MODEL, env=env, device=device)
    if getattr(model, "replay_buffer", None) is not None:
        model.load_replay_buffer(checkpoint / _BUFFER)
    return model


def remove(folder: Path, keep: Path | None = None) -> None:
    """Delete the folder's checkpoints, renaming each first so that half of one is never loaded."""
    for path in list(folder.glob("checkpoint-*")):
        if path != keep and (path / _RECORDS).exists():
            path.rename(_fresh_partial(folder))
    _fresh_partial(folder)


def _fresh_partial(folder: Path) -> Path:
    partial = folder / ".partial-checkpoint"
    shutil.rmtree(partial, ignore_errors=True)
    return partial
