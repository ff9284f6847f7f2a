"""The tokens that a layer's overlap is measured on: choices among experts need fewer than a refit does."""

import torch
from torch import Tensor

from quadroute.pretrained.measure.overlap import Overlap, measure_overlap
from quadroute.pretrained.model.batches import SUPPLEMENT, Batches
from quadroute.pretrained.model.streaming import MoELayer
from quadroute.runtime import processes

_TOKENS = 12288


def sample_positions(batches: Batches, eligible: Tensor) -> Tensor:
    """Supplementary tokens are twice as likely to be drawn, being the only evidence for some experts."""
    odds = (eligible * (1.0 + (batches.sources == SUPPLEMENT))).cpu()
    count = min(_TOKENS // processes.world_size(), int(eligible.sum()))
    drawn = torch.multinomial(odds, count, generator=torch.Generator().manual_seed(0))
    return drawn.sort().values.to(batches.ids.device)


def pooled_overlap(sample: MoELayer, candidates: int) -> Overlap:
    """Each process measures its own tokens and gets everyone's, so no fit on them needs to communicate."""
    mine = measure_overlap(sample, candidates, tokens=sum(processes.gathered(len(sample.inputs))))
    return Overlap(
        *(torch.cat(processes.gathered(part.cpu())).to(part.device) for part in vars(mine).values())
    )
