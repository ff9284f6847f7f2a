"""The contract that every router must keep, and the known ways of breaking training, as one check."""

import inspect
import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from quadroute.routers.base import Router
from quadroute.routers.routing import Routing

_ROWS, _LENGTH = 4, 24
_WAITING_CALLS = {"item", "tolist", "bincount", "nonzero", "argwhere", "masked_select", "unique"}
_WAITING_CALLS |= {"unique_consecutive", "__bool__", "__int__", "__float__", "__index__"}


class RouterCheckError(AssertionError):
    """`failures` maps the name of each failed check to its reason."""

    def __init__(self, failures: dict[str, str]) -> None:
        super().__init__("".join(f"\n  {name}: {reason}" for name, reason in failures.items()))
        self.failures = failures


def check_router(
    router: Router | Callable[..., Router], *, vocab_size: int = 64, skip: tuple[str, ...] = ()
) -> list[str]:
    """Run every check on copies of a router, on its device. Return their names, or raise `RouterCheckError`.

    A class or function that builds routers is called with nothing, with `(16, 8)`, or `(16, 8, top_k=2)`.
    Token ids are drawn below `vocab_size`. `skip` names checks to leave out.
    """
    if unknown := set(skip) - set(CHECKS):
        raise ValueError(f"cannot skip {', '.join(sorted(unknown))}; the checks are {', '.join(CHECKS)}")
    names, failures = [name for name in CHECKS if name not in skip], {}
    with torch.random.fork_rng(range(torch.cuda.device_count())), torch.enable_grad():
        trial = _Trial(_build(router), _build(router), vocab_size)
        for name in names:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "quadroute routers are training without")
                    CHECKS[name](trial)
            except Exception as error:
                failures[name] = error
    if failures:
        reasons = {name: f"{type(error).__name__}: {error}" for name, error in failures.items()}
        reasons = {name: reason.removeprefix("AssertionError: ") for name, reason in reasons.items()}
        raise RouterCheckError(reasons) from next(iter(failures.values()))
    return names


def _build(source: Router | Callable[..., Router]) -> Router:
    if isinstance(source, Router):
        return source
    if callable(source) and not isinstance(source, torch.nn.Module):
        for sizes, options in (((), {}), ((16, 8), {}), ((16, 8), {"top_k": 2})):
            try:
                inspect.signature(source).bind(*sizes, **options)
            except TypeError:
                continue
            if isinstance(router := source(*sizes, **options), Router):
                return router
    raise TypeError(f"check_router takes a quadroute.Router, or a function that builds one; got {source!r}")


@dataclass(frozen=True)
class _Trial:
    original: Router
    rebuilt: Router
    vocab_size: int

    @property
    def device(self) -> torch.device:
        return self.original._tally.device

    def router(self, training: bool = True, steps: int = 2) -> Router:
        """A float32 copy that has had some balance updates, so that its state matters."""
        router = deepcopy(self.original).float().train()
        router.take_counts()
        for seed in range(steps):
            _step(router, *self.batch(100 + seed))
            _update(router)
        router.zero_grad()
        return router.train(training)

    def both_modes(self) -> tuple[Router, Router]:
        return self.router(), self.router(training=False)

    def batch(self, seed: int = 0, rows: int = _ROWS, length: int = _LENGTH) -> tuple[Tensor, Tensor]:
        """Features that bfloat16 holds exactly, leaning one way so that loads are uneven, and token ids."""
        draw: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}
        x = torch.randn(rows, length, self.original.dim, **draw) + torch.randn(self.original.dim, **draw)
        ids = torch.randint(self.vocab_size, (rows, length), **draw)
        return x.bfloat16().float().to(self.device), ids.to(self.device)


def _route(router: Router, x: Tensor, ids: Tensor, **given: Any) -> Routing:
    torch.manual_seed(0)
    return router(x, token_ids=ids, **given)


def _task_loss(routing: Routing) -> Tensor:
    return (routing.weights * (routing.experts + 1).sin()).sum()


def _step(router: Router, x: Tensor, ids: Tensor, **given: Any) -> Routing:
    routing = _route(router, x, ids, **given)
    (_task_loss(routing) + routing.loss).backward()
    return routing


@torch.no_grad()
def _update(router: Router) -> None:
    """`update_balance` without its all-reduce, so that one rank of a job can check a router alone."""
    router.balance(*router.take_counts())


def _state(router: Router) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in (*router.parameters(), *router.buffers())]


def _gradients(router: Router) -> list[Any]:
    return [parameter.grad for parameter in router.parameters() if parameter.requires_grad]


def _require(holds: Any, reason: str) -> None:
    if not holds:
        raise AssertionError(reason)


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(torch.equal(one, other) for one, other in zip(first, second, strict=True))


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5)


def _alike(first: Routing, second: Routing, here: Any = ..., there: Any = ...) -> bool:
    """Whether the tokens `here` in one routing get the experts and weights of those `there` in another."""
    same = torch.equal(first.experts[here].flatten(), second.experts[there].flatten())
    return same and _close(first.weights[here].flatten(), second.weights[there].flatten())


