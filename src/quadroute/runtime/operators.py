"""Register kernels as PyTorch operators, which the tensor's device picks and `torch.compile` traces."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

_LIBRARY = torch.library.Library("quadroute", "FRAGMENT")


@cache
def _kernel(module: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(module), name)


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, tuple):
        return tuple(_moved(item, device) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def operator(kernels: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function that only allocates its outputs into an operator.

    The function of the same name in the module `{kernels}_numba` runs on the CPU, and that in
    `{kernels}_triton` on CUDA. Each module loads on first use. Any other device borrows the CPU's kernel.
    """

    def register(shapes: Callable[..., Any]) -> Callable[..., Any]:
        name = shapes.__name__

        def on_cpu(*args: Any) -> Any:
            return _kernel(f"{kernels}_numba", name)(*args)

        def on_cuda(*args: Any) -> Any:
            with torch.cuda.device(args[0].device):
                return _kernel(f"{kernels}_triton", name)(*args)

        def elsewhere(*args: Any) -> Any:
            return _moved(on_cpu(*_moved(args, "cpu")), args[0].device)

        _LIBRARY.define(name + torch.library.infer_schema(shapes, mutates_args=()))
        _LIBRARY.impl(name, on_cpu, "CPU")
        _LIBRARY.impl(name, elsewhere, "CompositeExplicitAutograd")
        if find_spec("triton"):
            _LIBRARY.impl(name, on_cuda, "CUDA")
        torch.library.register_fake(f"quadroute::{name}", shapes, lib=_LIBRARY)
        return getattr(torch.ops.quadroute, name).default

    return register
