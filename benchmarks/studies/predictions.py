"""Plans against the server's log: `python -m benchmarks.studies.predictions DATA`.

DATA is the folder of an earlier run of the core jobs (`--data`). The profile is held fixed.
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import distread
from benchmarks.jobs import BUILD_COLUMNS, BUILD_KEY, PROBE_KEY, Job, job_groups
from benchmarks.stores import SimulatedStore
from distread.testing import S3Simulator

RUNS = 5


def open_job(lake: str, job: Job, **options: Any) -> distread.Scan:
    scan = distread.scan(f"{lake}/{job.path}", job.columns, job.filters, **options)
    if job.build:
        build = distread.scan(f"{lake}/{job.build}", BUILD_COLUMNS, **options)
        return scan.join(build, left_on=PROBE_KEY, right_on=BUILD_KEY)
    return scan


def main() -> None:
    root = Path(sys.argv[1]).resolve()
    with S3Simulator(root) as simulator:
        store = SimulatedStore(str(root / "lake"), simulator, {})
        options = {"storage_options": simulator.storage_options, "profile": distread.Profile()}

        def run(job: Job, seed: int, **more: Any) -> tuple[float, float, float]:
            lake, started = store.begin_run(seed), time.perf_counter()
            scan = open_job(lake, job, **options, **more)
            for _ in scan.to_batches():
                pass
            seconds, log = time.perf_counter() - started, store.traffic()
            Path(root, lake.removeprefix("s3://")).unlink()
            return log["requests"] - scan.stats.hedges, log["bytes"] / 1e6, seconds

        print(
            '| Job | Requests, planned / served | MB | Seconds | Requests with goal="cost" |\n|---|'
            + "--:|" * 4
        )
        for name, job in job_groups()["core"].items():
            plan = open_job("s3://lake", job, **options).plan()
            requests, size, seconds = map(
                statistics.median, zip(*(run(job, n) for n in range(RUNS)), strict=True)
            )
            print(
                f"| {name} | {plan.requests:,} / {requests:,.0f} | {plan.bytes / 1e6:.1f} / {size:.1f} "
                f"| {plan.seconds:.2f} / {seconds:.2f} | {run(job, 0, goal='cost')[0]:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
