"""Build the solver's Triton kernels for GPUs that need not be present.

python -m tests.qp.direct.compile_kernels 80 90
"""

import torch
from triton.runtime.jit import JITFunction

from quadroute.qp.direct.gpu import launch
from quadroute.qp.problem.settings import Settings
from tests.triton_compile import compile_only

if __name__ == "__main__":
    JITFunction.run = compile_only
    for size, dtype, simplex in ((5, torch.float64, False), (256, torch.float32, True)):
        A, b = torch.eye(size, dtype=dtype)[None], torch.ones(4, size, dtype=dtype)
        settings = Settings(simplex=simplex, single=dtype == torch.float32)
        launch.solve_on_device(A, b, settings)
        launch.adjoint_on_device(A, settings, b, b)
