"""Move tokens to their experts' rows and back."""

from dataclasses import dataclass

from torch import Tensor

from quadroute.layer.rows import gather_rows, number_rows, sum_rows


@dataclass(frozen=True)
class Layout:
    """Which row holds which pick. With a capacity every expert has that many rows, and `ends` is None."""

    slots: Tensor
    places: Tensor
    ends: Tensor | None

    @classmethod
    def of(cls, experts: Tensor, num_experts: int, capacity: int | None) -> "Layout":
        slots, places, ends = number_rows(experts, num_experts, capacity)
        return cls(slots, places, ends if capacity is None else None)

    def dispatch(self, x: Tensor) -> Tensor:
        return gather_rows(x, self.slots, self.places)

    def combine(self, rows: Tensor) -> Tensor:
        return sum_rows(rows, self.slots, self.places)
