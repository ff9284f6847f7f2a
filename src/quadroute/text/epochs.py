"""The order in which windows are trained on."""

import numpy as np
import torch
from torch import Tensor


class Epochs:
    """The windows in a new order each epoch. A batch depends on its step alone, so a run can resume."""

    def __init__(self, windows: Tensor, size: int, *, seed: int) -> None:
        self._windows, self._size, self._seed = windows, size, seed
        self._epoch, self._order = -1, torch.empty(0)

    def __getitem__(self, step: int) -> Tensor:
        epoch, index = divmod(step, len(self._windows) // self._size)
        if epoch != self._epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(len(self._windows))
            self._epoch, self._order = epoch, torch.from_numpy(order).to(self._windows.device)
        return self._windows[self._order[index * self._size : (index + 1) * self._size]].long()
