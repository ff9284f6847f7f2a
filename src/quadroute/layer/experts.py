"""Feed-forward experts. They take inputs, indices and weights, and know nothing of routers."""

from typing import Literal

import torch
from torch import Tensor, nn

from quadroute._compat import cpu_multiplies_bfloat16, in_forward_mode
from quadroute.layer.decoding import decode
from quadroute.layer.dispatch import Layout
from quadroute.layer.products import multiply
from quadroute.layer.rows import activate, nonlinearity
from quadroute.runtime.errors import check_choice, check_count

Activation = Literal["swiglu", "gelu"]
_DECODED_TOKENS = 64
# The most picks for each expert at which the kernel beats matrix products. Widening makes those dearer.
_DECODED_PICKS = {torch.float32: 4, torch.bfloat16: 0.5 if cpu_multiplies_bfloat16() else 8}


def product_dtype(x: Tensor) -> torch.dtype:
    """The type that autocast would multiply x in."""
    cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if cast else x.dtype


class _Weights(nn.Module):
    """`up` of (..., dim, hidden), doubled for SwiGLU with the gate first; `down` of (..., hidden, dim)."""

    def __init__(self, leading: tuple[int, ...], dim: int, hidden: int, activation: Activation) -> None:
        super().__init__()
        check_count("hidden", hidden, 1)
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
        return nonlinearity(x @ self.up, self.gated) @ self.down


class Experts(_Weights):
    """`num_experts` feed-forward blocks, of which each token uses a few."""

    def __init__(self, num_experts: int, dim: int, hidden: int, *, activation: Activation = "swiglu") -> None:
        super().__init__((num_experts,), dim, hidden, activation)
        self.num_experts = num_experts

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor, capacity: int | None = None) -> Tensor:
        """The weighted sum of (T, k) `experts` on (T, dim) x. With a `capacity`, rows are padded to it."""
        self._check(x, experts, weights)
        x, experts = x.to(product_dtype(x)), experts.long()
        if self._decodes(x, experts):
            return decode(x, experts, weights.float(), self.up, self.down).to(x.dtype)
        layout = Layout.of(experts, self.num_experts, capacity)
        return layout.combine(self.transform(layout.dispatch(x), weights, layout.slots, layout.ends))

    def transform(self, rows: Tensor, weights: Tensor, slots: Tensor, ends: Tensor | None) -> Tensor:
        """Run each expert on its rows."""
        weights = weights.to(torch.promote_types(rows.dtype, torch.float32))
        hidden = multiply(rows, self.up.to(rows.dtype), ends)
        return multiply(activate(hidden, weights, slots, self.gated), self.down.to(rows.dtype), ends)

    def _check(self, x: Tensor, experts: Tensor, weights: Tensor) -> None:
        """Kernels trust these shapes, and anyone may replace a parameter."""
        if experts.ndim != 2 or experts.shape != weights.shape or x.shape != (experts.shape[0], self.dim):
            raise ValueError(
                f"x must be (T, {self.dim}), and experts and weights (T, k); "
                f"got {tuple(x.shape)}, {tuple(experts.shape)} and {tuple(weights.shape)}"
            )
        if experts.is_floating_point():
            raise ValueError(f"experts must hold integers, got {experts.dtype}")
        up, down = self.up, self.down
        count, dim, hidden = self.num_experts, self.dim, down.shape[-2]
        if up.shape != (count, dim, hidden * (1 + self.gated)) or down.shape != (count, hidden, dim):
            raise ValueError(
                f"up must be ({count}, {dim}, {'2 * ' * self.gated}hidden) "
                f"and down ({count}, hidden, {dim}), "
                f"the transposes of nn.Linear's weights; got {tuple(up.shape)} and {tuple(down.shape)}"
            )
        if not product_dtype(x) == product_dtype(up) == product_dtype(down):
            raise ValueError(f"x is {x.dtype} but the experts are {up.dtype}; cast one, or use autocast")
        if in_forward_mode():  # PyTorch would take an operator's tangent for zero.
            raise NotImplementedError("experts have no forward-mode derivative; use reverse mode")

    def _decodes(self, x: Tensor, experts: Tensor) -> bool:
        """Whether this is inference on a CPU, with only a few tokens for each expert."""
        if torch.is_grad_enabled() or not x.is_cpu or torch.compiler.is_compiling():
            return False
        if not all(m.dtype in _DECODED_PICKS and m.is_contiguous() for m in (self.up, self.down)):
            return False
        is_sparse = x.shape[0] <= 2 or experts.numel() <= _DECODED_PICKS[self.up.dtype] * self.num_experts
        return is_sparse and experts.numel() > 0 and x.shape[0] <= _DECODED_TOKENS
