"""Factorises a transform: the four-step algorithm's matrix, its slabs of columns, and radices."""

import math

from npu.isa.dims import Dim
from npu.isa.instructions import PANEL

# Making the tables of a longer transform would take gigabytes of the host's memory.
LONGEST = 1 << 23
# A stage of radix r takes 4r multiply-adds a point. Past this, Bluestein's method takes fewer.
LARGEST_RADIX = 61
# A slab's operand and result fit in one NPC's L1 together.
_SLAB_POINTS = 32768
# From this length on, both dimensions of the four-step matrix can be whole panels.
_SHORTEST_MATRIX = PANEL * PANEL


def is_smooth(length: int) -> bool:
    return max(prime_factors(length), default=1) <= LARGEST_RADIX


def four_step_shape(length: int) -> tuple[int, int]:
    """The rows and columns of a sequence's matrix. A short one is a single column."""
    if length < _SHORTEST_MATRIX:
        return length, 1
    columns = max(_divisors(length, math.isqrt(length)), key=lambda n: n + n * (n % PANEL == 0))
    return length // columns, columns


def slab_width(points: int, columns: int) -> int:
    """A divisor of `columns`: whole panels if possible, which suits the MME best."""
    widths = _divisors(columns, 2 * _widest(points) - 1)
    return max(widths, key=lambda n: (n % PANEL == 0, n <= _widest(points) and n >= PANEL, n))


def batch_width(points: int, batch: Dim) -> int:
    """As `slab_width`, but a batch that is dynamic, or has no good divisor, is padded instead."""
    if not isinstance(batch, int):
        return PANEL
    width = slab_width(points, batch)
    if width == batch or width >= PANEL:
        return width
    return min(_widest(points), PANEL * math.ceil(batch / PANEL / 8))


def _widest(points: int) -> int:
    return max(_SLAB_POINTS // points // PANEL, 1) * PANEL


def _divisors(number: int, largest: int) -> list[int]:
    return [n for n in range(1, min(number, largest) + 1) if number % n == 0]


def prime_factors(number: int) -> list[int]:
    """In ascending order."""
    found, factor = [], 2
    while factor * factor <= number:
        if number % factor:
            factor += 1
        else:
            found.append(factor)
            number //= factor
    return [*found, number] if number > 1 else found


def radices(length: int, largest: int) -> list[int]:
    """Few and about equal, with the large ones first. Only a prime may exceed `largest`."""
    primes = prime_factors(length)[::-1]
    for count in range(1, len(primes)):
        found = [1] * count
        for prime in primes:
            found[found.index(min(found))] *= prime
        if all(radix <= largest or radix in primes for radix in found):
            return sorted(found, reverse=True)
    return primes or [1]


def smooth_length(least: int) -> int:
    """The first length from `least` on that is a power of two, or 3, 5 or 9 times one."""
    return min(odd << (math.ceil(least / odd) - 1).bit_length() for odd in (1, 3, 5, 9))
