import pytest
import torch
from torch.nn.functional import linear

from quadroute.pretrained.model.cpu_float32 import WideProducts


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_widened_products_are_the_stock_ones_to_rounding(dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(3, 5, 16), (5000, 16), (5000,)])

    def products():
        return linear(x, weight), linear(x, weight, bias), linear(x, weight, bias=bias), x @ x.mT

    with WideProducts():
        widened = products()
    torch.testing.assert_close(widened, products(), atol=0.02, rtol=0.01)
