"""Write safetensors files."""

import errno
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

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
