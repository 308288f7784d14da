"""When pushdown multiplies the bill: `python -m benchmarks.studies.pushdown`.

Readings are sorted by day and then by device, in pages of 4 kB. One device's rows are one page in
twenty, all through each file. Reading only those saves most of the bytes, at a request for each page.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import distread
from benchmarks.datasets.tables import write_files
from benchmarks.sizes import Size
from benchmarks.stores import SimulatedStore
from distread.planning.plan import format_bytes, format_usd
from distread.storage.costs import GOALS
from distread.storage.prices import ROUTES, prices_for
from distread.testing import INSTANT, S3Simulator

PAGE_ROWS, DEVICES, DAYS_PER_FILE, COLUMNS = 500, 20, 20, 6
FILTER = pc.field("device") == 7

# Told that requests are free and bytes are not, the planner bridges no gap. No two needed pages
# touch, so each is a request of its own.
NAIVE = {"goal": "cost", "prices": distread.Prices(egress_per_gb=1), "pruning": ("statistics", "pages")}
WAYS: dict[str, dict[str, Any]] = {
    "no pushdown": {"pruning": ()},
    "naive pushdown": NAIVE,
    **{f'goal="{goal}"': {"goal": goal} for goal in GOALS},
}


class Bill(NamedTuple):
    requests: int
    bytes: int
    usd: float
    rows: int


def readings(rng: np.random.Generator, first_id: int, rows: int) -> pa.Table:
    page = np.arange(first_id, first_id + rows) // PAGE_ROWS
    values = {f"value{n}": rng.random(rows) for n in range(COLUMNS - 2)}
    return pa.table({"day": page // DEVICES, "device": page % DEVICES, **values})


def measure(files: int, route: str) -> dict[str, Bill]:
    """Each way's bill, from the server's log. Raises if any gives other rows than pyarrow."""
    prices, bills = prices_for("s3", route=route), {}
    with tempfile.TemporaryDirectory() as root, S3Simulator(root) as simulator:
        lake = Path(root, "lake")
        size = Size(files, PAGE_ROWS * DEVICES * DAYS_PER_FILE)
        pages = {"write_page_index": True, "max_rows_per_page": PAGE_ROWS, "use_dictionary": False}
        write_files(lake, size, readings, seed=0, compression="none", **pages)
        expected = pq.read_table(lake).filter(FILTER)
        # The plans assume S3's usual speed. The server adds no delay, so no hedge blurs the counts.
        store = SimulatedStore(str(lake), simulator, INSTANT)
        shared = {"storage_options": simulator.storage_options, "profile": distread.Profile(), "route": route}
        for name, options in WAYS.items():
            table = distread.scan(store.begin_run(seed=0), filters=FILTER, **shared, **options).to_table()
            if not table.equals(expected):
                raise AssertionError(f"{name} gave other rows than pyarrow")
            log = store.traffic()
            usd = prices.usd(log["get"] + log["head"], log["list"], log["bytes"])
            bills[name] = Bill(int(log["requests"]), int(log["bytes"]), usd, table.num_rows)
    # A file's last needed page comes with its footer.
    if bills["naive pushdown"].requests < files * (DAYS_PER_FILE * COLUMNS - 1):
        raise AssertionError("naive pushdown did not request each needed page by itself")
    return bills


def markdown(bills: dict[str, Bill]) -> str:
    lines = ["| Read | Requests | Bytes | Dollars per 1,000 reads | Rows |", "|---|--:|--:|--:|--:|"]
    lines += [
        f"| {name} | {b.requests:,} | {format_bytes(b.bytes)} | {format_usd(b.usd * 1000)} | {b.rows:,} |"
        for name, b in bills.items()
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=8, help="of about 10 MB each")
    parser.add_argument("--route", choices=ROUTES, default="same-region", help="the others charge for bytes")
    arguments = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    print(f"S3 Standard's prices, route {arguments.route}.\n")
    print(markdown(measure(arguments.files, arguments.route)))


if __name__ == "__main__":
    main()
