"""The base of every router: it handles shapes, padding and load counts, so a subclass only chooses."""

import warnings
from collections.abc import Callable
from operator import index
from typing import Any, Self

import torch
from torch import Tensor, nn

from quadroute.routers.routing import Choice, Routing, count_load
from quadroute.routers.tokens import Tokens
from quadroute.runtime.errors import check_range
from quadroute.runtime.limits import MAX_EXPERTS

_CALLS_BEFORE_WARNING = 100


class _Count(torch.autograd.Function):
    """Hand a batch's counts to the tally as its gradient.

    The backward pass runs once under every kind of checkpointing, and never for validation batches.
    """

    @staticmethod
    def forward(ctx: Any, weights: Tensor, tally: Tensor, load: Tensor, signal: Tensor | None) -> Tensor:
        ctx.save_for_backward(load, load if signal is None else signal)
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, torch.stack([counts.double() for counts in ctx.saved_tensors]), None, None


class Router(nn.Module):
    """Subclass this and write `route`. Write `balance` too if routing depends on past loads.

    A subclass's floating-point buffers keep their precision when the model is cast.
    """

    #: Set this if routes can depend on `tokens.positions`, so that decoding without them is an error.
    uses_positions: bool = False

    def __init__(self, dim: int, num_experts: int, *, top_k: int = 1) -> None:
        super().__init__()
        check_range("dim", index(dim), 1)
        check_range("num_experts", index(num_experts), 1, MAX_EXPERTS)
        check_range(f"top_k, with {num_experts} experts,", index(top_k), 1, num_experts)
        self.dim, self.num_experts, self.top_k = dim, num_experts, top_k
        #: Whether forgetting `update_balance` gives a warning.
        self.needs_updates = type(self).balance is not Router.balance
        self._unbalanced_calls = 0  # or -1 after the first update
        # Not a buffer, which DDP would overwrite with rank 0's.
        self._tally = _tally(torch.zeros(2, num_experts, dtype=torch.float64))
        self.register_load_state_dict_post_hook(_follow_state)

    def route(self, tokens: Tokens) -> Choice:
        """Choose experts and weights. This must not change any state."""
        raise NotImplementedError(f"{type(self).__name__} must define route(self, tokens)")

    def balance(self, load: Tensor, signal: Tensor) -> None:
        """Update the state from sums over all ranks since the last update. Both are (E,), and may be zero."""

    def reset_parameters(self) -> None:
        """Fill all parameters and buffers afresh, as is needed after building on the meta device."""
        self.take_counts()
        for module in self.modules():
            if module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    @property
    def flops_per_token(self) -> int:
        """The arithmetic of scoring one token."""
        return 2 * sum(parameter.numel() for parameter in self.parameters())

    def forward(
        self,
        x: Tensor,
        token_ids: Tensor | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Routing:
        """Route x of (batch, seq, dim) or (tokens, dim). `mask` is True on real tokens."""
        tokens = Tokens.of(x, self.dim, token_ids, positions, mask)
        if self.uses_positions and not self.training and positions is None and tokens.length == 1:
            raise ValueError(
                "this router's routes depend on position; pass positions= when decoding one token"
            )
        choice = self.route(tokens)
        experts, weights, load = self._tidy(choice, tokens)
        if self.training and torch.is_grad_enabled():
            # FSDP and accelerate move a model's tensors without telling its modules.
            if self._tally.device != weights.device:
                self._move_tally(weights.device)
            weights = _Count.apply(weights, self._tally, load, choice.signal)
            self._remind()
        shape, zero = (*x.shape[:-1], self.top_k), weights.new_zeros(())
        return Routing(
            experts=experts.view(shape),
            weights=weights.view(shape),
            load=load,
            loss=zero.clone() if choice.loss is None else choice.loss,
            capacity=choice.capacity,
            forced=zero if choice.forced is None else choice.forced,
            dropped=zero if choice.dropped is None else choice.dropped,
            probabilities=choice.probabilities,
            candidates=choice.candidates,
        )

    def take_counts(self) -> Tensor:
        """This rank's (2, E) sums of load and signal since the last call."""
        assert self._tally.grad is not None
        counts = self._tally.grad.clone()
        self._tally.grad.zero_()
        return counts

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_experts={self.num_experts}, top_k={self.top_k}"

    def _tidy(self, choice: Choice, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
        expected = (len(tokens.x), self.top_k)
        if choice.experts.shape != expected or choice.weights.shape != expected:
            raise ValueError(
                f"{type(self).__name__}.route must give experts and weights of shape {expected}, "
                f"got {tuple(choice.experts.shape)} and {tuple(choice.weights.shape)}"
            )
        if choice.load is not None:
            return choice.experts, choice.weights, choice.load
        experts = tokens.without_padding(choice.experts.long()).contiguous()
        weights = choice.weights.to(torch.promote_types(choice.weights.dtype, torch.float32))
        return experts, weights.where(experts >= 0, 0).contiguous(), count_load(experts, self.num_experts)

    def _remind(self) -> None:
        if torch.compiler.is_compiling() or not self.needs_updates or self._unbalanced_calls < 0:
            return
        self._unbalanced_calls += 1
        if self._unbalanced_calls == _CALLS_BEFORE_WARNING:
            warnings.warn(
                "quadroute routers are training without balance updates; call "
                "quadroute.update_balance(model) after each optimiser step, or "
                "quadroute.attach(model, optimizer) once, or give a Trainer "
                "callbacks=[quadroute.pretrained.BalanceCallback()]",
                stacklevel=1,
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = [
            (module, *named) for module in self.modules() for named in module.named_buffers(recurse=False)
        ]
        super()._apply(fn, recurse)
        for module, name, old in before:
            new = module.get_buffer(name)
            # bfloat16 cannot hold a bias step of 0.001.
            if new.dtype != old.dtype:
                setattr(module, name, old.to(new.device))
        self._move_tally(fn(self._tally.detach()).device)
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # With assign=True, a checkpoint that was cast whole would otherwise decide the buffers' precision.
        for name, buffer in self.named_buffers(prefix.removesuffix("."), recurse=False):
            if name in state:
                state[name] = state[name].to(buffer.dtype)
        super()._load_from_state_dict(state, prefix, *args)

    def _move_tally(self, device: torch.device) -> None:
        counts = self._tally.grad
        if counts is None or counts.is_meta:
            self._tally = _tally(torch.zeros_like(self._tally, device=device))
        elif counts.device != device:
            self._tally = _tally(counts.to(device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._move_tally(self._tally.device)


def _follow_state(router: Router, _: object) -> None:
    """With assign=True, loading is what takes a router off the meta device."""
    for tensor in (*router.parameters(), *router.buffers())[-1:]:
        router._move_tally(tensor.device)


def _tally(counts: Tensor) -> Tensor:
    tally = torch.zeros_like(counts, requires_grad=True)
    tally.grad = counts
    return tally
