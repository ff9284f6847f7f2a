"""Write results so that they appear whole or not at all, and never replace earlier ones."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile

from quadroute.runtime.errors import InputError


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write; it becomes `path` only if the block finishes."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_vacant(folder: Path) -> None:
    """Refuse an output folder that holds anything or cannot be written, without creating it."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder; choose another --out")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error


def numbered_folder(command: str) -> Path:
    """The first of runs/COMMAND-1, runs/COMMAND-2, ... that does not exist."""
    return next(path for n in count(1) if not (path := Path("runs", f"{command}-{n}")).exists())
