"""Build a router from a user's class or function."""

import inspect
from collections.abc import Callable
from typing import Any

from quadroute.routers.base import Router
from quadroute.runtime.errors import InputError


def build_router(
    factory: Callable[..., Any], dim: int, num_experts: int, *, top_k: int, **offered: Any
) -> Router:
    """Pass those of `top_k` and `offered` that the factory names, and check what it built."""
    options, parameters = {"top_k": top_k, **offered}, inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        options = {name: value for name, value in options.items() if name in parameters}
    router = factory(dim, num_experts, **options)
    if not isinstance(router, Router):
        raise InputError(f"the factory gave a {type(router).__name__}, not a quadroute.Router")
    if (router.num_experts, router.top_k) != (num_experts, top_k):
        raise InputError(
            f"the router picks {router.top_k} of {router.num_experts} experts, "
            f"but the model needs {top_k} of {num_experts}"
        )
    return router
