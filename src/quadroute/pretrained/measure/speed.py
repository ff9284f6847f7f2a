"""Tokens a second of a checkpoint's stock layers, timed one layer at a time so that any size can be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor

from quadroute.pretrained.model.streaming import Stream
from quadroute.runtime.device import seconds
from quadroute.runtime.progress import track

_PROMPT_REPEATS = 3
_SINGLE_TOKENS = 9


@dataclass(frozen=True)
class Speed:
    """Tokens a second for a whole prompt, and for one token at a time with an empty context."""

    prompt: float
    decode: float


def measure_speeds(streams: Sequence[Stream], prompt: Tensor) -> list[Speed]:
    """The models take turns layer by layer, so a busy spell on the machine slows them alike."""
    hidden = [stream.embed(prompt) for stream in streams]
    times = torch.zeros(len(streams), 2)
    for index in track(range(len(streams[0])), "Timing"):
        for which, stream in enumerate(streams):
            run, x = partial(stream.run_stock, stream.layer(index), index), hidden[which]
            hidden[which] = run(x, len(x))
            times[which, 0] += _time(partial(run, length=len(x)), [x] * _PROMPT_REPEATS)
            # A different token each time, or the same few experts would stay in cache.
            times[which, 1] += _time(partial(run, length=1), x[-_SINGLE_TOKENS:].split(1))
    for which, stream in enumerate(streams):
        times[which] += _time(stream.logits, hidden[which][-_SINGLE_TOKENS:].split(1))
    return [Speed(len(prompt) / whole, 1 / single) for whole, single in times.tolist()]


def _time(call: Callable[[Tensor], Tensor], inputs: Sequence[Tensor]) -> float:
    return median(seconds(partial(call, x), x.device) for x in inputs)
