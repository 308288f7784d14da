"""Datasets as writers leave them."""

from datetime import date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distread
from distread import BadFileError, SchemaError, UnsupportedError


@pytest.fixture(params=["s3", "local"])
def at(request, bucket):
    """Gives a key's path, on each kind of store."""
    return bucket.url if request.param == "s3" else lambda key: f"{bucket.folder}/{key}"


def column(path, name="n", **options):
    return distread.scan(path, **options).to_table()[name].to_pylist()


def write_numbered(bucket, keys):
    for n, key in enumerate(keys):
        bucket.write(key, {"n": [n]})


def test_clutter_is_left_out(bucket, at):
    write_numbered(bucket, ["events/a.parquet", "events/no_extension", "events_old/a.parquet"])
    write_numbered(bucket, ["events/_temporary/0/a.parquet", "events/.hidden/a.parquet"])
    bucket.write("events/no_rows.parquet", {"n": pa.array([], pa.int64())})
    for key in "_metadata", "_common_metadata", ".a.parquet.crc", "a.parquet.crc", "sub_$folder$":
        bucket.path(f"events/{key}").write_text("not data")
    for key in "_SUCCESS", "empty.parquet":
        bucket.path(f"events/{key}").touch()
    assert column(at("events")) == column(at("events/")) == [0, 1]


def test_a_file_with_no_rows_has_a_schema(bucket, at):
    table = pa.table({"n": pa.array([], pa.int8())})
    bucket.write("t.parquet", table)
    scan = distread.scan(at("t.parquet"))
    assert (scan.to_table(), scan.head(), scan.count_rows()) == (table, table, 0)


@pytest.mark.parametrize("name", ["a b", "a+b", "a%20b", "100%", "a[1]", "a[", "=a", "données 日本", "a#b"])
def test_odd_keys(bucket, at, name):
    write_numbered(bucket, [f"t/{name}/{name}.parquet"])
    for key in "t", f"t/{name}", f"t/{name}/{name}.parquet", "t/*/*.parquet":
        assert column(at(key)) == [0]


def test_globs_and_lists(bucket, at):
    write_numbered(bucket, ["t/0a.parquet", "t/1a.parquet", "t/1b.parquet", "t/sub/1c.parquet"])
    assert column(at("t/0*")) == [0]
    assert column(at("t/?a.parquet")) == [0, 1]
    assert column(at("t/1[b-z].parquet")) == [2]
    assert column(at("t/**/1*.parquet")) == [1, 2, 3]
    assert column([at("t/sub"), at("t/1b.parquet"), at("t/0*")]) == [3, 2, 0]


@pytest.mark.parametrize(
    ("texts", "type_", "values"),
    [
        (["-1", "2", "__HIVE_DEFAULT_PARTITION__"], pa.int32(), [-1, 2, None]),
        (["1", "5000000000"], pa.int64(), [1, 5_000_000_000]),
        (["01234", "99999"], pa.string(), ["01234", "99999"]),
        (["2026-01-01"], pa.date32(), [date(2026, 1, 1)]),
        (["2026-01-01", "2026-1-2"], pa.string(), ["2026-01-01", "2026-1-2"]),
        (["a%2Fb%3Dc", "d+e", "x=y"], pa.string(), ["a/b=c", "d+e", "x=y"]),
    ],
)
def test_a_partition_has_a_type_only_if_every_value_round_trips(bucket, at, texts, type_, values):
    write_numbered(bucket, [f"t/_k={text}/a.parquet" for text in texts])
    assert distread.scan(at("t")).to_table()["_k"] == pa.chunked_array([values], type_)
    for n, value in enumerate(values):
        assert column(at("t"), filters=[("_k", "in", [value])]) == [n]


def test_partitioning_takes_a_schema_or_none(bucket):
    write_numbered(bucket, ["t/zip=01234/a.parquet"])
    assert column(bucket.url("t"), "zip", partitioning=pa.schema({"zip": pa.int16()})) == [1234]
    assert distread.scan(bucket.url("t"), partitioning=None).schema.names == ["n"]


