"""Mutually orthogonal Latin squares of any order."""

from functools import lru_cache, reduce
from itertools import count as count_up
from operator import index

import numpy as np
from sympy import ZZ, factorint
from sympy.polys.galoistools import gf_irreducible_p

from quadroute.runtime.errors import InputError, check_range

MAX_ORDER = 1024
MAX_ENTRIES = 2**28


@lru_cache(maxsize=8)
def _field(prime: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """The addition and multiplication tables of GF(prime ** degree); an element's digits are a polynomial."""
    places = prime ** np.arange(degree)
    digits = np.arange(prime**degree)[:, None] // places % prime
    modulus = next(
        digits[n] for n in count_up(1) if gf_irreducible_p([1, *digits[n, ::-1].tolist()], prime, ZZ)
    )
    shifts = [digits]
    for _ in range(degree - 1):
        last = shifts[-1]
        shifts.append((np.pad(last[:, :-1], ((0, 0), (1, 0))) - last[:, -1:] * modulus) % prime)
    add = (digits[:, None] + digits) % prime @ places
    multiply = np.tensordot(digits, np.stack(shifts), 1) % prime @ places
    return add.astype(np.int32), multiply.astype(np.int32)


def square_count(n: int) -> int:
    """How many orthogonal squares of order n we can build: one less than its smallest prime-power factor."""
    return int(min((prime**degree for prime, degree in factorint(n).items()), default=2)) - 1


def latin_squares(n: int, count: int | None = None) -> np.ndarray:
    """`count` mutually orthogonal Latin squares of order n, as int32 of shape (count, n, n).

    Square s of a prime power is `i + (s + 1) * j` in the finite field; other orders take the MacNeish
    product of their factors' squares. `count=None` gives all that this construction has.
    """
    n = index(n)
    check_range("the order", n, 1, MAX_ORDER)
    count = square_count(n) if count is None else index(count)
    check_range(f"count, for order {n},", count, 1, square_count(n))
    if count * n * n > MAX_ENTRIES:
        raise InputError(
            f"{count} squares of order {n} pass the limit of {MAX_ENTRIES:,} entries; lower count"
        )
    factors = [_field_squares(int(prime), int(degree), count) for prime, degree in factorint(n).items()]
    return reduce(_macneish_product, factors) if factors else np.zeros((1, 1, 1), np.int32)


def _field_squares(prime: int, degree: int, count: int) -> np.ndarray:
    add, multiply = _field(prime, degree)
    squares = np.empty((count, *add.shape), np.int32)
    for square, columns in zip(squares, multiply[1 : count + 1], strict=True):
        add.take(columns, axis=1, out=square, mode="clip")  # The default mode writes to a copy first.
    return squares


def _macneish_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    order = first.shape[1] * second.shape[1]
    product = first[:, :, None, :, None] * second.shape[1] + second[:, None, :, None, :]
    return product.reshape(len(first), order, order)
