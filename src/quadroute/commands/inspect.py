"""`quadroute.inspect`: how a pretrained mixture of experts routes a text, layer by layer."""

from os import PathLike

import torch

from quadroute.commands.reports import save_report, vacant_folder
from quadroute.pretrained.batches import Batches
from quadroute.pretrained.calibration import MAX_TOKENS, count_tokens, fewest_tokens, gather_windows
from quadroute.pretrained.checkpoint import Checkpoint
from quadroute.pretrained.defaults import INSPECT_TOKENS
from quadroute.pretrained.inspection import profile_layers
from quadroute.pretrained.placement import check_ranks
from quadroute.pretrained.sampling import check_fits
from quadroute.pretrained.stream import Stream
from quadroute.report.inspection import Inspection, inspection_page
from quadroute.runtime import processes
from quadroute.runtime.device import pick_device
from quadroute.runtime.errors import check_range
from quadroute.text.documents import Paths, find_files


def inspect(
    model: str | PathLike[str],
    text: Paths | None = None,
    *,
    ranks: int | None = None,
    tokens: int = INSPECT_TOKENS,
    seed: int = 0,
    device: str | torch.device = "auto",
    out: str | PathLike[str] | None = None,
) -> Inspection:
    """Measure each layer's loads and overlaps, and predict the error of every top-k and expert count."""
    device, files, folder = pick_device(device), find_files(text or []), vacant_folder(out, "inspect")
    source = Checkpoint(model)
    check_range("tokens", tokens, fewest_tokens(source), MAX_TOKENS)
    if ranks is not None:
        check_ranks(ranks, source.num_experts)
    stream = Stream(source, device)
    if not files:
        check_fits(source, device)
    with processes.joined(device):
        [windows] = gather_windows(source, files, budgets=[tokens], seed=seed, device=device)
        layers = profile_layers(stream, Batches.of(processes.my_share(windows), device), ranks)
        result = Inspection(
            source.name, folder, source.num_experts, source.top_k, count_tokens(windows), layers
        )
        save_report(folder, "inspect", result, inspection_page)
    return result
