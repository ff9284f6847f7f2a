from functools import partial
from importlib import import_module

import pytest
import torch

from quadroute.layer import rows_numba


def compare(module, device, name, *args, tolerance=0.0):
    """Run one kernel on both back ends, and return the CPU's result."""
    expected = getattr(rows_numba, name)(*args)
    found = getattr(module, name)(*(arg.to(device) if torch.is_tensor(arg) else arg for arg in args))
    torch.testing.assert_close(found, expected, check_device=False, atol=tolerance, rtol=tolerance)
    return expected


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("tokens", "top_k", "num_experts", "width", "dtype", "gated", "tolerance"),
    [
        (301, 2, 7, 24, torch.float32, True, 1e-4),
        (33, 3, 70, 1100, torch.float32, False, 1e-3),
        (1, 1, 2, 5, torch.float16, True, 1e-2),
        (0, 2, 4, 8, torch.float32, True, 0.0),
        pytest.param(50_001, 8, 384, 96, torch.bfloat16, True, 5e-2, marks=pytest.mark.gpu),
    ],
)
def test_the_gpu_kernels_match_the_cpu(
    back_end, kernel_device, padded, tokens, top_k, num_experts, width, dtype, gated, tolerance
):
    agree = partial(compare, import_module(f"quadroute.layer.rows_{back_end}"), kernel_device)
    experts = torch.rand(tokens, num_experts + 1).argsort(1)[:, :top_k] - 1
    capacity = padded * (int((experts.flatten() + 1).bincount(minlength=2)[1:].max()) + 2)
    slots, places, _ = agree("number_rows", experts, num_experts, capacity)
    rows = agree("gather_rows", torch.randn(tokens, width).to(dtype), slots, places)
    agree("sum_rows", torch.randn_like(rows), places, tolerance=tolerance)
    hidden, weights = 3 * torch.randn(len(slots), width * (1 + gated)).to(dtype), torch.rand(tokens, top_k)
    hidden[slots < 0] = torch.nan
    agree("activate", hidden, weights, slots, gated, tolerance=tolerance)
    agree("activate_backward", rows, hidden, weights, slots, gated, tolerance=tolerance)
