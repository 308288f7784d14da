"""What stores charge for reading."""

from __future__ import annotations

from dataclasses import dataclass, replace

from distread.errors import ArgumentError

# USD per GB that the way to the reader adds, at AWS's list prices for us-east-1.
ROUTES = {"same-region": 0.0, "cross-region": 0.02, "nat-gateway": 0.045, "internet": 0.09}


@dataclass(frozen=True)
class Prices:
    """USD per 1,000 requests, and per GB (10^9 bytes)."""

    read_per_1000: float = 0.0
    list_per_1000: float = 0.0
    retrieval_per_gb: float = 0.0
    egress_per_gb: float = 0.0
    name: str = "custom"
    dated: str = "undated"
    route: str = "same-region"

    def __post_init__(self) -> None:
        charges = self.read_per_1000, self.list_per_1000, self.retrieval_per_gb, self.egress_per_gb
        if not all(0 <= charge < float("inf") for charge in charges):
            raise ArgumentError(f"prices must be zero or more: {self}")

    def usd(self, reads: float = 0, lists: float = 0, size: float = 0) -> float:
        per_gb = self.retrieval_per_gb + self.egress_per_gb
        return (reads * self.read_per_1000 + lists * self.list_per_1000) / 1000 + size * per_gb / 1e9


PRICES = {
    prices.name: prices
    for prices in (
        Prices(0.0004, 0.005, name="s3-standard", dated="2023-08"),
        Prices(0.00003, 0.00113, 0.0006, name="s3-express", dated="2026"),
        Prices(0.0004, 0.005, name="gcs-standard", dated="2023-08"),
        Prices(0.00019, 0.00228, name="azure-premium", dated="2023-08"),
        Prices(0.0005, 0.0065, name="azure-hot", dated="2023-08"),
        Prices(0.0013, 0.013, 0.01, name="azure-cool", dated="2023-08"),
        Prices(0.65, 0.013, 0.02, name="azure-archive", dated="2023-08"),
        Prices(name="free"),
    )
}
_USUAL = {"s3": "s3-standard", "s3express": "s3-express", "gcs": "gcs-standard", "azure": "azure-hot"}


def prices_for(kind: str, chosen: Prices | str | None = None, route: str = "same-region") -> Prices:
    if route not in ROUTES:
        raise ArgumentError(f"unknown route {route!r}; the routes are {', '.join(ROUTES)}")
    if not isinstance(chosen, Prices):
        name = chosen or _USUAL.get(kind, "free")
        if not isinstance(name, str) or name not in PRICES:
            raise ArgumentError(f"prices={name!r}: pass a distread.Prices, or one of {', '.join(PRICES)}")
        chosen = PRICES[name]
    if route == "same-region":
        return chosen
    return replace(chosen, route=route, egress_per_gb=chosen.egress_per_gb or ROUTES[route])