@pytest.mark.parametrize(
    ("test", "rows"),
    [
        (("month", ">=", 9), [1, 2]),
        (("month", "!=", 9), [0, 2]),
        (("month", "in", [8, 10.0]), [0, 2]),
        (("month", "not in", [8]), [1, 2, 3]),
        (("month", "==", "09"), [1]),
        (("month", "is", None), [3]),
        (("day", ">", "2026-01-02"), [2, 3]),
        (("day", "<=", date(2026, 1, 2)), [0, 1]),
        (("day", "<", datetime(2026, 1, 2, 12)), [0, 1]),
        (("day", "==", "2030-01-01"), []),
    ],
)
def test_partition_filters_mean_what_was_meant(bucket, test, rows):
    months = ["08", "09", "10", "__HIVE_DEFAULT_PARTITION__"]
    write_numbered(bucket, [f"t/month={m}/day=2026-01-0{n + 1}/a.parquet" for n, m in enumerate(months)])
    assert column(bucket.url("t"), filters=[test]) == rows
    assert column(bucket.url("t"), filters=[test], pruning=[]) == rows
    assert distread.scan(bucket.url("t")).filter([test]).to_table()["n"].to_pylist() == rows


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(("agreeing", "other"), [(1, 2), ("a", "")])
def test_a_partition_key_in_the_file_too_must_agree(bucket, statistics, agreeing, other):
    bucket.write(f"good/k={agreeing}/a.parquet", {"k": [agreeing] * 2}, write_statistics=statistics)
    bucket.write(f"bad/k={agreeing}/a.parquet", {"k": [agreeing, other]}, write_statistics=statistics)
    assert column(bucket.url("good"), "k") == [agreeing] * 2
    with pytest.raises(SchemaError, match=r"a\.parquet: its folder says k="):
        column(bucket.url("bad"), "k")


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("_delta_log/00000.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_format_is_refused(bucket, at, mark, kind):
    write_numbered(bucket, ["lake/t/data/a.parquet"])
    bucket.path(f"lake/t/{mark}").write_text("{}")
    for key in "lake/t", "lake", "lake/t/*/*.parquet":
        with pytest.raises(UnsupportedError, match=f"{kind}.*deleted"):
            column(at(key))
    assert column([at("lake/t/data/a.parquet")]) == [0]


def test_an_encrypted_file_says_so(bucket):
    bucket.path("t.parquet").write_bytes(b"PARE" + bytes(100) + b"PARE")
    with pytest.raises(UnsupportedError, match=r"t\.parquet: it is encrypted"):
        column(bucket.url("t.parquet"))


@pytest.mark.parametrize("bad", [0, 3, 50, 150])
def test_a_damaged_file_fails_the_read_unless_it_is_skipped(bucket, at, bad):
    write_numbered(bucket, [f"t/{n:03}.parquet" for n in range(151)])
    path = bucket.path(f"t/{bad:03}.parquet")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(BadFileError, match=path.name):
        column(at("t"))
    scan = distread.scan(at("t"), on_bad_file="skip")
    assert scan.to_table()["n"].to_pylist() == [n for n in range(151) if n != bad]
    assert scan.stats.skipped_files == (at(f"t/{path.name}"),)
    assert scan.count_rows() == 150


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: [v], lambda v: {"at": [v]}, None])
def test_an_int96_past_2262_is_never_wrapped_around(bucket, wrap):
    never = datetime(9999, 12, 31)
    values = (
        pa.array([wrap(never)]) if wrap else pa.array([[(1, never)]], pa.map_(pa.int8(), pa.timestamp("us")))
    )
    url = bucket.write("t.parquet", {"n": values}, use_deprecated_int96_timestamps=True, store_schema=False)
    with pytest.raises(SchemaError, match="int96_unit='us'"):
        column(url)
    assert column(url, int96_unit="us") == values.to_pylist()


def test_pickled_columns_are_refused(bucket):
    marked = pa.field(
        "p", pa.large_binary(), metadata={"ARROW:extension:name": "ray.data.arrow_pickled_object"}
    )
    url = bucket.write("t.parquet", pa.table([[b""], [1]], pa.schema([marked, ("n", pa.int64())])))
    with pytest.raises(SchemaError, match="pickled"):
        column(url)
    assert column(url, columns=["n"]) == [1]


def test_a_very_wide_file(tmp_path):
    table = pa.table({f"c{n}": [n, None] for n in range(3000)})
    pq.write_table(table, tmp_path / "t.parquet")
    assert distread.scan(tmp_path).to_table() == table
    assert column(tmp_path, "c7", columns=["c7"], filters=[("c2999", ">", 0)]) == [7]
