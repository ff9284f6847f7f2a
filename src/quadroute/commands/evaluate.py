"""`quadroute.evaluate`: how far one checkpoint's predictions are from another's."""

from os import PathLike

import torch

from quadroute.commands.reports import save_report, vacant_folder
from quadroute.pretrained.calibration import MAX_TOKENS, MIN_TOKENS
from quadroute.pretrained.checkpoint import Checkpoint
from quadroute.pretrained.defaults import EVALUATE_TOKENS
from quadroute.pretrained.evaluation import evaluate_files
from quadroute.report.evaluation import Evaluation, evaluation_page
from quadroute.runtime import processes
from quadroute.runtime.device import pick_device
from quadroute.runtime.errors import InputError, check_range
from quadroute.text.documents import Paths, find_files


def evaluate(
    original: str | PathLike[str],
    candidate: str | PathLike[str],
    text: Paths,
    *,
    tokens: int = EVALUATE_TOKENS,
    seed: int = 0,
    device: str | torch.device = "auto",
    out: str | PathLike[str] | None = None,
) -> Evaluation:
    """KL divergence, top-1 agreement and perplexity on about `tokens` tokens of each file, with intervals."""
    device, files, folder = pick_device(device), find_files(text), vacant_folder(out, "evaluate")
    # A folder of source code often holds empty files.
    files = [path for path in files if path.stat().st_size] or files
    if not files:
        raise InputError("give --text, the files to compare the two models on")
    check_range("tokens", tokens, MIN_TOKENS, MAX_TOKENS)
    first, second = Checkpoint(original), Checkpoint(candidate)
    with processes.joined(device):
        scores = evaluate_files(first, second, files, tokens=tokens, seed=seed, device=device)
        result = Evaluation(first.name, second.name, folder, scores)
        save_report(folder, "evaluate", result, evaluation_page)
    return result