def _contract(trial: _Trial) -> None:
    for router in trial.both_modes():
        x, ids = trial.batch()
        for batch in (x, ids), (x[0], ids[0]), (x[:1, :2], ids[:1, :2]), (x * 0, ids * 0), (x * 1e3, ids):
            routing = _route(router, *batch)
            experts, count = routing.experts, router.num_experts
            _require(((experts >= -1) & (experts < count)).all(), f"experts must be from -1 to {count - 1}")
            uses = (experts[..., None] == torch.arange(count, device=trial.device)).sum(-2).flatten(0, -2)
            _require(uses.max() <= 1, "a token has the same expert twice")
            _require(torch.equal(uses.sum(0), routing.load), "load is not the number of tokens per expert")
            _require(routing.weights.isfinite().all(), "a weight is not finite")
            _require(not routing.weights[experts < 0].any(), "an empty slot has a weight")
            _require(routing.loss.ndim == 0 and routing.loss.isfinite(), "loss must be one finite number")


def _capacity(trial: _Trial) -> None:
    router = trial.router()
    for x, ids in trial.batch(), trial.batch(rows=1, length=2):
        routing, crowded = _route(router, x, ids), _route(router, x[:1, :1].expand_as(x), ids * 0)
        _require(routing.capacity == crowded.capacity, "capacity must depend on the input's shape alone")
        if routing.capacity is not None:
            most = max(routing.load.max(), crowded.load.max())
            _require(most <= routing.capacity, "an expert has more tokens than the stated capacity")
            _require(routing.capacity <= ids.numel(), "capacity must be clamped to the number of tokens")


def _pure_forward(trial: _Trial) -> None:
    for router in trial.both_modes():
        before, first = _state(router), _route(router, *trial.batch())
        _route(router, *trial.batch(1))
        same = _equal(before, _state(router)) and _alike(first, _route(router, *trial.batch()))
        _require(same, "a forward pass changed the router; change state only in balance()")


def _padding(trial: _Trial) -> None:
    x, ids = trial.batch()
    starts = torch.tensor([0, 7, 3, 0], device=trial.device)[:, None]
    places = torch.arange(_LENGTH + 7, device=trial.device)
    mask = (places >= starts) & (places < starts + _LENGTH)
    padded = x.new_full((*mask.shape, x.shape[-1]), torch.nan).masked_scatter(mask[..., None], x)
    padded_ids = torch.full_like(mask, -100, dtype=torch.int64).masked_scatter(mask, ids)
    for training in (True, False):
        router, other = trial.router(training), trial.router(training)
        call = _step if training else _route
        plain, wide = call(router, x, ids), call(other, padded, padded_ids, mask=mask)
        _require((wide.experts[~mask] == -1).all(), "padding was given an expert")
        _require(_alike(plain, wide, there=mask), "padding changed a real token's route")
        _require(_close(plain.loss, wide.loss), "padding changed the loss; average with tokens.mean()")
        _require(_close(router.take_counts(), other.take_counts()), "padding changed the load or the signal")


def _empty_batch(trial: _Trial) -> None:
    x, ids = trial.batch()
    for batch, mask in ((x, ids), ids < 0), ((x[:, :0], ids[:, :0]), None), ((x[:0], ids[:0]), None):
        router = trial.router()
        before, routing = _state(router), _step(router, *batch, mask=mask)
        _update(router)
        _require(routing.loss == 0, "a batch with no real token must have zero loss")
        finite = all(gradient is None or gradient.isfinite().all() for gradient in _gradients(router))
        _require(finite, "a batch with no real token gave gradients that are not finite")
        _require(_equal(before, _state(router)), "balance() changed the state although it saw no token")


def _checkpointing(trial: _Trial) -> None:
    x, ids = trial.batch()
    for reentrant in (True, False):
        plain, router = trial.router(), trial.router()
        passes: list[Routing] = []

        def loss(x: Tensor, router: Router = router, passes: list[Routing] = passes) -> Tensor:
            passes.append(router(x, token_ids=ids))
            return _task_loss(passes[-1]) + passes[-1].loss + 0 * x.sum()

        first = _step(plain, x, ids)
        torch.manual_seed(0)
        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            checkpoint(loss, x.clone().requires_grad_(), use_reentrant=reentrant).backward()
        _require(all(_alike(first, again) for again in passes), "the recomputed routes differ from the first")
        _update(plain)
        _update(router)
        _require(_equal(_state(plain), _state(router)), "recomputation changed the next balance update")


def _validation(trial: _Trial) -> None:
    plain, validated = trial.router(), trial.router(training=False)
    _route(validated, *trial.batch(1, rows=16))
    for router in (plain, validated.train()):
        _step(router, *trial.batch())
        _update(router)
    _require(_equal(_state(plain), _state(validated)), "validation tokens changed the next balance update")


