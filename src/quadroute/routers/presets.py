"""The routers that commands know by name."""

from typing import Any, Protocol

from quadroute.routers.base import Router
from quadroute.routers.hash import HashRouter
from quadroute.routers.latin import LatinRouter
from quadroute.routers.simplex import SimplexRouter
from quadroute.routers.topk import TopKRouter


class RouterFactory(Protocol):
    def __call__(
        self, dim: int, num_experts: int, *, top_k: int, token_counts: Any, seed: int, **options: Any
    ) -> Router: ...


def _preset(router: type[Router], *uses: str, **defaults: Any) -> RouterFactory:
    """A factory that passes on only those of `token_counts` and `seed` that `uses` names."""

    def build(
        dim: int,
        num_experts: int,
        *,
        top_k: int,
        token_counts: Any = None,
        seed: int | None = None,
        **options: Any,
    ) -> Router:
        offered = {"token_counts": token_counts, "seed": seed}
        return router(
            dim, num_experts, top_k=top_k, **{name: offered[name] for name in uses}, **defaults | options
        )

    return build


ROUTERS: dict[str, RouterFactory] = {
    "latin": _preset(LatinRouter, "token_counts", "seed"),
    "latin-position": _preset(LatinRouter, "seed", key="position"),
    "switch": _preset(TopKRouter, noise=0.01, capacity_factor=1.25),
    "top-k": _preset(TopKRouter),
    # Its authors' step of 0.001 is for tens of thousands of steps, and lags in short runs.
    "loss-free": _preset(TopKRouter, score="sigmoid", balance="loss-free", rate=0.01),
    "quantile": _preset(TopKRouter, score="sigmoid", balance="quantile"),
    "hash": _preset(HashRouter, "seed"),
    "hash-balanced": _preset(HashRouter, "token_counts", "seed"),
    "simplex": _preset(SimplexRouter, "token_counts", "seed"),
}
