"""Files whose schemas differ."""

import os
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import distread
from distread import SchemaError
from tests.support.generators import LARGE_ROWS, with_ballast
from tests.support.reads import pruned_scan

NOON = datetime(2026, 1, 1, 12)


@pytest.mark.parametrize(
    ("first", "second", "union"),
    [
        (pa.nulls(1), pa.array(["a"]), pa.string()),
        (pa.array([1], "int8"), pa.array([2**40]), pa.int64()),
        (pa.array([-1], "int32"), pa.array([2**32 - 1], "uint32"), pa.int64()),
        (pa.array([-1]), pa.array([2**64 - 1], "uint64"), pa.decimal128(20)),
        (pa.array([0.5], "float32"), pa.array([0.1]), pa.float64()),
        (pa.array([NOON], "timestamp[ms]"), pa.array([NOON], "timestamp[ns]"), pa.timestamp("ns")),
        (pa.array(["a"], "string_view"), pa.array(["b"]), pa.large_string()),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), pa.string()),
        (pa.array([Decimal("1.5")]), pa.array([Decimal("10.25")]), pa.decimal128(4, 2)),
        (pa.array([[]]), pa.array([[1]]), pa.list_(pa.int64())),
    ],
)
def test_types_widen_without_loss(bucket, first, second, union):
    bucket.write("t/1.parquet", {"x": first})
    bucket.write("t/2.parquet", {"x": second})
    scan = distread.scan(bucket.url("t"))
    assert scan.schema.types == [union]
    assert scan.to_table()["x"].to_pylist() == first.to_pylist() + second.to_pylist()
    if not union.num_fields:
        assert second[0].as_py() in scan.filter([("x", "==", second[0])]).to_table()["x"].to_pylist()


def test_columns_and_fields_match_by_name(bucket):
    bucket.write("t/1.parquet", {"a": [1], "s": [{"x": 1, "y": 2}]})
    bucket.write("t/2.parquet", {"s": [{"z": 5, "x": 3}], "b": ["b"], "a": [2]})
    scan = distread.scan(bucket.url("t"))
    assert scan.to_table().to_pylist() == [
        {"a": 1, "s": {"x": 1, "y": 2, "z": None}, "b": None},
        {"a": 2, "s": {"x": 3, "y": None, "z": 5}, "b": "b"},
    ]
    assert scan.select(["s.z", "s.x"]).to_table().to_pydict() == {"z": [None, 5], "x": [1, 3]}
    assert scan.select(["b"]).to_table().to_pydict() == {"b": [None, "b"]}
    assert scan.filter([("b", "is", None)]).count_rows() == scan.filter([("s.z", ">", 0)]).count_rows() == 1


def test_types_with_no_union_name_the_file(bucket):
    bucket.write("t/1.parquet", {"x": [1]})
    bucket.write("t/2.parquet", {"x": ["2"]})
    with pytest.raises(SchemaError, match=r"2\.parquet disagrees.*schema="):
        distread.scan(bucket.url("t")).to_table()
    scan = distread.scan(bucket.url("t"), schema=pa.schema({"x": pa.int8()}))
    assert scan.to_table().to_pydict() == {"x": [1, 2]}


def write_with_one_unsampled(bucket, usual, odd):
    for n in range(200):
        bucket.write(f"t/{n:03}.parquet", odd if n == 1 else usual)
    os.utime(bucket.path("t/001.parquet"), (1, 1))
    return bucket.url("t")


@pytest.mark.parametrize(
    ("usual", "odd", "columns"),
    [
        ({"x": [1]}, {"x": [1], "new": [1]}, None),
        ({"x": pa.array([1], "int8")}, {"x": [1000]}, None),
        ({"x": pa.array([1], "float32")}, {"x": [0.1]}, None),
        ({"x": pa.nulls(1)}, {"x": [1]}, None),
        ({"x": [{"a": 1}]}, {"x": [{"a": 1, "new": 1}]}, None),
        ({"x": pa.array([{"a": 1}], pa.struct({"a": "float32"}))}, {"x": [{"a": 0.1}]}, ["x.a"]),
    ],
)
def test_what_the_sample_missed_is_never_dropped(bucket, usual, odd, columns):
    write_with_one_unsampled(bucket, usual, odd)
    with pytest.raises(SchemaError, match=r"001\.parquet.*merge_schema=True"):
        distread.scan(bucket.folder, columns).to_table()
    merged = distread.scan(bucket.folder, merge_schema=True).to_table()
    assert merged.slice(1, 1).to_pydict() == pa.table(odd).to_pydict()


def test_the_newest_file_is_sampled(bucket):
    url = write_with_one_unsampled(bucket, {"x": [1]}, {"x": [1], "new": [1]})
    os.utime(bucket.path("t/001.parquet"), (4e9, 4e9))
    assert distread.scan(url).schema.names == ["x", "new"]


@pytest.mark.parametrize(
    ("stored", "type_", "filters"),
    [
        (NOON, pa.date32(), [("x", "==", date(2026, 1, 1))]),
        (0.1, pa.float32(), [("x", ">", 0.1)]),
        (5, pa.bool_(), [("x", "==", True)]),
        (0.126, pa.decimal128(5, 2), [("x", "==", 0.13)]),
        ("nan", pa.float64(), pc.field("x").is_null(nan_is_null=True)),
    ],
)
def test_statistics_are_not_trusted_through_a_cast_that_rounds(bucket, stored, type_, filters):
    table = with_ballast(pa.table({"x": [stored] * LARGE_ROWS}))
    url = bucket.write("t.parquet", table, write_page_index=True)
    assert pruned_scan(url, None, filters, schema=pa.schema({"x": type_})).count_rows() == LARGE_ROWS
