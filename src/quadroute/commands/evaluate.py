"""`quadroute.evaluate`: how far one checkpoint's predictions are from another's."""

from functools import partial
from os import PathLike

import torch

from quadroute.commands.reports import publish
from quadroute.pretrained.calibration.splits import check_sample
from quadroute.pretrained.defaults import EVALUATE_TOKENS
from quadroute.pretrained.measure.evaluation import Evaluation, evaluate_files
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.report.evaluation import evaluation_page
from quadroute.runtime import processes
from quadroute.runtime.device import pick_device
from quadroute.runtime.errors import InputError
from quadroute.runtime.output import check_vacant
from quadroute.text.documents import Paths, find_files


def evaluate(
    original: str | PathLike[str],
    candidate: str | PathLike[str],
    text: Paths | None,
    *,
    tokens: int = EVALUATE_TOKENS,
    seed: int = 0,
    device: str | torch.device = "auto",
    out: str | PathLike[str] | None = None,
) -> Evaluation:
    """KL divergence, top-1 agreement and perplexity on about `tokens` tokens of each file, with intervals."""
    device, files = pick_device(device), find_files(text)
    if not files:
        raise InputError("give --text, the files to compare the two models on")
    # A folder of source code often holds empty files. A pipe has no size either, but is not a file.
    files = [path for path in files if path.stat().st_size or not path.is_file()] or files
    check_vacant(out)
    check_sample(tokens, seed)
    first, second = Checkpoint(original), Checkpoint(candidate)
    with processes.joined(device):
        scores = evaluate_files(first, second, files, tokens=tokens, seed=seed, device=device)
        result = partial(Evaluation, first.name, second.name, files=scores)
        return publish(out, "evaluate", result, evaluation_page)
