"""A build table read once, against once a worker: `python -m benchmarks.studies.broadcast`."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import distributed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import distread
import distread_dask
from benchmarks.stores import SimulatedStore
from distread.planning.plan import format_bytes, format_usd
from distread.testing import INSTANT, S3Simulator

FINISHES: dict[str, Callable[[Any], object]] = {
    "compute": lambda frame: frame.compute(),
    "persist": lambda frame: distributed.wait(frame.persist()),
    "to_delayed": lambda frame: [part.compute() for part in frame.to_delayed()],
}
PROJECTED_NODES = 200


def write(lake: Path) -> None:
    rng, users = np.random.default_rng(0), 500_000
    for name in "users", "events":
        (lake / name).mkdir(parents=True)
    pq.write_table(pa.table({"user": np.arange(users), "score": rng.random(users)}), lake / "users/0.parquet")
    for n in range(16):
        pq.write_table(pa.table({"user": rng.integers(0, users, 10_000)}), lake / f"events/{n}.parquet")


def main() -> None:
    with tempfile.TemporaryDirectory() as root, S3Simulator(root) as simulator:
        os.environ |= simulator.environment
        write(Path(root, "lake"))
        store = SimulatedStore(f"{root}/lake", simulator, INSTANT)

        def build_traffic() -> tuple[int, int]:
            gets = [row for row in simulator.log() if row["op"] == "GET" and row["key"].startswith("users")]
            simulator.reset(**INSTANT)
            return len(gets), sum(row["bytes"] for row in gets)

        def cell(traffic: tuple[int, int]) -> str:
            return f"{traffic[0]:,} GETs, {format_bytes(traffic[1])}"

        print(
            f"| Workers | pyarrow on each worker | {' | '.join(FINISHES)} | A second join |\n|--:|"
            + "--:|" * 5
        )
        for workers in 1, 2, 8:
            options = {
                "n_workers": workers,
                "threads_per_worker": 1,
                "host": "127.0.0.1",
                "dashboard_address": None,
            }
            with distributed.Client(**options) as client:
                client.run(lambda url: len(pq.read_table(url)), f"{store.begin_run(0)}/users")
                each = build_traffic()
                cells = [cell(each)]
                for finish in FINISHES.values():
                    lake = store.begin_run(0)
                    finish(
                        distread_dask.broadcast_join(
                            distread_dask.read_parquet(f"{lake}/events"), f"{lake}/users", "user"
                        )
                    )
                    cells.append(cell(once := build_traffic()))
                distread_dask.from_scan(
                    distread.scan(f"{lake}/events").join(f"{lake}/users", "user")
                ).compute()
                print(f"| {workers} | {' | '.join(cells)} | {cell(build_traffic())} |", flush=True)
        projected = each[0] * PROJECTED_NODES // workers, each[1] * PROJECTED_NODES // workers
        usd = [
            format_usd(1000 * distread.PRICES["s3-standard"].usd(traffic[0])) for traffic in (projected, once)
        ]
        print(f"\nProjected to {PROJECTED_NODES} nodes: {cell(projected)} against {cell(once)},")
        print(f"or {usd[0]} against {usd[1]} for 1,000 joins.")


if __name__ == "__main__":
    main()
