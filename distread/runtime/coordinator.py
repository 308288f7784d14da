"""The cluster's one budget, as a state machine: reports in, leases out, the clock passed in.

It keeps one thing true: the permits that members may be using never sum to more than the cap. A
permit counts against a member from the moment it is granted until that member reports it given up,
or its lease runs out.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from distread.runtime.backoff import Window
from distread.storage.profiles import default_cap

LEASE_S = 3.0  # a member that hears nothing for this long starts no more requests
_FORGET_S = LEASE_S + 2.0
_TAKEOVER_S = 1.0  # time for the members of a lost coordinator to report what they hold
_RATE_BURST = 0.04  # of a second's requests; the refill leaves room for it and for late arrivals
_RATE_REFILL = 0.9


class Report(NamedTuple):
    member: str
    held: int  # the most permits that it can be using until the reply arrives
    in_flight: int
    waiting: int
    cap: int | None = None
    rate: float | None = None
    succeeded: int = 0  # these three since its last report
    throttled: int = 0
    retry_after_s: float = 0.0
    spent: Mapping[str, float] = {}  # USD so far, by read that has a budget


class Lease(NamedTuple):
    permits: int
    starts: float  # how many requests it may begin before its next report
    pause_s: float
    poll_s: float  # how soon a member that wants more may ask again
    spent: Mapping[str, float]  # by the other members


@dataclass
class _Member:
    report: Report
    heard_at: float
    account: int = 0
    served_at: float = field(default=-math.inf)

    @property
    def demand(self) -> int:
        return self.report.in_flight + self.report.waiting


class Coordinator:
    def __init__(self) -> None:
        self._members: dict[str, _Member] = {}
        self._window = Window()
        self._frozen_until = self._paused_until = -math.inf
        self._tokens = 1.0
        self._refilled_at = -math.inf
        self._spent: dict[str, dict[str, float]] = {}

    def sync(self, report: Report, now: float) -> Lease:
        member = self._record(report, now)
        members = self._members.values()
        cap = min((m.report.cap for m in members if m.report.cap), default=default_cap(len(members)))
        in_flight = sum([m.report.in_flight for m in members])
        cap = self._window.update(cap, in_flight, report.succeeded, report.throttled, now)
        if report.retry_after_s:
            self._paused_until = max(self._paused_until, now + report.retry_after_s)

        free = cap - sum([m.account for m in members if m is not member])
        permits = max(0, min(self._share(member, cap), free))
        if now < self._frozen_until:
            permits = min(permits, report.held)
        starts = self._take_tokens(min(report.waiting, max(0, permits - report.in_flight)), member, now)
        member.account = max(permits, report.held)
        if permits and starts:
            member.served_at = now
        poll_s = max(0.005, 0.0002 * len(members))
        if not member.demand and not member.account:
            del self._members[report.member]
        return Lease(
            permits, starts, max(0.0, self._paused_until - now), poll_s, self._spent_by_others(report)
        )

    def _record(self, report: Report, now: float) -> _Member:
        for name in [name for name, m in self._members.items() if now - m.heard_at > _FORGET_S]:
            del self._members[name]
        member = self._members.get(report.member)
        if member is None:
            member = self._members[report.member] = _Member(report, now)
            if report.held:  # permits that we never gave, so others may hold some too
                self._frozen_until = now + _TAKEOVER_S
        member.report, member.heard_at = report, now
        return member

    def _share(self, member: _Member, cap: int) -> int:
        """Max-min fairness: small demands are met, and the rest split what is left."""
        if not member.demand:
            return 0
        demands = sorted([demand for m in self._members.values() if (demand := m.demand)])
        left = cap
        for met, demand in enumerate(demands):
            level, odd = divmod(left, len(demands) - met)
            if demand > level:
                break
            left -= demand
        else:
            return member.demand + left // len(demands)  # headroom, so that a burst needn't ask
        if member.demand <= level:
            return member.demand
        # With fewer permits than members they take turns; otherwise the odd ones stay put.
        rivals = [m for m in self._members.values() if m.demand > level]
        if not level:
            rivals.sort(key=lambda m: m.served_at)
        return level + any(m is member for m in rivals[:odd])

    def _take_tokens(self, wanted: int, member: _Member, now: float) -> float:
        rate = min((m.report.rate for m in self._members.values() if m.report.rate), default=None)
        if rate is None:
            return math.inf
        refill = (now - self._refilled_at) * rate * _RATE_REFILL
        self._tokens, self._refilled_at = min(max(1.0, rate * _RATE_BURST), self._tokens + refill), now
        # Leave a token for each member that has waited longer and is still asking.
        ahead = sum(
            m.served_at < member.served_at and m.report.waiting > 0 and m.account > m.report.in_flight
            for m in self._members.values()
        )
        taken = max(0, min(wanted, int(self._tokens) - ahead)) if now >= self._paused_until else 0
        self._tokens -= taken
        return taken

    def _spent_by_others(self, report: Report) -> dict[str, float]:
        others = {}
        for read, usd in report.spent.items():
            by_member = self._spent[read] = self._spent.pop(read, {}) | {report.member: usd}
            others[read] = sum(by_member.values()) - usd
        while len(self._spent) > 1000:
            del self._spent[next(iter(self._spent))]
        return others
