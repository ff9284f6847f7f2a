"""On a CPU with no 16-bit instructions, multiply in float32, which is several times faster.

A 16-bit product sums in float32 too, and rounds once at the end, so the results are the same to rounding.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from quadroute.layer.products import is_emulated

# Of a matrix, widened at once: a float32 copy of a whole output head would be gigabytes.
_ROWS = 4096


class WideProducts(TorchFunctionMode):
    """Within this context, `linear` and `@` are widened, in transformers' code as in ours."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is linear and not kwargs and is_emulated(args[0]):
            return _linear(*args)
        if func is Tensor.matmul and is_emulated(args[0]):
            return (args[0].float() @ args[1].float()).to(args[0].dtype)
        return func(*args, **kwargs or {})


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = x.float()
    output = torch.cat([linear(wide, rows.float()) for rows in weight.split(_ROWS)], -1)
    return (output if bias is None else output.add_(bias)).to(x.dtype)
