"""Mixture-of-experts routing for PyTorch. Public names load on first use, so importing costs nothing."""

from importlib import import_module

__version__ = "0.1.0"

_HOMES = {
    "solve": "qp",
    "nnls": "qp",
    "Solution": "qp",
    "Operator": "qp",
    "SolveError": "qp",
    "InfeasibleError": "qp",
    "latin_squares": "latin.squares",
    "Router": "routers.base",
    "Routing": "routers.routing",
    "Tokens": "routers.tokens",
    "Choice": "routers.routing",
    "LatinRouter": "routers.latin",
    "TopKRouter": "routers.topk",
    "HashRouter": "routers.hash",
    "SimplexRouter": "routers.simplex",
    "count_tokens": "routers.vocabulary",
    "update_balance": "routers.balance",
    "attach": "routers.balance",
    "sync_routers": "routers.balance",
    "LinearRouter": "routers.linear",
    "split_experts": "layer.parallel",
    "MoE": "layer.moe",
    "fit_router": "fitting",
    "compare": "commands.compare",
    "train": "commands.train",
    "inspect": "commands.inspect",
    "shrink": "commands.shrink",
    "evaluate": "commands.evaluate",
    "InputError": "runtime.errors",
}
_MODULES = ("pretrained", "testing")

__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES, "__version__"]
