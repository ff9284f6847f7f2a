"""Build the solver's Triton kernels for a GPU that need not be present: `python compile_kernels.py 80 90`.

The launches are the real ones, with each kernel replaced by its compilation.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from quadroute.qp.gpu import launch
from quadroute.qp.records import Batch, Settings


class Compiling:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps, **constants):
        signature = dict(zip(self.kernel.arg_names, map(mangle_type, arguments), strict=False))
        source = ASTSource(self.kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        for capability in map(int, sys.argv[1:]):
            target = GPUTarget("cuda", capability, 32)
            if triton.compile(source, target=target, options={"num_warps": num_warps}).asm["cubin"]:
                print(f"{self.kernel.__name__}:sm_{capability}")


if __name__ == "__main__":
    for name in ("check_kernel", "solve_kernel", "adjoint_kernel"):
        setattr(launch, name, Compiling(getattr(launch, name)))
    for size, dtype, simplex in ((5, torch.float64, False), (256, torch.float32, True)):
        batch = Batch(torch.eye(size, dtype=dtype)[None], torch.ones(4, size, dtype=dtype), None, None, None)
        settings = Settings(simplex=simplex, single=dtype == torch.float32)
        launch.solve_on_device(batch, settings)
        launch.adjoint_on_device(batch, settings, batch.vector, batch.vector)
