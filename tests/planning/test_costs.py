"""Plans against the server's log, and the choices that prices make."""

import os

import numpy as np
import pyarrow as pa
import pytest

import distread
from tests.support.generators import with_ballast
from tests.support.reads import FREE_REQUESTS, bytes_fetched, gets, stored_bytes

S3 = distread.Profile()
SPARSE = [f"c{n}" for n in range(0, 24, 4)]


@pytest.fixture
def wide(bucket):
    rng = np.random.default_rng(0)
    table = {"id": np.arange(30_000)} | {f"c{n}": rng.random(30_000) for n in range(24)}
    for n in range(2):
        bucket.write(f"t/{n}.parquet", table, row_group_size=10_000, use_dictionary=False)
    return bucket.url("t")


def assert_as_planned(s3, scan):
    plan = scan.plan()
    scan.to_table()
    assert plan.requests == pytest.approx(len(s3.log()) - scan.stats.hedges, rel=0.05)
    assert plan.bytes == pytest.approx(bytes_fetched(s3), rel=0.05)
    assert plan.usd == pytest.approx(s3.stats()["usd"], rel=0.05)


@pytest.mark.parametrize("goal", ["speed", "balanced", "cost"])
@pytest.mark.parametrize(
    ("columns", "filters"), [(None, None), (SPARSE, None), (["c3"], [("id", "<", 9000)])]
)
def test_the_plan_matches_the_log(s3, wide, goal, columns, filters):
    assert_as_planned(s3, distread.scan(wide, columns, filters, goal=goal, profile=S3))


def test_the_plan_matches_the_log_for_small_files(s3, bucket):
    assert_as_planned(s3, distread.scan(bucket.write_events(files=100, rows=10)[0], profile=S3))


@pytest.mark.parametrize("join", [False, True])
@pytest.mark.parametrize("values", [[1], [5000], [2, 4, 6, 8, 10, 12]])
def test_where_the_data_decides_the_range_holds(s3, bucket, join, values):
    table = with_ballast(pa.table({"key": np.random.default_rng(0).permutation(40_000) * 2}))
    bucket.write("t/a.parquet", table, row_group_size=4000, write_page_index=True, max_rows_per_page=500)
    scan = distread.scan(bucket.url("t"), profile=FREE_REQUESTS)
    scan = scan.join(pa.table({"key": values}), "key") if join else scan.filter([("key", "in", values)])
    plan = scan.plan()
    assert bytes_fetched(s3) < stored_bytes(bucket.folder) / 10
    scan.to_table()
    assert plan.least.requests <= len(s3.log()) <= plan.most.requests
    assert plan.least.bytes <= bytes_fetched(s3) <= plan.most.bytes


def test_each_goal_is_best_at_its_own_measure(wide):
    slow_link = distread.Profile(node_bytes_per_s=20e6)
    choices = distread.scan(wide, SPARSE, profile=slow_link).plan().alternatives
    speed, balanced, cost = (choices[goal] for goal in ("speed", "balanced", "cost"))
    assert speed.seconds <= balanced.seconds <= 1.1 * speed.seconds < cost.seconds
    assert cost.usd < balanced.usd <= speed.usd <= choices["uncoalesced"].usd


def test_a_charge_for_bytes_changes_the_cheapest_plan(wide):
    near, far = (
        distread.scan(wide, SPARSE, goal="cost", route=r).plan() for r in ("same-region", "nat-gateway")
    )
    assert far.bytes < near.bytes / 2
    assert far.requests > near.requests
    assert far.usd > 0.045 * far.bytes / 1e9
    assert "nat-gateway" in repr(far)


def test_prices_by_name_and_by_value(wide):
    own = distread.scan(wide, prices=distread.Prices(read_per_1000=1000, list_per_1000=1000)).plan()
    assert own.usd == pytest.approx(own.requests)
    assert "azure-cool" in repr(distread.scan(wide, prices="azure-cool").plan())


def test_max_usd_refuses_before_any_data_is_fetched(s3, bucket, wide):
    usd = distread.scan(wide, profile=S3).plan().usd
    with pytest.raises(distread.LimitError, match="over max_usd"):
        distread.scan(wide, profile=S3, max_usd=usd * 0.99).to_table()
    assert bytes_fetched(s3) < stored_bytes(bucket.folder) / 20
    assert distread.scan(wide, profile=S3, max_usd=usd).to_table().num_rows == 60_000


def test_the_cheapest_read_takes_unsampled_files_whole(s3, bucket):
    bucket.write("seed.parquet", with_ballast(pa.table({"n": np.arange(2200)}), 1000))
    for n in range(100):
        os.link(bucket.path("seed.parquet"), bucket.path(f"t/{n:03}.parquet"))
    assert (
        sum(batch.num_rows for batch in distread.scan(bucket.url("t"), goal="cost").to_batches()) == 220_000
    )
    assert len(gets(s3)) <= 100 + 64
