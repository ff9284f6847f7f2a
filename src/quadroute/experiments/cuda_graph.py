"""Replay a training step as one CUDA graph: a small model otherwise waits on kernel launches."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from quadroute.runtime.progress import announce

_WARM_UP_STEPS = 3


class GraphedStep:
    """Calls `step` as usual a few times, then records and replays it.

    A step that makes the host wait cannot be recorded, so it goes on being called as usual.
    """

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self._step = step
        self._calls = 0
        self._waits = False
        self._stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Tensor) -> Tensor:
        self._calls += 1
        if self._calls <= _WARM_UP_STEPS:
            return self._warm_up(batch)
        if self._waits:
            return self._step(batch)
        if self.graph is None:
            self.graph, self._batch = torch.cuda.CUDAGraph(), batch.clone()
            with torch.cuda.graph(self.graph, stream=self._stream):
                self._output = self._step(self._batch)
        self._batch.copy_(batch)
        self.graph.replay()
        return self._output

    def _warm_up(self, batch: Tensor) -> Tensor:
        torch.cuda.synchronize()
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._step(batch)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize()
        # Only the last call counts: the first ones also compile kernels and set up the optimiser.
        waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
        if waits and self._calls == _WARM_UP_STEPS:
            self._waits = True
            announce(f"no CUDA graph: the step waits for the GPU at {waits[0].filename}:{waits[0].lineno}")
        return output
