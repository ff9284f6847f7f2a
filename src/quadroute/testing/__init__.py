"""The contract that every router must keep, and the known ways of breaking training, as one check."""

import inspect
from collections.abc import Callable

import torch

from quadroute.routers.base import Router
from quadroute.testing.checks import CHECKS
from quadroute.testing.harness import Trial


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
        trial = Trial(_build(router), _build(router), vocab_size)
        for name in names:
            try:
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
