"""Calibration text from the model itself, for users who bring none."""

from contextlib import closing
from math import ceil
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from quadroute.pretrained.calibration.windows import opening, window_length
from quadroute.pretrained.model.batches import Window
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.runtime.device import GIB, free_memory
from quadroute.runtime.errors import InputError
from quadroute.runtime.progress import track

# Decoding is bound by reading the weights, so many short sequences cost far less than a few long ones.
_LENGTH = 128
_BATCH = 128
# Varied, because prose, lists, code and mathematics each have their own experts.
_FIRST_WORDS = "The In A I We How What Once 1 # import def Let { // <"


def check_fits(checkpoint: Checkpoint, device: torch.device) -> None:
    weights = sum(entry.size for entry in checkpoint.entries.values()) * checkpoint.dtype.itemsize
    needed, free = 1.5 * weights, free_memory(device)
    if needed > free:
        raise InputError(
            f"sampling text from {checkpoint.name} needs about {needed / GIB:.1f} GiB on {device}, and "
            f"{free / GIB:.1f} GiB is free; give --text, which needs memory for one layer only"
        )


def sample_windows(
    checkpoint: Checkpoint, *, budgets: list[int], seed: int, device: torch.device
) -> list[list[Window]]:
    """One set of windows for each budget of tokens, sampled at temperature 1."""
    length = min(_LENGTH, window_length(checkpoint.config, max(budgets)))
    counts = [ceil(budget / length) for budget in budgets]
    tokenizer = checkpoint.tokenizer
    starts = [
        opening(tokenizer) + tokenizer.encode(word, add_special_tokens=False)[:1]
        for word in _FIRST_WORDS.split()
    ]
    prompts = torch.tensor([starts[i % len(starts)] for i in range(sum(counts))], device=device)
    rows = _continued(checkpoint.load_whole(device), prompts, length, seed)
    windows = (Window(ids, [False] + [True] * (len(ids) - 1), source) for source, ids in enumerate(rows))
    return [[next(windows) for _ in range(count)] for count in counts]


def _continued(model: Any, prompts: Tensor, length: int, seed: int) -> list[list[int]]:
    """`generate` would sample from the global generators, so we draw each token and make it the best."""
    batches, rows = prompts.tensor_split(ceil(len(prompts) / _BATCH)), []
    generator = torch.Generator(prompts.device).manual_seed(seed)
    # With no end token, a document that ends is followed by another, as in pretraining.
    model.generation_config = GenerationConfig(max_length=length, pad_token_id=0)
    with closing(track(range(len(batches) * (length - prompts.shape[1])), "Sampling text")) as steps:

        def draw(_: Tensor, logits: Tensor) -> Tensor:
            next(steps, None)
            drawn = torch.multinomial(logits.softmax(-1), 1, generator=generator)
            return torch.zeros_like(logits).scatter_(1, drawn, 1)

        for batch in batches:
            rows += model.generate(
                batch, attention_mask=torch.ones_like(batch), logits_processor=[draw]
            ).tolist()
    return rows
