"""Feed-forward experts. They take inputs, indices and weights, and know nothing of routers."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import gelu, silu

from quadroute.layer.decoding import decode
from quadroute.layer.dispatch import Layout
from quadroute.layer.products import correlate, multiply
from quadroute.layer.rows import activate, activate_backward
from quadroute.runtime.errors import check_choice, check_range
from quadroute.runtime.operators import is_intercepted

Activation = Literal["swiglu", "gelu"]
_DECODED_TOKENS = 16
_DECODED_TYPES = (torch.float32, torch.bfloat16)


def product_dtype(x: Tensor) -> torch.dtype:
    """The type that autocast would multiply x in."""
    cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if cast else x.dtype


class _Weights(nn.Module):
    """`up` of (..., dim, hidden), doubled for SwiGLU with the gate first; `down` of (..., hidden, dim)."""

    def __init__(self, leading: tuple[int, ...], dim: int, hidden: int, activation: Activation) -> None:
        super().__init__()
        check_range("hidden", hidden, 1)
        check_choice("activation", activation, ("swiglu", "gelu"))
        self.dim, self.gated = dim, activation == "swiglu"
        self.up = nn.Parameter(torch.empty(*leading, dim, hidden * (1 + self.gated)))
        self.down = nn.Parameter(torch.empty(*leading, hidden, dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for matrices in (self.up, self.down):
            bound = matrices.shape[-2] ** -0.5
            nn.init.uniform_(matrices, -bound, bound)

    def extra_repr(self) -> str:
        return f"up={tuple(self.up.shape)}, down={tuple(self.down.shape)}"


class FeedForward(_Weights):
    """One expert that every token uses."""

    def __init__(self, dim: int, hidden: int, *, activation: Activation = "swiglu") -> None:
        super().__init__((), dim, hidden, activation)

    def forward(self, x: Tensor) -> Tensor:
        hidden = x @ self.up
        if not self.gated:
            return gelu(hidden, approximate="tanh") @ self.down
        gate, up = hidden.chunk(2, dim=-1)
        return (silu(gate) * up) @ self.down


class Experts(_Weights):
    """`num_experts` feed-forward blocks, of which each token uses a few."""

    def __init__(self, num_experts: int, dim: int, hidden: int, *, activation: Activation = "swiglu") -> None:
        super().__init__((num_experts,), dim, hidden, activation)
        self.num_experts = num_experts

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor, capacity: int | None = None) -> Tensor:
        """The weighted sum of (T, k) `experts` on (T, dim) x. With a `capacity`, rows are padded to it."""
        if experts.shape != weights.shape or x.shape != (experts.shape[0], self.dim):
            raise ValueError(
                f"x must be (T, {self.dim}), and experts and weights (T, k); "
                f"got {tuple(x.shape)}, {tuple(experts.shape)} and {tuple(weights.shape)}"
            )
        if self._decodes(x, experts, weights):
            return decode(x, experts.long(), weights, self.up, self.down).to(product_dtype(x))
        layout = Layout.of(experts.long(), self.num_experts, capacity)
        rows = layout.dispatch(x.to(product_dtype(x)))
        return layout.combine(self.transform(rows, weights, layout.slots, layout.ends))

    def transform(self, rows: Tensor, weights: Tensor, slots: Tensor, ends: Tensor | None) -> Tensor:
        """Run each expert on its rows."""
        weights = weights.to(torch.promote_types(rows.dtype, torch.float32))
        up, down = (matrices.to(product_dtype(matrices)) for matrices in (self.up, self.down))
        if up.dtype != rows.dtype:
            raise ValueError(f"x is {rows.dtype} but the experts are {up.dtype}; cast one, or use autocast")
        return _Transform.apply(rows, weights, up, down, slots, ends, self.gated)

    def _decodes(self, x: Tensor, experts: Tensor, weights: Tensor) -> bool:
        """Whether this is inference on a CPU, with so few tokens that they seldom share an expert."""
        if torch.is_grad_enabled() or not x.is_cpu or is_intercepted((x, up := self.up)):
            return False
        is_sparse = x.shape[0] <= 2 or 2 * experts.numel() <= self.num_experts
        is_plain = x.dtype in _DECODED_TYPES and up.dtype in _DECODED_TYPES and up.is_contiguous()
        fits = is_plain and product_dtype(x) == product_dtype(up) and weights.dtype == torch.float32
        return fits and is_sparse and 0 < x.shape[0] <= _DECODED_TOKENS


class _Transform(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor,
        up: Tensor,
        down: Tensor,
        slots: Tensor,
        ends: Tensor | None,
        gated: bool,
    ) -> Tensor:
        hidden = multiply(rows, up, ends)
        active = activate(hidden, weights, slots, gated)
        ctx.save_for_backward(rows, weights, up, down, slots, ends, hidden, active)
        ctx.gated = gated
        return multiply(active, down, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, up, down, slots, ends, hidden, active = ctx.saved_tensors
        needs_rows, _, needs_up, needs_down = ctx.needs_input_grad[:4]
        gradient = gradient.contiguous()
        with torch.autocast(gradient.device.type, enabled=False):
            by_down = correlate(active, gradient, ends, len(down)) if needs_down else None
            by_hidden, by_weights = activate_backward(
                multiply(gradient, down.mT, ends), hidden, weights, slots, ctx.gated
            )
            by_up = correlate(rows, by_hidden, ends, len(up)) if needs_up else None
            by_rows = multiply(by_hidden, up.mT, ends) if needs_rows else None
        return by_rows, by_weights, by_up, by_down, None, None, None
