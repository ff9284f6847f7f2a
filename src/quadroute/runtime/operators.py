"""Define PyTorch operators, which the tensor's device picks a kernel for and `torch.compile` traces."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch
from torch.autograd import forward_ad

from quadroute._compat import keep_at_exit, spare_compiler_import

Function = Callable[..., Any]

_LIBRARY = torch.library.Library("quadroute", "FRAGMENT")


def uses_triton(device: torch.device) -> bool:
    """Whether tensors on `device` get the Triton kernels, which a user asks for with QUADROUTE_TRITON=1."""
    return device.type == "cuda" and os.environ.get("QUADROUTE_TRITON") == "1"


@dataclass(frozen=True)
class Forms:
    """The ways to compute one operator, which give the same answers."""

    definition: Function
    cpu: Function | None
    load_triton: Callable[[], Function] | None


FORMS: dict[torch.library.CustomOpDef, Forms] = {}


def define_operator(
    *,
    shapes: Function | None = None,
    cpu: Function | None = None,
    load_triton: Callable[[], Function] | None = None,
    host_waits: bool = False,
) -> Callable[[Function], torch.library.CustomOpDef]:
    """Make an operator of a function in plain torch, which defines it and runs wherever no kernel does.

    `cpu` is a kernel for the CPU. `load_triton` returns one for a GPU; it is called only where `uses_triton`,
    since Triton may be absent. `shapes` allocates the outputs for a tracer, if the definition cannot.
    Every form takes a tensor first, and returns new contiguous tensors. `host_waits` says that a form reads
    a GPU's values on the host, so that `torch.compile` must keep the operator out of CUDA graphs.
    """
    tags = [torch.Tag.cudagraph_unsafe] if host_waits else []

    def define(definition: Function) -> torch.library.CustomOpDef:
        def on_gpu(first: torch.Tensor, *rest: Any) -> Any:
            if load_triton is None or not uses_triton(first.device):
                return definition(first, *rest)
            with torch.cuda.device(first.device):
                return load_triton()(first, *rest)

        name = f"quadroute::{definition.__name__}"
        defined = torch.library.custom_op(name, definition, mutates_args=(), tags=tags)
        defined.register_fake(shapes or definition)
        defined.register_kernel("cpu", cpu or definition)
        defined.register_kernel("cuda", on_gpu)
        keep_at_exit(defined)
        spare_compiler_import(defined)
        FORMS[defined] = Forms(definition, cpu, load_triton)
        return defined

    return define


def is_intercepted(values: tuple[Any, ...]) -> bool:
    """Whether a tracer or a transform is watching. It would take a result from NumPy for a constant."""
    return bool(
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function(values)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def operator(kernels: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn a function that only allocates its outputs into an operator.

    The function of the same name in the module `{kernels}_numba` runs on the CPU, that in `{kernels}_triton`
    where `uses_triton`, and that in `{kernels}_torch` everywhere else. Each module loads on first use.
    """

    def register(shapes: Callable[..., Any]) -> Callable[..., Any]:
        name = shapes.__name__

        def run(*args: Any) -> Any:
            if args[0].is_cpu:
                return _kernel(kernels, "numba", name)(*args)
            if not uses_triton(args[0].device):
                return _kernel(kernels, "torch", name)(*args)
            with torch.cuda.device(args[0].device):
                return _kernel(kernels, "triton", name)(*args)

        _LIBRARY.define(name + torch.library.infer_schema(shapes, mutates_args=()))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"quadroute::{name}", shapes, lib=_LIBRARY)
        registered = getattr(torch.ops.quadroute, name).default

        @wraps(shapes)
        def call(*args: Any) -> Any:
            # The dispatcher costs more than a small kernel, and only a tracer needs it.
            is_plain = not is_intercepted(args) and type(args[0]) is torch.Tensor and not args[0].is_meta
            return run(*args) if is_plain else registered(*args)

        return call

    return register


@cache
def _kernel(kernels: str, back_end: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f"{kernels}_{back_end}"), name)
