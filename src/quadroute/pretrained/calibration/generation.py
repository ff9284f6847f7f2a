"""Calibration text from the model itself, for users who bring none."""

from contextlib import closing
from math import ceil

import torch
from torch import Tensor
from transformers import GenerationConfig

from quadroute.pretrained.calibration.windows import opening, window_length
from quadroute.pretrained.model.batches import Window
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.pretrained.model.memory import check_memory, whole_bytes
from quadroute.pretrained.model.streaming import finite_logits
from quadroute.pretrained.model.weight_checks import load_whole
from quadroute.runtime.progress import track

# Decoding is bound by reading the weights, so many short sequences cost far less than a few long ones.
_LENGTH = 128
_BATCH = 128
# Varied, because prose, lists, code and mathematics each have their own experts.
_FIRST_WORDS = "The In A I We How What Once 1 # import def Let { // <"


def check_fits(checkpoint: Checkpoint, device: torch.device) -> None:
    advice = "give --text, which needs memory for one layer only"
    check_memory(1.5 * whole_bytes(checkpoint), device, f"sampling text from {checkpoint.name}", advice)


def sample_windows(
    checkpoint: Checkpoint, *, budgets: list[int], seed: int, device: torch.device
) -> list[list[Window]]:
    """One set of windows for each budget of tokens, sampled at temperature 1."""
    check_fits(checkpoint, device)
    length = min(_LENGTH, window_length(checkpoint.config, max(budgets)))
    counts = [ceil(budget / length) for budget in budgets]
    tokenizer = checkpoint.tokenizer
    starts = [
        opening(tokenizer) + tokenizer.encode(word, add_special_tokens=False)[:1]
        for word in _FIRST_WORDS.split()
    ]
    prompts = torch.tensor([starts[i % len(starts)] for i in range(sum(counts))], device=device)
    checkpoint.check_tokens(token for start in starts for token in start)
    rows = _continued(checkpoint, prompts, length, seed)
    windows = (Window.scored_in_full(ids, source) for source, ids in enumerate(rows))
    return [[next(windows) for _ in range(count)] for count in counts]


def _continued(checkpoint: Checkpoint, prompts: Tensor, length: int, seed: int) -> list[list[int]]:
    """`generate` would sample from the global generators, so we draw each token and make it the best."""
    model = load_whole(checkpoint, prompts.device)
    batches, rows = prompts.tensor_split(ceil(len(prompts) / _BATCH)), []
    generator = torch.Generator(prompts.device).manual_seed(seed)
    # With no end token, a document that ends is followed by another, as in pretraining.
    model.generation_config = GenerationConfig(max_length=length, pad_token_id=0)
    with closing(track(range(len(batches) * (length - prompts.shape[1])), "Sampling text")) as steps:

        def draw(_: Tensor, logits: Tensor) -> Tensor:
            next(steps, None)
            drawn = torch.multinomial(finite_logits(logits, checkpoint).softmax(-1), 1, generator=generator)
            return torch.zeros_like(logits).scatter_(1, drawn, 1)

        for batch in batches:
            rows += model.generate(
                batch, attention_mask=torch.ones_like(batch), logits_processor=[draw]
            ).tolist()
    return rows
