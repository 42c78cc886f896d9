"""Checkpoints: a model, its replay buffer and the run's records, saved as one set.

A set is written under a temporary name and renamed to ``checkpoint-<steps>``, and only then is the
previous one removed. So a kill at any moment leaves a whole set.
"""

import json
import pickle
import shutil
import zipfile
from pathlib import Path
from typing import Any

from sb3_ext.experiments.runs.agents import bonus_wrapper, vectorised
from sb3_ext.experiments.runs.folder import BONUS, MODEL, naming_failed_write, sync
from sb3_ext.storage.runs import upgrade_records
from sb3_ext.wrappers import IntrinsicRewardWrapper

_BUFFER = "buffer.pkl"
_RECORDS = "records.pkl"
_FILES = {MODEL, BONUS, _BUFFER, _RECORDS}


def latest(folder: Path) -> Path | None:
    """The newest checkpoint in a run folder. A user's copy of one, under any other name, is not one."""
    named = {path: path.name.partition("-")[2] for path in folder.glob("checkpoint-*")}
    steps = {path: int(text) for path, text in named.items() if text.isdecimal() and text == str(int(text))}
    newest_first = sorted(steps, key=steps.__getitem__, reverse=True)
    return next((path for path in newest_first if _was_saved_at(path, steps[path])), None)


def _was_saved_at(checkpoint: Path, steps: int) -> bool:
    try:
        with zipfile.ZipFile(checkpoint / MODEL) as archive:
            return json.loads(archive.read("data"))["num_timesteps"] == steps
    except (OSError, KeyError, zipfile.BadZipFile):
        return (checkpoint / _RECORDS).exists()  # a damaged one, which loading will name


def save(folder: Path, model: Any, records: dict[str, Any]) -> None:
    """Make the model's present state the folder's checkpoint, in place of the one before."""
    target, previous = folder / f"checkpoint-{model.num_timesteps}", latest(folder)
    if target == previous:
        return
    partial = _fresh_partial(folder)
    try:
        with naming_failed_write(target):
            partial.mkdir()
            model.save(partial / MODEL)
            if wrapper := bonus_wrapper(model):
                wrapper.save(partial / BONUS)
            if getattr(model, "replay_buffer", None) is not None:
                model.save_replay_buffer(partial / _BUFFER)
            with (partial / _RECORDS).open("wb") as file:
                pickle.dump(records, file)
            for path in partial.iterdir():
                sync(path)
            partial.rename(target)
    finally:
        _fresh_partial(folder)
    _delete(previous)


def load_records(checkpoint: Path) -> dict[str, Any]:
    """The records that were given to ``save``."""
    try:
        records = pickle.loads((checkpoint / _RECORDS).read_bytes())
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{checkpoint / _RECORDS} is damaged or cut short: {error}") from None
    upgrade_records(records)
    return records


def load_model(checkpoint: Path, agent_class: Any, env: Any, device: str = "auto") -> Any:
    """The model, with its replay buffer and its bonus's wrapper if it has them."""
    if (checkpoint / BONUS).exists():
        env = IntrinsicRewardWrapper.load(checkpoint / BONUS, vectorised(env), device=device)
    model = agent_class.load(checkpoint / MODEL, env=env, device=device)
    if getattr(model, "replay_buffer", None) is not None:
        model.load_replay_buffer(checkpoint / _BUFFER)
    return model


def remove(folder: Path) -> None:
    """Delete the folder's checkpoint."""
    _delete(latest(folder))
    _fresh_partial(folder)


def _delete(checkpoint: Path | None) -> None:
    if checkpoint is None or checkpoint.is_symlink():
        return
    if {path.name for path in checkpoint.iterdir()} <= _FILES:
        checkpoint.rename(_fresh_partial(checkpoint.parent))  # first, so that half of one is never loaded
        _fresh_partial(checkpoint.parent)
        return
    for name in _FILES:  # a user has put something of their own beside these
        (checkpoint / name).unlink(missing_ok=True)


def _fresh_partial(folder: Path) -> Path:
    partial = folder / ".partial-checkpoint"
    shutil.rmtree(partial, ignore_errors=True)
    return partial
