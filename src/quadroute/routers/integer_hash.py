"""An integer hash that gives the same value on every device and in every kernel."""

from typing import Any

LOW_BITS = 2**31 - 1
MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39)


def scramble(value: Any) -> Any:
    """Mix int64 values into [0, 2**31). No product overflows."""
    value = (value & LOW_BITS) * MULTIPLIERS[0] & LOW_BITS
    value = (value ^ (value >> 15)) * MULTIPLIERS[1] & LOW_BITS
    return value ^ (value >> 15)
