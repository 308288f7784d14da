"""Listing: complete, in order, and around folders that a filter rules out."""

import os
from datetime import date, timedelta

import pytest

import distread


def link_files(bucket, keys):
    bucket.write("seed.parquet", {"n": [1]})
    seed = bucket.path("seed.parquet")
    for key in keys:
        os.link(seed, bucket.path(key))


def listed(scan):
    return [file.info.key for file in scan.spec.discover().catalog.files]


def days(count):
    return [date(2024, 1, 1) + timedelta(n) for n in range(count)]


def test_one_day_of_a_thousand_takes_few_lists(s3, bucket):
    link_files(
        bucket,
        [
            f"t/day={d}/{n}.parquet"
            for at, d in enumerate(days(1000))
            for n in range(100 if at < 12 or at == 500 else 1)
        ],
    )
    bucket.path("t/_SUCCESS").touch()
    assert distread.scan(bucket.url("t"), filters=[("day", "==", days(1000)[500])]).count_rows() == 100
    assert s3.stats()["list"] <= 5


@pytest.mark.parametrize(
    ("filters", "months"),
    [
        ([("year", "==", 2025), ("month", "==", 2), ("day", "<=", 28)], ["2025/month=02"]),
        (
            [[("year", "==", 2024), ("month", ">=", 12)], [("year", "==", 2025), ("month", "<", 2)]],
            ["2024/month=12", "2025/month=01"],
        ),
        ([("year", "==", 1999), ("month", "==", 1)], []),
    ],
)
def test_years_months_and_days(s3, bucket, filters, months):
    keys = [f"t/year={d:%Y/month=%m/day=%d}/{n}.parquet" for d in days(731) for n in range(5)]
    link_files(bucket, keys)
    scan = distread.scan(bucket.url("t"), filters=filters)
    wanted = [key for key in keys if key.startswith(tuple(f"t/year={month}" for month in months))]
    assert listed(scan) == wanted
    assert scan.count_rows() == len(wanted)
    assert scan.schema.names == ["n", "year", "month", "day"]
    assert scan.plan().counts["folders_skipped"] > 0
    assert s3.stats()["list"] <= 6


def test_a_file_between_partition_folders_is_listed_once(bucket):
    link_files(bucket, [*(f"t/k={n:04}/a.parquet" for n in range(1100)), "t/k=0002x.parquet"])
    scan = distread.scan(bucket.url("t"), filters=[[("k", "<", 5)], [("k", "is", None)]])
    assert len(listed(scan)) == len(set(listed(scan))) == 6


@pytest.mark.parametrize("name", ["part-{:05}".format, lambda n: f"{n * 2654435761 % 2**32:08x}"])
def test_a_huge_prefix_is_listed_in_parallel(s3, bucket, name):
    keys = [f"t/{key}" for key in [*map(name, range(7000)), "part-05", "8", "zz", "é"]]
    link_files(bucket, keys)
    s3.change(list_ms=20)
    assert listed(distread.scan(bucket.url("t"))) == sorted(keys)
    lists = [row for row in s3.log() if row["op"] == "LIST"]
    assert any(a["at"] < b["at"] < a["end"] for a in lists for b in lists)
    s3.reset(ttfb_ms=0, list_ms=0)
    assert listed(distread.scan(bucket.url("t"), goal="cost")) == sorted(keys)
    assert s3.stats()["list"] == 8


def test_many_named_files_are_found_by_one_list(s3, bucket):
    keys = [f"t/{n:03}.parquet" for n in range(100)]
    link_files(bucket, keys)
    assert listed(distread.scan([bucket.url(key) for key in keys[::-2]])) == keys[::-2]
    assert (s3.stats()["list"], s3.stats()["get"]) == (1, 50)


def test_require_marker(bucket):
    link_files(bucket, ["t/a/1.parquet", "t/a/deep/2.parquet", "t/b/3.parquet"])
    bucket.path("t/a/_SUCCESS").touch()
    bucket.path("_SUCCESS").touch()  # above the dataset, so it doesn't count
    scan = distread.scan(bucket.url("t"), require_marker="_SUCCESS")
    assert scan.count_rows() == 2
    assert scan.stats.unmarked_files == (bucket.url("t/b/3.parquet"),)
    assert distread.scan(bucket.url("t/a/1.parquet"), require_marker="_SUCCESS").count_rows() == 1
    with pytest.raises(distread.NotFoundError, match="marker"):
        distread.scan(bucket.url("t/b"), require_marker="_SUCCESS").count_rows()
