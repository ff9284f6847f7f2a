"""The files of a checkpoint, in a folder or on the hub, and the tensors as they are stored there."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from os import PathLike
from pathlib import Path

from huggingface_hub import get_safetensors_metadata, snapshot_download
from huggingface_hub.errors import NotASafetensorsRepoError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quadroute import _compat
from quadroute.pretrained.model.hub import hub_access
from quadroute.runtime.errors import InputError

# What travels with the weights: configs, tokenizer, chat templates, licence. Never code or pickles.
COMPANIONS = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*")
TEMPLATES = "additional_chat_templates"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Entry:
    """A tensor on disk, as its file's header describes it."""

    file: Path
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return prod(self.shape)


def _file_entries(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "pt", backend="pread") as file:
            headers = {key: file.get_slice(key) for key in file.offset_keys()}
            return {key: Entry(path, tuple(h.get_shape()), h.get_dtype()) for key, h in headers.items()}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing, damaged or cut short: {error}") from error


class StoredModel:
    """Opening one fetches all but its weights, which are fetched on first use."""

    def __init__(self, model: str | PathLike[str]) -> None:
        self.name = str(model)
        self.folder = Path(model)
        self.on_hub = not self.folder.is_dir()
        if self.on_hub:
            # The snapshot's folder is named for its commit, which pins every later download.
            with hub_access(self.name):
                self.folder = Path(snapshot_download(self.name, allow_patterns=list(COMPANIONS)))

    @cached_property
    def weight_files(self) -> list[Path]:
        """Where the weights are, or will be once they are fetched."""
        if not (self.folder / INDEX).is_file() or (self.folder / SINGLE_FILE).is_file():
            return [self.folder / SINGLE_FILE]
        try:
            names = json.loads((self.folder / INDEX).read_bytes())["weight_map"].values()
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.name}: {INDEX} is not JSON with a weight_map ({error})") from error
        return [self.folder / Path(name).name for name in sorted(set(names))]

    @property
    def absent(self) -> list[Path]:
        return [path for path in self.weight_files if not path.exists()]

    def fetch_weights(self) -> None:
        if self.on_hub and self.absent:
            with hub_access(self.name):
                names = [path.name for path in self.absent]
                snapshot_download(self.name, revision=self.folder.name, allow_patterns=names)
        if self.absent == [self.folder / SINGLE_FILE]:
            raise InputError(self._no_safetensors)

    @property
    def _no_safetensors(self) -> str:
        return f"{self.name} has no safetensors weights; pickled ones can run code, so they are never read"

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Every tensor, by its name on disk. Of weights still on the hub, only the headers are fetched."""
        if self.on_hub and self.absent:
            entries = self._hub_entries()
        else:
            self.fetch_weights()
            entries = {key: entry for path in self.weight_files for key, entry in _file_entries(path).items()}
        # Experts that are stored one by one are stacked in this order, so 2 must come before 10.
        return {key: entries[key] for key in sorted(entries, key=_compat.model_loading().dot_natural_key)}

    def _hub_entries(self) -> dict[str, Entry]:
        try:
            with hub_access(self.name):
                files = get_safetensors_metadata(self.name, revision=self.folder.name).files_metadata
        except NotASafetensorsRepoError as error:
            raise InputError(self._no_safetensors) from error
        return {
            key: Entry(self.folder / Path(name).name, tuple(tensor.shape), tensor.dtype)
            for name, file in files.items()
            for key, tensor in file.tensors.items()
        }

    def read_stored(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Tensors as they are on disk. They are read, not mapped, so they leave memory when dropped."""
        self.fetch_weights()
        keys = list(keys)
        tensors: dict[str, Tensor] = {}
        for path in {self.entries[key].file for key in keys}:
            with safe_open(path, "pt", backend="pread") as file:
                tensors |= {key: file.get_tensor(key) for key in keys if self.entries[key].file == path}
        return {key: tensors[key] for key in keys}
