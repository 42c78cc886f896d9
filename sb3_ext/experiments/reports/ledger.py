"""Which tables and plots in a sweep's folder are the program's own, so that it touches no others.

A file is its own while its digest is the one that was noted on writing it.
"""

import hashlib
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

from sb3_ext.experiments.runs import folder as files

LEDGER = ".written.json"


def publish(out: Path, drafts: Sequence[Path], remove_stale: bool) -> list[Path]:
    """Move ``drafts`` into ``out``. A user's file of the same name, or one that they changed, is renamed.

    :param remove_stale: delete the own files that no draft replaces
    """
    own = files.read_json(out / LEDGER)["digests"] if (out / LEDGER).exists() else {}
    paths = [out / draft.name for draft in drafts]
    try:
        for draft, path in zip(drafts, paths, strict=True):
            digest = _digest(draft)
            with files.naming_failed_write(path):
                if path.exists() and _digest(path) not in (own.get(path.name), digest):
                    _set_aside(path)
                draft.replace(path)
            own[path.name] = digest
        for path in {path for path in out.iterdir() if remove_stale and path.name in own} - set(paths):
            if own.pop(path.name) == _digest(path):
                path.unlink()
    finally:
        files.write_json(out / LEDGER, {"digests": own})
    return paths


def _set_aside(path: Path) -> None:
    names = (path.with_stem(f"{path.stem}-yours-{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    warnings.warn(f"{path} was not as hardexplore left it, so it is kept as {kept.name}", stacklevel=1)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
