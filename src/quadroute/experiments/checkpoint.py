"""A trainer's state as one safetensors file, which is replaced whole or not at all."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from quadroute.runtime.errors import InputError
from quadroute.runtime.tensor_files import load_checked, save_checked

State = dict[str, dict[str, Tensor]]

_METADATA = {"quadroute_checkpoint": "1"}


def unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies to save: a user's router may tie two weights, and safetensors refuses shared memory."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def save_checkpoint(path: Path, **parts: Mapping[str, Tensor]) -> None:
    """Store each tensor as "part/name"."""
    tensors = {f"{part}/{name}": tensor for part, named in parts.items() for name, tensor in named.items()}
    save_checked(unshared(tensors), path, _METADATA)


def load_checkpoint(path: Path) -> State:
    tensors, metadata = load_checked(path)
    if metadata != _METADATA:
        raise InputError(f"{path} is not a checkpoint that this version of quadroute can read")
    state: State = {}
    for key, tensor in tensors.items():
        part, _, name = key.partition("/")
        state.setdefault(part, {})[name] = tensor
    return state


@contextmanager
def loading(path: Path) -> Iterator[None]:
    """Name the file if what it holds does not fit the model."""
    try:
        yield
    except (KeyError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{path} is damaged, or was saved from another model: {cause}") from error
