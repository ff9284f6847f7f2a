"""The text of a job: some to fit on, some to judge each stage by, and some to test the result on."""

import json
from dataclasses import asdict, dataclass
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from quadroute.pretrained.calibration.sampling import check_fits, sample_windows
from quadroute.pretrained.calibration.supplement import first_tokens, supplement
from quadroute.pretrained.calibration.windows import draw, total_tokens, window_length
from quadroute.pretrained.model.batches import SUPPLEMENT, Window
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.runtime.errors import InputError, check_count
from quadroute.runtime.limits import MAX_SEED
from quadroute.text.documents import Paths, find_files, read_documents

MIN_TOKENS = 128
MAX_TOKENS = 1 << 22
FIRST_SHARE = 1 / 16  # windows of one token, for each token of text
_MIN_TOKENS_PER_EXPERT = 16
_HELD_OUT_TOKENS = 4096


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


def fewest_tokens(checkpoint: Checkpoint) -> int:
    return max(MIN_TOKENS, ceil(_MIN_TOKENS_PER_EXPERT * checkpoint.num_experts / checkpoint.top_k))


def check_sample(tokens: int, seed: int, *, fewest: int = MIN_TOKENS) -> None:
    check_count("tokens", tokens, fewest, MAX_TOKENS)
    check_count("seed", seed, 0, MAX_SEED)


def gather_windows(
    checkpoint: Checkpoint, files: list[Path], *, budgets: list[int], seed: int, device: torch.device
) -> list[list[Window]]:
    """Windows from the files, or with none from the model. The first budget calibrates; the others judge."""
    if not files:
        check_fits(checkpoint, device)
        return sample_windows(checkpoint, budgets=budgets, seed=seed, device=device)
    tokenizer, config = checkpoint.tokenizer, checkpoint.config
    sets = draw(read_documents(files), tokenizer, config, budgets=budgets[:1], judged=budgets[1:], seed=seed)
    found, needed = total_tokens(sets[0]), fewest_tokens(checkpoint)
    if found < needed or not all(sets):
        raise InputError(
            f"too little text: it gives {found:,} calibration tokens in {sum(map(len, sets))} windows; "
            f"this model needs {needed:,} or more, from {len(budgets)} or more passages of a few thousand "
            "characters, rows, or conversations with an answer"
        )
    return sets


def windows_to_route(
    checkpoint: Checkpoint, text: Paths | None, *, tokens: int, seed: int, device: torch.device
) -> list[Window]:
    """For a job that runs the model once and judges nothing."""
    files = find_files(text)
    check_sample(tokens, seed, fewest=fewest_tokens(checkpoint))
    checkpoint.check_weights()
    return gather_windows(checkpoint, files, budgets=[tokens], seed=seed, device=device)[0]


def gather_texts(
    checkpoint: Checkpoint,
    files: list[Path],
    *,
    tokens: int,
    random_share: float,
    seed: int,
    device: torch.device,
) -> Texts:
    judged = max(tokens // 16, min(tokens // 4, _HELD_OUT_TOKENS))
    budgets = [tokens, judged, judged]
    text, held_out, test = gather_windows(checkpoint, files, budgets=budgets, seed=seed, device=device)
    length = window_length(checkpoint.config, tokens)
    count = ceil(random_share * total_tokens(text) / length)
    windows = text + supplement(text, checkpoint.tokenizer, count=count, length=length, seed=seed)
    windows += first_tokens(
        windows, checkpoint.tokenizer, count=int(FIRST_SHARE * total_tokens(text)), seed=seed
    )
    return Texts(windows, held_out, test)
