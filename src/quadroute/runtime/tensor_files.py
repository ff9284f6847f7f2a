"""Write safetensors files, and read back the ones that a job resumes from."""

import errno
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quadroute.runtime.errors import InputError
from quadroute.runtime.output import atomic_file


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write the file whole or not at all. The default metadata is what transformers looks for."""
    with atomic_file(path) as partial:
        # safetensors makes its files private, and a checkpoint should follow the user's umask.
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(
                {name: t.contiguous() for name, t in tensors.items()}, partial, metadata or {"format": "pt"}
            )
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from error
        partial.chmod(mode)


def save_checked(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Save with a checksum, by which `load_checked` finds damage that leaves the file's layout intact."""
    save_tensors(tensors, path, {**(metadata or {}), "checksum": _checksum(tensors)})


def load_checked(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, on the CPU, and the metadata. A file that was saved with no checksum is taken as it is."""
    try:
        with safe_open(path, "pt") as file:
            # Copies, because the file is mapped and may be replaced.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}); delete it to redo the work that it holds") from error
    if "checksum" in metadata and metadata.pop("checksum") != _checksum(tensors):
        raise InputError(f"{path} is damaged (wrong checksum); delete it to redo the work that it holds")
    return tensors, metadata


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tuple(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
            checksum = zlib.crc32(content.numpy().data, checksum)
    return f"{checksum:08x}"
