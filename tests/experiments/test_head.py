import pytest
import torch
from torch.nn import functional

from quadroute.experiments.head import mean_loss, token_losses


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_the_chunked_loss_and_its_gradients_equal_the_plain_ones(device, bfloat16, tolerance):
    hidden = torch.randn(700, 16, device=device, requires_grad=True)
    weight = (0.3 * torch.randn(2048, 16, device=device)).requires_grad_()
    targets = torch.randint(2048, (700,), device=device)
    expected = functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
    with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
        loss, each = mean_loss(hidden, weight, targets), token_losses(hidden, weight, targets)
    torch.testing.assert_close(each, expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(loss, expected.mean(), rtol=tolerance / 10, atol=0)
    ours, plain = (torch.autograd.grad(3 * value, (hidden, weight)) for value in (loss, expected.mean()))
    for got, wanted in zip(ours, plain, strict=True):
        assert (got - wanted).norm() < tolerance * wanted.norm()
