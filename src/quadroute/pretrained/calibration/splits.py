"""The text of a job: some to fit on, some to judge each stage by, and some to test the result on."""

import json
from dataclasses import asdict, dataclass
from math import ceil

import torch
from torch import Tensor

from quadroute.pretrained.calibration.generation import sample_windows
from quadroute.pretrained.calibration.random_tokens import first_tokens, supplement
from quadroute.pretrained.calibration.windows import draw, total_tokens, window_length
from quadroute.pretrained.model.batches import SUPPLEMENT, Window
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.pretrained.model.memory import check_memory, streaming_bytes
from quadroute.pretrained.model.weight_checks import check_weights
from quadroute.runtime.errors import InputError, check_count
from quadroute.runtime.limits import MAX_SEED
from quadroute.text.documents import read_documents
from quadroute.text.sources import Text, find_sources

MIN_TOKENS = 128
MAX_TOKENS = 1 << 22
FIRST_SHARE = 1 / 16  # windows of one token, for each token of text
_MIN_TOKENS_PER_EXPERT = 16
_HELD_OUT_TOKENS = 4096


class TextOptions:
    """What to read, and how much of it. With no `text`, the model writes its own."""

    def __init__(self, text: Text | None, *, column: str | None = None, tokens: int, seed: int = 0) -> None:
        self.text, self.column = find_sources(text, column), column
        check_count("tokens", tokens, MIN_TOKENS, MAX_TOKENS)
        check_count("seed", seed, 0, MAX_SEED)
        self.tokens, self.seed = int(tokens), int(seed)  # `random` takes no NumPy integer

    def check_enough(self, checkpoint: Checkpoint) -> None:
        check_count("tokens", self.tokens, _fewest_tokens(checkpoint), MAX_TOKENS)


@dataclass(frozen=True)
class Texts:
    calibration: list[Window]  # the supplement included
    held_out: list[Window]
    test: list[Window]

    def counts(self) -> dict[str, int]:
        random = [window for window in self.calibration if window.source == SUPPLEMENT]
        counts = {name: total_tokens(windows) for name, windows in {**vars(self), "random": random}.items()}
        return counts | {"calibration": counts["calibration"] - counts["random"]}

    def packed(self) -> Tensor:
        """As a step of a workspace. Sampling is slow, and a chat template may print today's date."""
        return torch.frombuffer(bytearray(json.dumps(asdict(self)).encode()), dtype=torch.uint8)

    @classmethod
    def unpacked(cls, step: Tensor) -> "Texts":
        parts = json.loads(step.cpu().numpy().tobytes())
        return cls(**{name: [Window(**window) for window in part] for name, part in parts.items()})


def _fewest_tokens(checkpoint: Checkpoint) -> int:
    return max(MIN_TOKENS, ceil(_MIN_TOKENS_PER_EXPERT * checkpoint.num_experts / checkpoint.top_k))


def windows_to_route(checkpoint: Checkpoint, options: TextOptions, device: torch.device) -> list[Window]:
    """Check and read all that a job needs, if it runs the model once and judges nothing."""
    options.check_enough(checkpoint)
    check_weights(checkpoint)
    [windows] = _gather_windows(checkpoint, options, [], device)
    needed = streaming_bytes(checkpoint, total_tokens(windows))
    check_memory(needed, device, f"running {checkpoint.name}")
    return windows


def gather_texts(
    checkpoint: Checkpoint, options: TextOptions, random_share: float, device: torch.device
) -> Texts:
    judged = max(options.tokens // 16, min(options.tokens // 4, _HELD_OUT_TOKENS))
    text, held_out, test = _gather_windows(checkpoint, options, [judged, judged], device)
    tokenizer, seed = checkpoint.tokenizer, options.seed
    length = window_length(checkpoint.config, options.tokens)
    count = ceil(random_share * total_tokens(text) / length)
    windows = text + supplement(
        text, tokenizer, vocab_size=checkpoint.vocab_size, count=count, length=length, seed=seed
    )
    windows += first_tokens(windows, tokenizer, count=int(FIRST_SHARE * total_tokens(text)), seed=seed)
    checkpoint.check_tokens(max(window.ids) for window in windows)
    return Texts(windows, held_out, test)


def _gather_windows(
    checkpoint: Checkpoint, options: TextOptions, judged: list[int], device: torch.device
) -> list[list[Window]]:
    """Windows to calibrate on, and then a set for each of the `judged` counts of tokens."""
    if not options.text:
        return sample_windows(checkpoint, budgets=[options.tokens, *judged], seed=options.seed, device=device)
    documents, tokenizer = read_documents(options.text, options.column), checkpoint.tokenizer
    sets = draw(
        documents, tokenizer, checkpoint.config, budgets=[options.tokens], judged=judged, seed=options.seed
    )
    checkpoint.check_tokens(max(window.ids) for windows in sets for window in windows)
    found, needed = total_tokens(sets[0]), _fewest_tokens(checkpoint)
    if found < needed or not all(sets):
        raise InputError(
            f"too little text: it gives {found:,} calibration tokens in {sum(map(len, sets))} windows; "
            f"this model needs {needed:,} or more, from {len(sets)} or more passages of a few thousand "
            "characters, rows, or conversations with an answer"
        )
    return sets
