"""Which requests deserve a second copy. The clock is passed in."""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol, TypeVar

TICK_S = 0.015
HEDGE_SHARE = 0.03
PATIENCE_TTFBS = 4.0  # about the 99th percentile of a healthy store
_LEAST_PATIENCE_S = 0.03


class Watched(Protocol):
    quiet_s: float  # how long nothing has arrived, counting only time in which we could have noticed

    def patience_s(self) -> float: ...


W = TypeVar("W", bound=Watched)


def starved(elapsed_s: float) -> bool:
    """A tick this late means that our own CPU is behind."""
    return elapsed_s > 3 * TICK_S


def stragglers(watched: Collection[W], elapsed_s: float) -> list[W]:
    """Advance by one tick that took `elapsed_s`, and name those that are overdue."""
    if starved(elapsed_s):
        return []
    overdue = []
    for request in watched:
        request.quiet_s += min(elapsed_s, 1.2 * TICK_S)
        if request.quiet_s > _LEAST_PATIENCE_S and request.quiet_s > request.patience_s():
            overdue.append(request)
    # When most of many are late, the store or the link is slow, and more requests would not help.
    return [] if len(overdue) > max(16, len(watched) / 2) else overdue


def within_budget(hedges: float, requests: float) -> bool:
    return hedges + 1 <= HEDGE_SHARE * (requests - hedges)
