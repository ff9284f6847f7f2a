"""Seating on any other device. It is sequential and reads little, so the CPU does it."""

from typing import Any

from torch import Tensor

from quadroute.routers.seats import seats_numba


def seat(scores: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    on_host: list[Any] = [value.cpu() if isinstance(value, Tensor) else value for value in others]
    chosen, load = seats_numba.seat(scores.cpu(), *on_host)
    return chosen.to(scores.device), load.to(scores.device)
