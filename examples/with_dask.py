"""Read into Dask on two workers, and join with a small table that is read once."""

from distributed import Client
from lake import simulated_lake

import distread_dask

if __name__ == "__main__":
    with simulated_lake(), Client(n_workers=2, host="127.0.0.1", dashboard_address=None):
        events = distread_dask.read_parquet("s3://lake/events", filters=[("day", ">=", "2026-01-07")])
        joined = distread_dask.broadcast_join(events, "s3://lake/users", on="user")
        print(joined.groupby("country").amount.mean().compute())
        print(f"{len(joined)} rows")
