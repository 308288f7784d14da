"""A filter's literal means what the user meant, whatever its Python type."""

import operator
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import reduce
from math import inf, nan
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import distread

COLUMNS = {
    "int": pa.array([-1, 5, 6, None], "int8"),
    "long": pa.array([2**53, 2**53 + 1, 0, None]),
    "unsigned": pa.array([0, 2**63, 2**64 - 1, None], "uint64"),
    "float": pa.array([3.0, nan, -0.0, None]),
    "decimal": pa.array([Decimal("0.05"), Decimal("0.06"), Decimal("7"), None]),
    "zoned": pa.array([0, 3_600_000, 3_600_001, None], pa.timestamp("ms", "Asia/Tokyo")),
    "nanos": pa.array([0, 1, 1000, None], pa.timestamp("ns")),
    "clock": pa.array([0, 1, 1000, None], pa.time64("ns")),
    "date": pa.array([date(2026, 1, 1), date(2026, 1, 2), date(9999, 12, 31), None]),
    "uuid": pa.array([UUID(int=n).bytes for n in range(3)] + [None], pa.uuid()),
    "text": pa.array(["a", "é", "", None], "string_view"),
}


@pytest.mark.parametrize(
    ("name", "op", "value", "rows"),
    [
        ("int", ">", 5.5, [2]),
        ("int", "==", 5.0, [1]),
        ("int", "!=", 5.5, [0, 1, 2]),
        ("int", "<", 1000, [0, 1, 2]),
        ("int", ">", -inf, [0, 1, 2]),
        ("int", "<", nan, []),
        ("int", "in", [5.0, 6.5, 1000, inf, nan], [1]),
        ("int", "in", np.array([5, 6]), [1, 2]),
        ("int", "in", [], []),
        ("int", "in", [None], [3]),
        ("int", "not in", [5], [0, 2, 3]),
        ("long", "==", float(2**53), [0]),
        ("unsigned", ">", -1, [0, 1, 2]),
        ("unsigned", ">=", 2**63, [1, 2]),
        ("unsigned", "in", [-1, 2**64 - 1], [2]),
        ("float", "!=", 3, [1, 2]),
        ("float", "==", 0, [2]),
        ("float", "in", [nan], [1]),
        ("float", "<", 10**400, [0, 2]),
        ("decimal", "==", 0.05, [0]),
        ("decimal", ">", 0.055, [1, 2]),
        ("decimal", "in", [7, Decimal("0.060")], [1, 2]),
        ("zoned", "==", datetime(1970, 1, 1, 1, tzinfo=UTC), [1]),
        ("zoned", "<", datetime(1970, 1, 1, 2, 0, 0, 1, timezone(timedelta(hours=1))), [0, 1]),
        ("zoned", "==", datetime(1970, 1, 1, 9), [0]),
        ("nanos", "==", pd.Timestamp(1), [1]),
        ("nanos", ">", np.datetime64(1, "ns"), [2]),
        ("nanos", "<", datetime(9999, 1, 1), [0, 1, 2]),
        ("clock", "==", pa.scalar(1, pa.time64("ns")), [1]),
        ("clock", "in", pa.array([1], pa.time64("ns")), [1]),
        ("clock", ">=", time(0, 0, 0, 1), [2]),
        ("date", ">", "2026-01-01", [1, 2]),
        ("date", "<", datetime(2026, 1, 1, 0, 1), [0]),
        ("date", "==", np.datetime64("2026-01-02"), [1]),
        ("uuid", "==", UUID(int=1), [1]),
        ("text", ">", "z", [1]),
        ("text", "in", {"", "a"}, [0, 2]),
    ],
)
def test_literal(bucket, name, op, value, rows):
    for n in range(4):  # a file each, so that statistics decide as much as they can
        bucket.write(f"{n}.parquet", {"n": [n], name: COLUMNS[name][n : n + 1]})
    for stages in ["statistics"], []:
        scan = distread.scan(bucket.folder, ["n"], [(name, op, value)], pruning=stages)
        assert scan.to_table()["n"].to_pylist() == rows


def test_statistics_that_omit_nan_lose_no_rows(bucket):
    url = bucket.write("t.parquet", {"x": [3.0, nan, 3.0]})
    for filters in [("x", "!=", 3.0)], ~(pc.field("x") <= 3.0), [("x", "not in", [3.0])]:
        assert distread.scan(url, filters=filters).count_rows() == 1


def test_a_very_long_expression(bucket):
    url = bucket.write("t.parquet", {"x": [1, 2, 3000]})
    expression = reduce(operator.or_, [pc.field("x") == n for n in range(2, 1500)])
    assert distread.scan(url, filters=expression).to_table().to_pydict() == {"x": [2]}
