"""What a read will cost, and why."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from distread.ranges import Ranges
from distread.storage.coalescing import Limits
from distread.storage.costs import CostModel


class Estimate(NamedTuple):
    """For the whole read, listing and footers included, with nothing cached."""

    requests: int
    bytes: int
    usd: float
    seconds: float

    def plus(self, other: Estimate) -> Estimate:
        return Estimate(*(a + b for a, b in zip(self, other, strict=True)))  # type: ignore[arg-type, operator]


class FileBytes(NamedTuple):
    url: str
    size: int
    needed: Ranges
    fetched: Ranges


@dataclass(frozen=True, repr=False)
class Plan:
    source: str
    requests: int
    bytes: int
    usd: float
    seconds: float
    least: Estimate  # where the data decides (a probe, a join's keys), the read lies between these two
    most: Estimate
    limits: Limits
    model: CostModel  # what was assumed: the goal, the prices and route, the profile, the cap
    alternatives: Mapping[str, Estimate]  # each goal, and "uncoalesced"
    curve: tuple[Estimate, ...]  # every way to coalesce that was weighed
    counts: Mapping[str, int]  # files and row groups found, and what each stage pruned
    advice: tuple[str, ...]
    files: tuple[FileBytes, ...] = field(default=())

    def to_dict(self) -> dict[str, Any]:
        model = self.model
        return {
            "source": self.source,
            **{name: getattr(self, name) for name in Estimate._fields},
            "least": self.least._asdict(),
            "most": self.most._asdict(),
            "limits": self.limits._asdict(),
            "assumed": asdict(model),
            "alternatives": {name: estimate._asdict() for name, estimate in self.alternatives.items()},
            "counts": dict(self.counts),
            "advice": list(self.advice),
        }

    def pruning(self) -> list[tuple[str, str]]:
        """Each stage, and what it left out."""
        count = self.counts
        return [
            (
                "listing",
                f"{count['folders_skipped']:,} folders skipped, {count['unmarked']:,} files without a marker",
            ),
            ("partitions", f"{count['partitions']:,} of {count['files']:,} files"),
            ("statistics", f"{count['statistics']:,} of {count['row_groups']:,} row groups"),
            ("Bloom filters", f"{count['bloom']:,} row groups"),
            ("page index", f"{count['pages']:,} rows"),
            ("late materialisation", f"{count['probes']:,} files will be probed"),
        ]

    def assumptions(self) -> list[tuple[str, str]]:
        prices, profile = self.model.prices, self.model.profile
        return [
            ("prices", f"{prices.name} ({prices.dated}), route {prices.route}"),
            (
                "store",
                f"{profile.ttfb_s * 1e3:.3g} ms to first byte, {profile.connection_bytes_per_s / 1e6:,.0f} MB/s a "
                f"connection, {profile.node_bytes_per_s / 1e6:,.0f} MB/s a node",
            ),
            (
                "reader",
                f"{self.model.cores} cores, up to {self.model.cap} requests in flight, nothing cached",
            ),
        ]

    def headline(self) -> str:
        text = f"{self.requests:,} requests, {format_bytes(self.bytes)}, {format_usd(self.usd)}, {self.seconds:.2f} s"
        if self.least != self.most:
            text += (
                f" (the data decides: {self.least.requests:,} to {self.most.requests:,} requests, "
                f"{format_bytes(self.least.bytes)} to {format_bytes(self.most.bytes)})"
            )
        return text

    def __repr__(self) -> str:
        lines = [f"Plan for {self.source}, goal {self.model.goal}", f"  {self.headline()}", "Pruned"]
        lines += [f"  {name:22}{text}" for name, text in self.pruning()]
        lines += ["Assumed", *(f"  {name:22}{text}" for name, text in self.assumptions())]
        return "\n".join([*lines, *(f"Advice: {text}" for text in self.advice)])


def format_bytes(size: float) -> str:
    unit, scale = next(
        ((u, s) for u, s in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if size >= s), ("kB", 1e3)
    )
    return f"{size / scale:,.1f} {unit}"


def format_usd(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 1 or not usd else f"${usd:.7f}".rstrip("0")


def advise(counts: Mapping[str, int], filtered: bool) -> tuple[str, ...]:
    """What about the files' layout makes this read dearer than it need be."""
    advice = []
    read = counts["files"] - counts["partitions"]
    if read >= 20 and counts["small_files"] > read / 2:
        advice.append(
            f"{counts['small_files']:,} of {read:,} files are tiny, and each costs a request. "
            "Compact them into files of 100 MB or more."
        )
    groups = counts["row_groups"]
    if filtered and groups and counts["no_statistics"] > groups / 2:
        advice.append(
            "The filter's columns have no statistics, so nothing can be skipped. Write them with statistics."
        )
    elif filtered and groups > 1 and not counts["statistics"] + counts["bloom"] + counts["pages"]:
        advice.append(
            "Every row group spans the filter's values, so none was skipped. "
            "Sort or partition by the filter's columns, and write a page index."
        )
    return tuple(advice)
