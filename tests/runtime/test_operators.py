from contextlib import nullcontext

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from quadroute.layer import rows, rows_torch
from quadroute.routers import scoring, scoring_torch
from quadroute.runtime.operators import uses_triton


def test_triton_runs_only_on_cuda_and_when_asked_for(monkeypatch):
    assert uses_triton(torch.device("cuda")) and not uses_triton(torch.device("mps"))
    monkeypatch.delenv("QUADROUTE_TRITON")
    assert not uses_triton(torch.device("cuda"))


def layout(result):
    tensors = result if isinstance(result, tuple) else (result,)
    return [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in tensors]


@pytest.mark.parametrize(("top_k", "capacity", "gated"), [(1, 0, False), (2, 7, True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_default_gpu_operators_give_what_they_declare(monkeypatch, top_k, capacity, gated, dtype):
    """Fake tensors have no values, so this also fails if the host would have to wait for one."""

    def run(name, *args):
        declared, plain = (rows, rows_torch) if hasattr(rows, name) else (scoring, scoring_torch)
        result = getattr(plain, name)(*args)
        assert layout(result) == layout(getattr(declared, name)(*args)), name
        return result

    def new(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # The meta device has none.
    with FakeTensorMode():
        x, weight, ids = new(10, 16), new(4, 16), new(10, dtype=torch.int64)
        table, correction = (new(6, dtype=torch.int32), new(20, 3, dtype=torch.int32)), new(4).float()
        run("look_up", *table, ids, None)
        scored = run("score_candidates", x, weight, correction, *table, ids, None, ids > 0, 5, top_k, 2.0)
        candidates, logits, _, experts, _ = scored
        weights, shares, _ = run("weigh", x, weight, candidates, logits, experts)
        run("weigh_backward", weights, shares, x, weight, candidates, experts, weights, shares)
        slots, places, _ = run("number_rows", experts, 4, capacity)
        hidden = run("gather_rows", x, slots, places)
        run("sum_rows", hidden, places)
        run(
            "activate_backward", run("activate", hidden, weights, slots, gated), hidden, weights, slots, gated
        )
