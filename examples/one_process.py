"""See what a read will cost, run it, and compare."""

from lake import simulated_lake

import distread

with simulated_lake():
    scan = distread.scan("s3://lake/events", ["user", "amount"], [("day", ">=", "2026-01-07")])
    print(scan.plan())
    print(f"{scan.to_table().num_rows} rows in {scan.stats.requests} requests")
