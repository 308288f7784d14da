"""The format's own test files (github.com/apache/parquet-testing), where a copy is at hand."""

import shutil

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import distread
from distread.execution import planner
from distread.planning import files
from tests.support import SHARED
from tests.support.generators import Query, assert_same, comparable
from tests.support.reads import assert_answers

FILES = sorted((SHARED / "parquet-testing").glob("*.parquet"))


def queries(table):
    yield Query(None, None, None)
    for name in table.column_names[:14]:
        yield Query([name], None, None)
        values = comparable(table[name]).drop_null()
        if len(values) and not values.type.num_fields:
            field, middle = pc.field(name), values[len(values) // 2]
            for expression in field == middle, ~(field < middle), field.is_null():
                yield Query(None, expression, expression)


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "planned"])
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_equal_to_pyarrow(bucket, monkeypatch, path, whole):
    if not whole:  # these files are small, and rewritten footers and spliced pages must serve them too
        for module in files, planner:
            monkeypatch.setattr(module, "SMALL_FILE", 0)
    shutil.copy(path, bucket.path("t/a.parquet"))
    if "corrupt-checksum" in path.name:
        with pytest.raises(distread.BadFileError, match="checksum"):
            distread.scan(bucket.url("t")).to_table()
        return
    unit = "us" if path.name == "int96_from_spark.parquet" else "ns"
    try:
        table = pq.ParquetFile(path, coerce_int96_timestamp_unit=unit).read()
    except (pa.ArrowException, OSError):
        with pytest.raises(distread.BadFileError):
            distread.scan(bucket.url("t")).to_table()
        return
    assert_same(distread.scan(bucket.url("t"), int96_unit=unit).head(3), table.slice(0, 3))
    for query in queries(table):
        assert_answers(bucket.url("t"), table, query, int96_unit=unit)
