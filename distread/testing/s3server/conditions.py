"""A profile at work: the dice, the rate limit and the shared link. It does no I/O."""

import random
import time
from collections import deque

from .profile import Profile


class Conditions:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.dice = random.Random(profile.seed)
        self._last_second: deque[float] = deque()
        self._link_free_at = 0.0

    def admits(self, in_flight: int) -> bool:
        """Whether one more request fits the store's limits. If so, it counts against the rate."""
        profile, now = self.profile, time.monotonic()
        while self._last_second and self._last_second[0] <= now - 1:
            self._last_second.popleft()
        if 0 < profile.max_in_flight <= in_flight or 0 < profile.max_per_second <= len(self._last_second):
            return False
        self._last_second.append(now)
        return True

    def first_byte_s(self, op: str) -> float:
        profile = self.profile
        median_ms = profile.list_ms if op == "LIST" else profile.ttfb_ms
        wait_ms = median_ms * self.dice.lognormvariate(0, profile.ttfb_sigma)
        return (wait_ms + profile.slow_ms * (self.dice.random() < profile.slow_share)) / 1000

    def next_due(self, due: float, count: int) -> float:
        """When `count` more bytes may go out, on a connection whose last bytes were due at `due`."""
        if self.profile.connection_mb_s:
            due += count / (self.profile.connection_mb_s * 1e6)
        if self.profile.link_mb_s:
            start = max(self._link_free_at, time.monotonic())
            self._link_free_at = start + count / (self.profile.link_mb_s * 1e6)
            due = max(due, self._link_free_at)
        return due
