import distread
from distread.testing import INSTANT


def test_the_first_batch_arrives_before_all_footers_are_read(bucket, s3):
    bucket.write_events(files=1, rows=40_000)
    for n in range(1, 3000):
        bucket.path(f"events/part-{n:05}.parquet").hardlink_to(bucket.path("events/part-00000.parquet"))
    s3.reset(**INSTANT | {"ttfb_ms": 20})

    assert distread.scan(bucket.url("events"), ["user"]).to_batches().read_next_batch().num_rows

    assert len({row["key"] for row in s3.log()}) < 3000
