"""Compare any two checkpoints on the same tokens, file by file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quadroute.pretrained.calibration.windows import draw
from quadroute.pretrained.measure.quality import Quality, document_totals, summarise
from quadroute.pretrained.model.batches import Batches
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.pretrained.model.streaming import HEAD_TOKENS, Stream
from quadroute.runtime.errors import InputError
from quadroute.runtime.progress import announce, track
from quadroute.text.documents import read_documents

Predictor = Callable[[Batches], Iterator[Tensor]]


@dataclass(frozen=True)
class Evaluation:
    original: str
    candidate: str
    folder: Path
    files: dict[str, Quality]


@torch.no_grad()
def evaluate_files(
    original: Checkpoint,
    candidate: Checkpoint,
    files: list[Path],
    *,
    tokens: int,
    seed: int,
    device: torch.device,
) -> dict[str, Quality]:
    _check_comparable(original, candidate)
    samples = {}
    for path in files:
        [windows] = draw(
            read_documents(path), original.tokenizer, original.config, judged=[tokens], seed=seed
        )
        if not windows:
            raise InputError(f"{path} has no token to score; a conversation needs an assistant's turn")
        samples[str(path)] = Batches.of(windows, device)
    first, second = predictor(original, device), predictor(candidate, device)
    results = {}
    for name, batches in samples.items():
        announce(f"{name}: scoring {int(batches.predicts.sum()):,} tokens")
        results[name] = summarise(document_totals(first(batches), second(batches), batches))
    return results


def _check_comparable(original: Checkpoint, candidate: Checkpoint) -> None:
    sizes = [model.config.get_text_config().vocab_size for model in (original, candidate)]
    if sizes[0] != sizes[1] or (
        candidate.has_tokenizer and candidate.tokenizer.get_vocab() != original.tokenizer.get_vocab()
    ):
        raise InputError(
            f"{original.name} and {candidate.name} have different vocabularies, "
            "so their predictions cannot be compared"
        )


def predictor(checkpoint: Checkpoint, device: torch.device) -> Predictor:
    """Logits at the scored positions. A family that we know streams; any other model is loaded whole."""
    if checkpoint.streams:
        stream = Stream(checkpoint, device)
        return lambda batches: stream.predictions(stream.walk(batches, checkpoint.name))
    model = checkpoint.load_whole(device)

    def predict(batches: Batches) -> Iterator[Tensor]:
        waiting: list[Tensor] = []
        for span, length in track(list(batches.spans()), checkpoint.name):
            logits = model(batches.ids[span].view(-1, length), use_cache=False).logits.flatten(0, 1)
            *full, last = torch.cat([*waiting, logits[batches.predicts[span]]]).split(HEAD_TOKENS)
            yield from (rows.float() for rows in full)
            waiting = [last]
        yield waiting[0].float()

    return predict
