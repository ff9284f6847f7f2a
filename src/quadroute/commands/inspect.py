"""`quadroute.inspect`: how a pretrained mixture of experts routes a text, layer by layer."""

from functools import partial
from os import PathLike

import torch

from quadroute.commands.reports import publish
from quadroute.pretrained.calibration.batches import Batches
from quadroute.pretrained.calibration.mix import MAX_TOKENS, fewest_tokens, gather_windows
from quadroute.pretrained.calibration.sampling import check_fits
from quadroute.pretrained.calibration.windows import total_tokens
from quadroute.pretrained.defaults import INSPECT_TOKENS
from quadroute.pretrained.inspection import profile_layers
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.pretrained.model.stream import Stream
from quadroute.pretrained.placement import check_ranks
from quadroute.report.inspection import Inspection, inspection_page
from quadroute.runtime import processes
from quadroute.runtime.device import pick_device
from quadroute.runtime.errors import check_count
from quadroute.runtime.limits import MAX_SEED
from quadroute.runtime.output import check_vacant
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
    device, files = pick_device(device), find_files(text)
    check_vacant(out)
    check_count("seed", seed, 0, MAX_SEED)
    source = Checkpoint(model)
    check_count("tokens", tokens, fewest_tokens(source), MAX_TOKENS)
    if ranks is not None:
        check_ranks(ranks, source.num_experts)
    source.check_weights()
    if not files:
        check_fits(source, device)
    with processes.joined(device):
        [windows] = gather_windows(source, files, budgets=[tokens], seed=seed, device=device)
        layers = profile_layers(
            Stream(source, device), Batches.of(processes.my_share(windows), device), ranks
        )
        result = partial(
            Inspection,
            source.name,
            experts=source.num_experts,
            top_k=source.top_k,
            tokens=total_tokens(windows),
            layers=layers,
        )
        return publish(out, "inspect", result, inspection_page)
