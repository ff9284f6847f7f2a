"""A Hugging Face checkpoint: its config, its tokenizer, and its tensors under their names in memory."""

import json
import re
from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
from math import ceil
from os import PathLike
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from quadroute import _compat
from quadroute.pretrained.model.families import FAMILIES, Family, family_of
from quadroute.pretrained.model.weight_files import StoredModel
from quadroute.runtime.errors import InputError

_loading = _compat.model_loading()
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
# A config may name kernels that are not installed, or that would be downloaded and run.
NO_OUTSIDE_CODE = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}


def layer_of(name: str) -> int | None:
    """The decoder layer that a tensor belongs to."""
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return int(match[1]) if match else None


class Checkpoint(StoredModel):
    """A stored model, read by transformers' own config classes and conversion mapping."""

    def __init__(self, model: str | PathLike[str], revision: str | None = None) -> None:
        super().__init__(model, revision)
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{self.name} has no config.json, so it is not a transformers checkpoint")
        try:
            self.settings = json.loads((self.folder / "config.json").read_bytes())
            self.model_type = self.settings["model_type"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.name}: config.json is not JSON with a model_type ({error})") from error
        if str(self.model_type) not in CONFIG_MAPPING:
            raise InputError(
                f"{self.name}: transformers does not know model type {self.model_type!r}, "
                "and quadroute runs no remote code"
            )
        try:
            self.config = AutoConfig.from_pretrained(self.folder, **NO_OUTSIDE_CODE)
        except (ValueError, OSError, StrictDataclassError) as error:
            raise InputError(f"{self.name}: transformers rejects config.json: {error}") from error

    @property
    def streams(self) -> bool:
        """Whether the model can be run one layer at a time."""
        return self.model_type in FAMILIES and not self.settings.get("quantization_config")

    @property
    def family(self) -> Family:
        family = family_of(self.model_type)
        if not self.streams:
            raise InputError(
                f"{self.name} is quantised; start from its 16-bit weights and quantise afterwards"
            )
        return family

    @property
    def num_experts(self) -> int:
        return self.family.num_experts(self.config)

    @property
    def top_k(self) -> int:
        return self.config.num_experts_per_tok

    @property
    def groups(self) -> int:
        """The routing groups: equal runs of experts, of which a token may use only its best few."""
        return self.family.groups(self.config)[0]

    def expert_counts(self, top_k: int) -> range:
        """The counts that a stock router can take. Groups are equal, and scored by their two best experts."""
        groups, top_groups = self.family.groups(self.config)
        per_group = max(ceil(top_k / top_groups), 2 if self.family.sigmoid else 1)
        return range(groups * per_group, self.num_experts + 1, groups)

    @property
    def has_tokenizer(self) -> bool:
        return any(
            (self.folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
        )

    @cached_property
    def tokenizer(self) -> Any:
        # Given no files, transformers builds an empty tokenizer and raises nothing.
        if not self.has_tokenizer:
            raise InputError(f"{self.name} has no tokenizer files")
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise InputError(f"{self.name}: transformers cannot load the tokenizer: {error}") from error

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    def check_tokens(self, ids: Iterable[int]) -> None:
        """A tokenizer may have been given tokens that the embedding never was."""
        if (largest := max(ids, default=0)) >= self.vocab_size:
            raise InputError(
                f"{self.name}: its tokenizer gives {self.tokenizer.decode([largest])!r} the id {largest:,}, "
                f"but its vocabulary has {self.vocab_size:,} tokens; resize the embedding, or take that "
                "token out of the text"
            )

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type that transformers would load the model in."""
        return self.config.dtype or FLOATS[next(e.dtype for e in self.entries.values() if e.dtype in FLOATS)]

    @cached_property
    def skeleton(self) -> Any:
        """The stock model on the meta device: names and shapes, and no weights."""
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(deepcopy(self.config), trust_remote_code=False).eval()

    @cached_property
    def moe_layers(self) -> list[int]:
        family = self.family
        return [
            i for i, layer in enumerate(self.skeleton.model.layers) if family.moe_block(layer) is not None
        ]

    @property
    def prediction_layers(self) -> list[int]:
        """MoE layers past the last, for multi-token prediction. transformers does not load them."""
        names = set(self.names.values())
        past = {layer_of(name) or 0 for name in names} - set(range(self.config.num_hidden_layers))
        return sorted(index for index in past if f"{self.family.router_name(index)}.weight" in names)

    @cached_property
    def _transforms(self) -> tuple[list[Any], list[Any]]:
        mapping = _compat.weight_conversions(self.skeleton)
        return (
            [step for step in mapping if isinstance(step, _loading.WeightRenaming)],
            [step for step in mapping if isinstance(step, _loading.WeightConverter)],
        )

    @cached_property
    def names(self) -> dict[str, str]:
        """For each name on disk, the name in memory. Tensors stored one per expert share theirs."""
        return {key: _loading.rename_source_key(key, *self._transforms)[0] for key in self.entries}

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Tensors under their names and layouts in memory. Names that the checkpoint lacks are left out."""
        wanted = set(names)
        return self.converted(self.read_stored(key for key, name in self.names.items() if name in wanted))

    def converted(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """From names and layouts on disk to those in memory. `stored` is emptied on the way."""
        converters = {pattern: step for step in self._transforms[1] for pattern in step.source_patterns}
        tensors, pending = {}, {}
        for key in list(stored):
            name, pattern = _loading.rename_source_key(key, *self._transforms)
            if pattern is None:
                tensors[name] = stored.pop(key)
                continue
            if name not in pending:
                pending[name] = deepcopy(converters[pattern])
            pending[name].add_tensor(name, key, pattern, stored.pop(key))
        for name, converter in pending.items():
            tensors |= converter.convert(name, model=self.skeleton, config=self.config)
        return tensors

    def as_stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Undo `read` for one tensor, in the layout that this checkpoint uses."""
        if name in self.entries:
            return {name: tensor}
        return _loading.revert_weight_conversion(self.skeleton, {name: tensor})
