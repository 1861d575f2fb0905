"""Lets each rank read only its share of a file, and still check the whole."""

from typing import Protocol

import numpy as np

_POLYNOMIAL = 0xEDB88320  # This is CRC-32's polynomial, lowest power first.


class Ranks(Protocol):
    """The processes that divide the reading between them. Each must make the same calls."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather[T](self, value: T) -> list[T]: ...

    def total(self, counts: np.ndarray) -> np.ndarray: ...


class _Alone:
    rank, size = 0, 1

    def gather[T](self, value: T) -> list[T]:
        return [value]

    def total(self, counts: np.ndarray) -> np.ndarray:
        return counts


ALONE: Ranks = _Alone()


def carried(checksum: int, following: int) -> int:
    """Shifts a part's CRC-32 past the `following` bytes. A file's CRC-32 is the XOR of its parts' shifted checksums."""
    power = 1 << 23  # x^8
    while following:
        checksum = _times(checksum, power) if following & 1 else checksum
        power, following = _times(power, power), following >> 1
    return checksum


def _times(first: int, second: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= second * (first >> bit & 1)
        second = second >> 1 ^ _POLYNOMIAL * (second & 1)
    return product
