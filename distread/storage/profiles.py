"""How fast a store is, seen from one node."""

from __future__ import annotations

from dataclasses import astuple, dataclass

from distread.errors import ArgumentError

DEFAULT_CAP = 256


@dataclass(frozen=True)
class Profile:
    """The defaults describe S3 Standard in the reader's region."""

    ttfb_s: float = 0.027  # the median
    connection_bytes_per_s: float = 80e6
    node_bytes_per_s: float = 1250e6
    cpu_s_per_request: float = 0.0005
    cpu_s_per_byte: float = 1.0e-9

    def __post_init__(self) -> None:
        if not all(0 < figure < float("inf") for figure in astuple(self)):
            raise ArgumentError(f"every figure of a profile must be above zero: {self}")


_PROFILES = {
    "s3express": Profile(ttfb_s=0.004, connection_bytes_per_s=100e6),
    "gcs": Profile(ttfb_s=0.035),
    "azure": Profile(ttfb_s=0.025, connection_bytes_per_s=60e6),
    "http": Profile(ttfb_s=0.05, connection_bytes_per_s=40e6),
    "hf": Profile(ttfb_s=0.2, connection_bytes_per_s=30e6, cpu_s_per_request=0.002),
    "local": Profile(0.0001, 2e9, 4e9, 5e-6, 0.2e-9),
}
_GENTLE_CAPS = {"hf": 16}  # the Hub limits requests per user


def profile_for(kind: str) -> Profile:
    return _PROFILES.get(kind, Profile())


def gentle_cap(kind: str) -> int | None:
    """The default cap of a store that can't take one that grows with the cluster."""
    return _GENTLE_CAPS.get(kind)


def default_cap(busy_nodes: int) -> int:
    return max(DEFAULT_CAP, busy_nodes * DEFAULT_CAP // 2)
