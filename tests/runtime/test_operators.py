import torch

from quadroute.runtime.operators import uses_triton


def test_triton_runs_only_on_cuda_and_when_asked_for(monkeypatch):
    assert uses_triton(torch.device("cuda")) and not uses_triton(torch.device("mps"))
    monkeypatch.delenv("QUADROUTE_TRITON")
    assert not uses_triton(torch.device("cuda"))
