"""A trainer's state as one safetensors file, which is replaced whole or not at all."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from quadroute.runtime.errors import InputError
from quadroute.runtime.output import atomic_file

State = dict[str, dict[str, Tensor]]

_METADATA = {"quadroute_checkpoint": "1"}


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with atomic_file(path) as partial:
        # Written from here, a full disk is an OSError like any other.
        partial.write_bytes(safetensors.torch.save(copies, metadata))


def save_checkpoint(path: Path, state: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Store each tensor as "part/name"."""
    tensors = {f"{part}/{name}": tensor for part, named in state.items() for name, tensor in named.items()}
    save_tensors(path, tensors, _METADATA)


def load_checkpoint(path: Path) -> State:
    state: State = {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            if file.metadata() != _METADATA:
                raise InputError(f"{path} is not a checkpoint that this version of quadroute can read")
            for key in list(file.keys()):
                part, _, name = key.partition("/")
                state.setdefault(part, {})[name] = file.get_tensor(key).clone()
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}); delete it to start this run again") from error
    return state
