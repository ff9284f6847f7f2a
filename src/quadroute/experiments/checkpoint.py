"""A trainer's state as one safetensors file, which is replaced whole or not at all."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
from torch import Tensor

from quadroute.runtime.errors import InputError
from quadroute.runtime.tensor_files import save_tensors

State = dict[str, dict[str, Tensor]]

_METADATA = {"quadroute_checkpoint": "1"}


def save_state(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Save copies: a user's router may tie two weights, and safetensors refuses shared memory."""
    save_tensors({name: t.detach().to("cpu", copy=True) for name, t in tensors.items()}, path, metadata)


def save_checkpoint(path: Path, state: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Store each tensor as "part/name"."""
    tensors = {f"{part}/{name}": tensor for part, named in state.items() for name, tensor in named.items()}
    save_state(path, tensors, _METADATA)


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
