"""The promise: a scan gives what pyarrow gives when it reads the files whole and then filters."""

import subprocess
import sys
from pathlib import Path

import botocore.session
import duckdb
import polars
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import s3fs
from moto.server import ThreadedMotoServer

import distread
from tests.support import generators as g
from tests.support.reads import STAGE_SETS, assert_answers, read_whole


def check_dataset(path, table, seed, **options):
    for query in g.random_queries(table, seed):
        scan, answer = assert_answers(path, table, query, **options)
        assert scan.schema.equals(answer.schema)
        assert scan.count_rows() == len(answer)
        g.assert_same(scan.head(7), answer.slice(0, 7))


@pytest.mark.parametrize("seed", range(30))
def test_on_local_disk(tmp_path, seed):
    check_dataset(tmp_path, g.write_dataset(tmp_path, seed), seed)


@pytest.mark.parametrize("seed", range(100, 112))
def test_over_obstore(bucket, seed):
    check_dataset(bucket.url("t"), g.write_dataset(bucket.folder / "t", seed), seed)


@pytest.mark.parametrize("seed", range(200, 206))
def test_over_s3fs(s3, bucket, seed):
    table = g.write_dataset(bucket.folder / "t", seed)
    check_dataset(bucket.url("t"), table, seed, filesystem=s3fs.S3FileSystem(**s3.storage_options))


@pytest.mark.parametrize("goal", ["speed", "balanced", "cost"])
def test_with_the_default_profile(bucket, goal):
    table = g.write_dataset(bucket.folder / "t", 301)
    for query in g.random_queries(table, 301):
        scan = distread.scan(bucket.url("t"), query.columns, query.filters, goal=goal)
        g.assert_same(scan.to_batches().read_all(), query.answer(table))


WORDS = pa.array(["a", None, "b" * 20] * 2000)
OFFSETS = pa.array(range(6001), pa.int32())
RARE = {
    "null": pa.nulls(6000),
    "fixed list": pa.FixedSizeListArray.from_arrays(WORDS, 1),
    "list view": pa.ListViewArray.from_arrays(OFFSETS[:-1], [1] * 6000, WORDS),
    "list of dictionary": pa.ListArray.from_arrays(OFFSETS, WORDS.dictionary_encode()),
    "json of view": WORDS.cast(pa.string_view()).cast(pa.json_(pa.string_view())),
    "tensor": pa.fixed_shape_tensor(pa.int32(), [1]).wrap_array(
        pa.FixedSizeListArray.from_arrays(OFFSETS[1:], 1)
    ),
    "narrow dictionary": pa.chunked_array(
        pa.DictionaryArray.from_arrays(
            pa.array([*range(100)] * 30, "int8"), [f"{part}{n}" for n in range(100)]
        )
        for part in "ab"
    ),
}


@pytest.mark.parametrize("kind", RARE)
def test_rarer_types_are_filtered_and_joined(tmp_path, kind):
    table = g.with_ballast(pa.table({"id": OFFSETS[:-1], "x": RARE[kind]}))
    for n in range(2):
        pq.write_table(table.slice(n * 3000, 3000), tmp_path / f"{n}.parquet")
    scan, rows, values = distread.scan(tmp_path), [0, 1, 5, 4000], RARE[kind].to_pylist()
    for narrowed in (
        scan.filter([("id", "in", rows)]),
        scan.select(["id"]).filter([("id", "in", rows)]).join(scan, "id"),
    ):
        assert narrowed.to_table()["x"].to_pylist() == [values[row] for row in rows]
    assert scan.filter([("x", "is", None)]).count_rows() == values.count(None)


def test_against_moto(s3, tmp_path):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        client = botocore.session.Session().create_client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="lake")
        table = g.write_dataset(tmp_path, 401)
        for path in tmp_path.iterdir():
            client.put_object(Bucket="lake", Key=f"t/{path.name}", Body=path.read_bytes())
        options = s3.storage_options | {"endpoint_url": endpoint}
        check_dataset("s3://lake/t", table, 401, storage_options=options)
        check_dataset("s3://lake/t", table, 402, filesystem=s3fs.S3FileSystem(**options))
    finally:
        server.stop()


def by_pyarrow(table, path):
    flat = [field.name for field in table.schema if not field.type.num_fields and field.type != pa.bool_()]
    blooms = {name: {"ndv": 500} for name in flat}
    pq.write_table(
        table, path, 1500, max_rows_per_page=200, write_page_index=True, bloom_filter_options=blooms
    )


def by_polars(table, path):
    polars.from_arrow(table).write_parquet(path, row_group_size=2000, data_page_size=2000)


def by_duckdb(table, path):
    duckdb.connect().from_arrow(table).write_parquet(str(path), row_group_size=2048)


COMMON_KINDS = [kind for kind in g.KINDS if kind not in ("float16", "decimal_50")]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("write", [by_pyarrow, by_polars, by_duckdb])
def test_no_stage_changes_the_rows(tmp_path, write, seed):
    path = tmp_path / "t.parquet"
    write(g.with_ballast(g.random_table(seed, g.LARGE_ROWS, COMMON_KINDS)), path)
    table = read_whole(path)
    for query in g.random_queries(table, seed, 3):
        for stages in STAGE_SETS:
            assert_answers(path, table, query, pruning=stages)


def test_tpch_files_as_their_generator_writes_them(bucket):
    generator = Path(sys.executable).with_name("tpchgen-cli")
    options = ["-s", "0.005", "-T", "lineitem", "--row-group-bytes", "400000", "-o", bucket.folder]
    subprocess.run([generator, "parquet", *options], check=True, capture_output=True)
    table = read_whole(bucket.folder / "lineitem.parquet")
    assert table["l_shipmode"].type == pa.string_view()
    mode, comment = pc.field("l_shipmode"), pc.field("l_comment")
    queries = [
        g.Query(None, [("l_shipmode", "in", ["AIR", "RAIL"])], mode.isin(["AIR", "RAIL"])),
        g.Query(["l_comment"], [("l_shipmode", ">", "TRUCK")], mode > "TRUCK"),
        g.Query(["l_tax"], pc.match_substring(comment, "final"), pc.match_substring(comment, "final")),
        *g.random_queries(table, 0, 3, ["tuples", "expression"]),
    ]
    for query in queries:
        assert_answers(bucket.url("lineitem.parquet"), table, query)
        for stages in STAGE_SETS[:4]:
            assert_answers(bucket.folder / "lineitem.parquet", table, query, pruning=stages)
