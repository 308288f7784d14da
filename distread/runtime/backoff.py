"""How much of the cap the store will bear: fall on a refusal, then climb. The clock is passed in."""

from __future__ import annotations

import math

_FIRST_WINDOW = 64
_PROBE_EVERY = 100  # successes per extra permit near the store's limit, so about 1% are refused
_CALM_S = 2.0


class Window:
    def __init__(self) -> None:
        self._size = float(_FIRST_WINDOW)
        self._safe = math.inf  # below this it doubles with each round trip
        self._refused_at = -math.inf
        self._grown = True

    def update(self, cap: int, in_flight: int, succeeded: int, throttled: int, now: float) -> int:
        """How many requests the cluster may have in flight now."""
        self._size = min(self._size, cap) if now - self._refused_at < _CALM_S else self._size
        if throttled:
            if self._grown:
                self._safe = self._size / 2
            # What is still in flight after the refusals is what the store accepted.
            self._size = float(max(1, min(int(self._size), in_flight)))
            self._refused_at, self._grown = now, False
        elif succeeded and self._size < cap:
            if now - self._refused_at > _CALM_S:
                self._safe = math.inf
            fast = max(0.0, min(succeeded, self._safe - self._size))
            self._size += fast + (succeeded - fast) / _PROBE_EVERY
            self._grown = True
        return min(cap, int(self._size))
