"""`quadroute.evaluate`: how far one checkpoint's predictions are from another's."""

from functools import partial
from os import PathLike

import torch

from quadroute.commands.reports import publish
from quadroute.pretrained.calibration.splits import TextOptions
from quadroute.pretrained.defaults import EVALUATE_TOKENS
from quadroute.pretrained.measure.evaluation import Evaluation, evaluate_sources
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.report.evaluation import evaluation_page
from quadroute.runtime import processes
from quadroute.runtime.device import pick_device
from quadroute.runtime.errors import InputError
from quadroute.runtime.output import check_vacant
from quadroute.text.sources import Text


def evaluate(
    original: str | PathLike[str],
    candidate: str | PathLike[str],
    text: Text | None,
    *,
    column: str | None = None,
    tokens: int = EVALUATE_TOKENS,
    seed: int = 0,
    revision: str | None = None,
    candidate_revision: str | None = None,
    device: str | torch.device = "auto",
    out: str | PathLike[str] | None = None,
) -> Evaluation:
    """KL divergence, top-1 agreement and perplexity on about `tokens` tokens of each file, with intervals."""
    device = pick_device(device)
    options = TextOptions(text, column=column, tokens=tokens, seed=seed)
    if not options.text:
        raise InputError("give --text, the files to compare the two models on")
    check_vacant(out)
    first, second = Checkpoint(original, revision), Checkpoint(candidate, candidate_revision)
    with processes.joined(device):
        scores = evaluate_sources(first, second, options, device)
        result = partial(Evaluation, first.name, second.name, files=scores)
        return publish(out, "evaluate", result, evaluation_page)
