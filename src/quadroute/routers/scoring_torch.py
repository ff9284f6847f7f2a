"""Latin routing's operators in plain PyTorch, for any device. None of them makes the host wait.

One dense product gives every logit: it reads x once, as scoring the candidates alone would, and on a GPU its
arithmetic is free beside that.
"""

import torch
from torch import Tensor

from quadroute.routers.hashing import scramble
from quadroute.routers.routing import count_load, spread
from quadroute.routers.scoring import LOGIT_SCALE


def look_up(starts: Tensor, cells: Tensor, ids: Tensor, positions: Tensor | None) -> Tensor:
    known, owned = len(starts) - 1, starts[-1]
    place = ids.clamp(0, known)
    first, hashed = starts[place], scramble(ids)
    count = (starts[(place + 1).clamp(max=known)] - first).clamp(min=1)
    row = first + scramble(hashed if positions is None else positions + hashed) % count
    return cells[row.where((ids >= 0) & (ids < known), owned + hashed % (len(cells) - owned))]


def score_candidates(
    x: Tensor,
    weight: Tensor,
    correction: Tensor,
    starts: Tensor,
    cells: Tensor,
    ids: Tensor | None,
    positions: Tensor | None,
    mask: Tensor | None,
    length: int,
    top_k: int,
    prior: float,
) -> tuple[Tensor, ...]:
    if positions is None:
        positions = torch.arange(len(x), device=x.device) % max(length, 1)
    candidates = cells[positions % len(cells)] if ids is None else look_up(starts, cells, ids, positions)
    listed = candidates.long()
    logits = LOGIT_SCALE * products(x, weight).gather(1, listed)
    scores = logits + correction[listed]
    scores[:, :top_k] += prior
    scores.masked_fill_(scores.isnan(), -torch.inf)
    best = listed.gather(1, scores.argsort(descending=True, stable=True)[:, :top_k])
    best = best if mask is None else best.where(mask[:, None], -1)
    return candidates, logits, scores, best, count_load(best, len(weight)).clone()


def weigh(
    x: Tensor, weight: Tensor, candidates: Tensor, logits: Tensor, experts: Tensor
) -> tuple[Tensor, ...]:
    picked = LOGIT_SCALE * products(x, weight).gather(1, experts.clamp(min=0))
    stray = (experts[:, :, None] != candidates[:, None]).all(2) & (experts >= 0)
    rivals = torch.cat([logits, picked.where(stray, -torch.inf)], 1) if experts.shape[1] == 1 else picked
    weights = (picked - rivals.logsumexp(1, keepdim=True)).exp().where(experts >= 0, 0)
    return weights, logits.softmax(1), stray.any(1).sum().float()


def weigh_backward(
    by_weights: Tensor,
    by_probabilities: Tensor | None,
    x: Tensor,
    weight: Tensor,
    candidates: Tensor,
    experts: Tensor,
    weights: Tensor,
    probabilities: Tensor,
) -> tuple[Tensor, Tensor]:
    shares, offered = spread(weights, experts, len(weight)), spread(probabilities, candidates, len(weight))
    if experts.shape[1] == 1:
        # A forced expert takes its share from the candidates'; otherwise it is one of them.
        stray = shares.where(offered == 0, 0)
        shares = stray + offered * (1 - stray.sum(1, keepdim=True))
    by_logits = _softmax_backward(spread(weights * by_weights, experts, len(weight)), shares)
    if by_probabilities is not None:
        pull = spread(probabilities * by_probabilities, candidates, len(weight))
        by_logits += _softmax_backward(pull, offered)
    return products_backward((LOGIT_SCALE * by_logits).where(experts[:, :1] >= 0, 0).to(x.dtype), x, weight)


def products(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, summed and returned in float32."""
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cuda and x.dtype == weight.dtype and x.dtype.itemsize == 2:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return x.float() @ weight.float().T


def products_backward(gradient: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    with torch.autocast(x.device.type, enabled=False):
        return gradient @ weight.to(x.dtype), (gradient.T @ x).to(weight.dtype)


def _softmax_backward(pull: Tensor, shares: Tensor) -> Tensor:
    """The logits' gradient, where `pull` is the shares times theirs."""
    return pull - shares * pull.sum(1, keepdim=True)
