"""Write results so that they appear whole or not at all, and never replace earlier ones."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile

from filelock import FileLock, Timeout

from quadroute.runtime.errors import InputError

Folder = str | PathLike[str]

_LOCK = ".lock"
# Our own temporary files, and those of safetensors.
_TEMPORARY = (".*.partial", ".tmp??????")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write; it becomes `path` only if the block finishes."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        # A failed write names no file, and a failed open the temporary one.
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def holds_anything(folder: Path) -> bool:
    """What a process that was killed during its very first write leaves behind does not count."""
    leftovers = {folder / _LOCK, *folder.glob(".*.json.*.partial")}
    return folder.exists() and (not folder.is_dir() or bool(set(folder.iterdir()) - leftovers))


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written or made, without making it."""
    try:
        TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error


def check_disk(out: Folder | None, needed: int) -> None:
    """Refuse a job that will write more bytes than the disk under `out` has free."""
    folder = Path("runs" if out is None else out)
    free = shutil.disk_usage(nearest_existing(folder)).free
    if needed > free:
        raise InputError(
            f"this job needs {needed / 2**20:,.0f} MiB of disk, and {folder} has {free / 2**20:,.0f} free; "
            "free some, or choose another --out"
        )


def check_vacant(out: Folder | None) -> None:
    """Refuse an output folder that holds anything or cannot be written. None stands for one under runs/."""
    if out is not None and holds_anything(Path(out)):
        raise InputError(f"{out} already exists and is not an empty folder; choose another --out")
    check_writable(Path("runs" if out is None else out))


@contextmanager
def claimed(out: Folder | None, command: str) -> Iterator[Path]:
    """Make `out`, or the next of runs/COMMAND-1, runs/COMMAND-2, ..., and keep other runs out of it."""
    folder = _new_numbered_folder(command) if out is None else Path(out)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another run is working in {folder}") from None
    with lock:
        try:
            yield folder
        finally:
            # Windows cannot remove an open file, and there the lock removes its own.
            with suppress(OSError):
                (folder / _LOCK).unlink()


def remove_temporary_files(folder: Path) -> None:
    """Clear up after a killed process, in a folder that is claimed and known to be ours."""
    for pattern in _TEMPORARY:
        for path in folder.glob(pattern):
            path.unlink()


def _new_numbered_folder(command: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    numbers = count(1)
    while True:
        with suppress(FileExistsError):
            (folder := Path("runs", f"{command}-{next(numbers)}")).mkdir()
            return folder
