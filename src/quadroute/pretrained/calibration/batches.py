"""Lay windows end to end, in runs of one padded length, so that hidden states are a single matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from quadroute.pretrained.calibration.windows import SUPPLEMENT, Window

_LENGTH_STEP = 32
_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Batches:
    """Padding is on the right, where causal attention hides it with no mask."""

    ids: Tensor  # (positions,)
    real: Tensor  # False on padding
    predicts: Tensor  # True where the next token is scored
    sources: Tensor
    lengths: list[int]  # padded, one for each window

    @classmethod
    def of(cls, windows: Sequence[Window], device: torch.device) -> "Batches":
        ids, real, predicts, sources, lengths = [], [], [], [], []
        for window in sorted(windows, key=lambda window: -len(window.ids)):
            padding = -len(window.ids) % _LENGTH_STEP if len(window.ids) > 1 else 0
            lengths.append(len(window.ids) + padding)
            ids += window.ids + [0] * padding
            real += [True] * len(window.ids) + [False] * padding
            predicts += window.scored[1:] + [False] * (padding + 1)
            sources += [window.source] * lengths[-1]
        columns = (torch.tensor(column, device=device) for column in (ids, real, predicts, sources))
        return cls(next(columns), next(columns), next(columns), next(columns), lengths)

    def spans(self) -> Iterator[tuple[slice, int]]:
        """Runs of positions that make one batch each, with the length of their windows."""
        start = 0
        for length, equal in groupby(self.lengths):
            stop = start + length * len(list(equal))
            step = length * max(1, _BATCH_TOKENS // length)
            yield from ((slice(first, min(first + step, stop)), length) for first in range(start, stop, step))
            start = stop

    @property
    def labels(self) -> Tensor:
        """The scored tokens, in order."""
        return self.ids.roll(-1)[self.predicts]

    @property
    def from_text(self) -> Tensor:
        """True on real tokens, but for those of the supplement."""
        return self.real & (self.sources != SUPPLEMENT)

    def fitted_on(self, index: int, layers: int) -> Tensor:
        """True on the tokens that a layer is fitted on.

        Windows of one token are there to protect attention sinks, which form early. Later they would only
        distort the fit, so they count in the first half of the layers.
        """
        fitted = self.real.clone()
        if 2 * index >= layers:
            fitted[len(fitted) - self.lengths.count(1) :] = False
        return fitted
