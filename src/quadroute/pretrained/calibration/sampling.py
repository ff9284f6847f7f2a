"""Calibration text from the model itself, for users who bring none."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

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
    model, generator = checkpoint.load_whole(device), torch.Generator(device).manual_seed(seed)
    batches = prompts.tensor_split(ceil(len(prompts) / _BATCH))
    rows = [row for batch in batches for row in _continued(model, batch, length, generator).tolist()]
    windows = (Window(ids, [False] + [True] * (len(ids) - 1), source) for source, ids in enumerate(rows))
    return [[next(windows) for _ in range(count)] for count in counts]


@torch.no_grad()
def _continued(model: Any, ids: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Unlike `generate`, this leaves the global seeds alone. As in pretraining, an end token ends nothing."""
    new, cache = ids, None
    for _ in track(range(length - ids.shape[1]), "Sampling text"):
        output = model(new, past_key_values=cache, use_cache=True, output_router_logits=False)
        new = torch.multinomial(output.logits[:, -1].float().softmax(-1), 1, generator=generator)
        ids, cache = torch.cat([ids, new], 1), output.past_key_values
    return ids
