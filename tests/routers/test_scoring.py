from importlib import import_module

import pytest
import torch

from quadroute.routers.latin.table import CellTable
from quadroute.routers.scoring import LOGIT_SCALE

PRIOR = 0.5


def reference_weights(logits, candidates, experts):
    picked, offered = logits.gather(1, experts.clamp(min=0)), logits.gather(1, candidates)
    off = (experts[:, :, None] != candidates[:, None]).all(-1) & (experts >= 0)
    rivals = torch.cat([offered, picked.where(off, -torch.inf)], 1) if experts.shape[1] == 1 else picked
    weights = (picked - rivals.logsumexp(1, keepdim=True)).exp().where(experts >= 0, 0)
    return weights, offered.softmax(1), off.any(1).sum().float()


@pytest.mark.parametrize(
    ("count", "dim", "num_experts", "size", "top_k", "keyed", "masked", "dtype", "tolerance"),
    [
        (70, 19, 8, 2, 1, True, False, torch.float32, 1e-4),
        (35, 300, 70, 9, 8, True, True, torch.float32, 1e-4),
        (14, 8, 6, 4, 1, False, True, torch.float32, 1e-4),
        (7, 8, 2, 2, 2, False, False, torch.float16, 1e-2),
        (0, 8, 4, 3, 2, True, False, torch.float32, 0),
        pytest.param(7007, 512, 384, 3, 2, True, False, torch.bfloat16, 0.1, marks=pytest.mark.gpu),
    ],
)
def test_kernels_match_a_dense_reference(
    back_end, kernel_device, count, dim, num_experts, size, top_k, keyed, masked, dtype, tolerance
):
    def check(name, expected, *args):
        for module, device in (("numba", "cpu"), (back_end, kernel_device)):
            kernel = getattr(import_module(f"quadroute.routers.scoring_{module}"), name)
            found = kernel(*(arg.detach().to(device) if torch.is_tensor(arg) else arg for arg in args))
            torch.testing.assert_close(found, expected, check_device=False, atol=tolerance, rtol=tolerance)

    counts = 1 / torch.arange(1.0, 30) if keyed else None
    table = CellTable(num_experts, size, top_k=top_k, token_counts=counts, row_load=0.2)
    x = torch.randn(count, dim).to(dtype).requires_grad_()
    weight = (torch.randn(num_experts, dim) * dim**-0.5).to(dtype).requires_grad_()
    correction, ids = torch.randn(num_experts), torch.randint(-3, 40, (count,))
    real = torch.rand(count) < (0.7 if masked else 1)
    positions = torch.randint(-5, 10**6, (count,)) if masked else torch.arange(count) % 7
    candidates = table(ids, positions) if keyed else table.cells[positions % len(table.cells)]
    check("look_up", table(ids), table.starts, table.cells, ids, None)
    listed, dense = candidates.long(), LOGIT_SCALE * x.float() @ weight.float().T
    logits = dense.gather(1, listed).detach()
    scores = logits + correction[listed] + PRIOR * (torch.arange(size) < top_k)
    best = listed.gather(1, scores.topk(top_k).indices).where(real[:, None], -1)
    keys = ids if keyed else None, *((positions, real) if masked else (None, None))
    expected = candidates, logits, scores, best, best[real].flatten().bincount(minlength=num_experts)
    check(
        "score_candidates", expected, x, weight, correction, table.starts, table.cells, *keys, 7, top_k, PRIOR
    )

    experts = best.where((torch.rand(count, 1) < 0.7) | (best < 0), (best + 1) % num_experts)
    weights, probabilities, forced = reference_weights(dense, listed, experts)
    check("weigh", (weights, probabilities, forced), x, weight, candidates, logits, experts)
    by_weights = torch.randn_like(weights)
    for by_probabilities in (None, torch.randn_like(probabilities) * real[:, None]):
        loss = (weights * by_weights).sum()
        loss = loss if by_probabilities is None else loss + (probabilities * by_probabilities).sum()
        expected = torch.autograd.grad(loss, (x, weight), retain_graph=True)
        saved = x, weight, candidates, experts, weights, probabilities
        check("weigh_backward", expected, by_weights, by_probabilities, *saved)
