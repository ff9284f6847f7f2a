"""A folder beside the output that keeps finished steps, so that an interrupted run can resume."""

import errno
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from quadroute.runtime import processes
from quadroute.runtime.errors import InputError
from quadroute.runtime.output import atomic_file

FORMAT = 1
Tensors = dict[str, Tensor]


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write a safetensors file, whole or not at all."""
    with atomic_file(path) as partial:
        # safetensors makes its files private, and a checkpoint should follow the user's umask.
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file({name: t.contiguous() for name, t in tensors.items()}, partial, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error), str(path)) from error
        partial.chmod(mode)


def folder_for(out: Path) -> Path:
    out = out.resolve()
    return out.with_name(f"{out.name}.partial")


class Workspace:
    """Steps are named sets of tensors. One with "{rank}" in its name is kept for each process apart."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device

    def _path(self, name: str) -> Path:
        return self.folder / f"{name.format(rank=processes.rank())}.safetensors"

    def has(self, name: str) -> bool:
        return all(processes.gathered(self._path(name).exists()))

    def get(self, name: str) -> Tensors:
        return load_file(self._path(name), str(self.device), backend="pread")

    def put(self, name: str, tensors: Tensors) -> None:
        if "{rank}" in name or processes.leads():
            save_tensors(tensors, self._path(name))
        processes.wait_for_all()

    def drop(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def step(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """The step's result, computed only if an earlier run did not finish it."""
        if not self.has(name):
            self.put(name, compute())
        return self.get(name)


@contextmanager
def open_workspace(out: Path, job: Mapping[str, Any], device: torch.device) -> Iterator[Workspace]:
    """Start or resume the work for `job`. The folder is removed once the block has finished."""
    folder = folder_for(out)
    with ExitStack() as locks:
        refusal = _claim(folder, {"format": FORMAT, **job}, locks) if processes.leads() else None
        if refusal := processes.gathered(refusal)[0]:
            raise InputError(refusal)
        try:
            yield Workspace(folder, device)
        except KeyboardInterrupt as error:
            error.add_note(f"the same command resumes from {folder}")
            raise
        processes.wait_for_all()
    if processes.leads():
        shutil.rmtree(folder)


def _claim(folder: Path, job: dict[str, Any], locks: ExitStack) -> str | None:
    """Take the folder, or say why not."""
    record = folder / "job.json"
    if folder.exists() and not record.exists() and {path.name for path in folder.iterdir()} - {"lock"}:
        return f"{folder} is in the way, and is not an unfinished run; move it or choose another --out"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        locks.enter_context(FileLock(folder / "lock", timeout=0))
    except Timeout:
        return f"another run is working in {folder}"
    if not record.exists():
        with atomic_file(record) as partial:
            partial.write_text(json.dumps(job))
    earlier, job = json.loads(record.read_text()), json.loads(json.dumps(job))
    if changed := [key for key in job if earlier.get(key) != job[key]]:
        return (
            f"{folder} holds an unfinished run that differs in {', '.join(changed)}; "
            "repeat that run's command, remove the folder, or choose another --out"
        )
    return None