def _precision(trial: _Trial) -> None:
    x, ids = trial.batch(rows=16)
    for router in trial.both_modes():
        cast = deepcopy(router).bfloat16()
        full = _route(router.bfloat16().float(), x, ids)
        reason = "routes differ from float32's; score in float32, as LinearRouter.logits does"
        with torch.autocast(trial.device.type, torch.bfloat16):
            _require(_alike(full, _route(router, x, ids)), f"under autocast, {reason}")
        _require(_alike(full, _route(cast, x.bfloat16(), ids)), f"in bfloat16, {reason}")


def _unbiased_weights(trial: _Trial) -> None:
    router, batch = trial.router(training=False), trial.batch()
    before = _route(router, *batch).dense()
    for name, buffer in router.named_buffers():
        if name.endswith("bias"):
            buffer += 2
    _require(_close(before, _route(router, *batch).dense()), "adding 2 to every bias changed the weights")


def _task_gradient(trial: _Trial) -> None:
    router = trial.router()
    _task_loss(_route(router, *trial.batch())).backward()
    sizes = [gradient.abs().max() for gradient in _gradients(router) if gradient is not None]
    learns = not _gradients(router) or any(size > 1e-4 for size in sizes)
    _require(learns, "the weights give the router no gradient; do not renormalise a single weight")


def _idle_experts(trial: _Trial) -> None:
    router = trial.router()
    _step(router, *trial.batch(rows=1, length=1))
    reached = all(gradient is not None and gradient.isfinite().all() for gradient in _gradients(router))
    _require(reached, "a parameter got no finite gradient from a one-token batch, so DDP would wait for it")


def _causality(trial: _Trial) -> None:
    (x, ids), (other_x, other_ids) = trial.batch(), trial.batch(1)
    for router in trial.both_modes():
        for kept in (_LENGTH - 1, _LENGTH // 2, 1):
            later = torch.arange(_LENGTH, device=trial.device) >= kept
            changed = _route(router, x.where(~later[:, None], 3 * other_x), ids.where(~later, other_ids))
            early = (slice(None), slice(kept))
            _require(_alike(_route(router, x, ids), changed, early, early), "a later token changed a route")


def _decoding(trial: _Trial) -> None:
    router, (x, ids) = trial.router(training=False), trial.batch()
    full = _route(router, x, ids)
    for place in range(_LENGTH):
        one = (slice(place % _ROWS, place % _ROWS + 1), slice(place, place + 1))
        given = {"positions": torch.full_like(ids[one], place)} if router.uses_positions else {}
        _require(
            _alike(full, _route(router, x[one], ids[one], **given), one),
            "in eval mode a token alone is routed unlike in its batch; if by position, set uses_positions",
        )


class _WatchForWaits(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        keys = (args[1] if isinstance(args[1], tuple) else args[1:]) if name == "__getitem__" else ()
        masked = any(isinstance(key, Tensor) and key.dtype == torch.bool for key in keys)
        _require(not masked, "indexing by a boolean mask makes the host wait for a GPU")
        _require(name not in _WAITING_CALLS, f"{name} makes the host wait for a GPU")
        return func(*args, **kwargs or {})


def _no_host_wait(trial: _Trial) -> None:
    router, (x, ids) = trial.router(), trial.batch()
    with _WatchForWaits():
        _step(router, x, ids, mask=ids > 0)
        _update(router)


def _separate_layers(trial: _Trial) -> None:
    router, other = trial.router(), trial.router()
    before = _route(router, *trial.batch())
    _step(other, *trial.batch(1, rows=16))
    _update(other)
    after = _route(router, *trial.batch())
    _require(_alike(before, after) and _close(before.loss, after.loss), "two layers share their loads")


def _saved_state(trial: _Trial) -> None:
    router, loaded = trial.router(steps=8), deepcopy(trial.rebuilt).float()
    loaded.load_state_dict(router.state_dict())
    for training in (True, False):
        routings = [_route(each.train(training), *trial.batch(rows=16)) for each in (router, loaded)]
        _require(_alike(*routings), "state_dict() misses state that routing reads; make it a buffer")


def _reset(trial: _Trial) -> None:
    states = []
    for rubbish in (0, 1):
        router = trial.router(steps=0).to_empty(device=trial.device)
        for tensor in (*router.parameters(), *router.buffers()):
            tensor.detach().fill_(rubbish)
        torch.manual_seed(0)
        router.reset_parameters()
        states.append(_state(router))
    _require(_equal(*states), "reset_parameters() leaves a parameter or buffer unset")


CHECKS: dict[str, Callable[[_Trial], None]] = {
    check.__name__.removeprefix("_"): check
    for check in (
        _contract, _capacity, _pure_forward, _padding, _empty_batch, _checkpointing, _validation, _precision,
        _unbiased_weights, _task_gradient, _idle_experts, _causality, _decoding, _no_host_wait,
        _separate_layers, _saved_state, _reset,
    )
}  # fmt: skip
