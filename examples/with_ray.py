"""Read into Ray Data, and join with a small table that is read once."""

from lake import simulated_lake

with simulated_lake():
    import ray  # after the environment is set, which keeps it on loopback
    from ray.data.expressions import col

    import distread_ray

    ray.init("local", include_dashboard=False)
    events = distread_ray.read_parquet("s3://lake/events").filter(expr=col("day") >= "2026-01-07")
    joined = distread_ray.broadcast_join(events, "s3://lake/users", on="user")
    print(joined.take(2))
    print(f"{joined.count()} rows")
