"""From the ranges that a read needs to the requests that it sends."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from distread.errors import ArgumentError
from distread.ranges import Range, Ranges, merge

MAX_REQUEST_BYTES = 64 << 20


class Limits(NamedTuple):
    gap: int
    request_size: int


def coalescing_limits(ttfb_s: float, bytes_per_s: float, utilisation: float = 0.9) -> Limits:
    """`(gap, request_size)` in bytes.

    A hole smaller than `gap` takes less time to read than a new request takes to start. A request of
    `request_size` keeps its connection busy for `utilisation` of its life.
    """
    if not (0 <= ttfb_s < float("inf") and 0 < bytes_per_s < float("inf") and 0 < utilisation < 1):
        raise ArgumentError("coalescing_limits needs ttfb_s >= 0, bytes_per_s > 0 and 0 < utilisation < 1")
    gap = ttfb_s * bytes_per_s
    return Limits(round(gap), max(1, min(MAX_REQUEST_BYTES, round(gap * utilisation / (1 - utilisation)))))


def coalesce(ranges: Iterable[Range], limits: Limits) -> Ranges:
    """Bridge small holes, then cut long runs into equal requests."""
    requests: list[Range] = []
    for start, end in merge(ranges, limits.gap):
        size = end - start
        count = -(-size // limits.request_size)
        requests += [(start + size * n // count, start + size * (n + 1) // count) for n in range(count)]
    return tuple(requests)
