"""Polars decodes large decimal columns, and nobody can tell."""

import numpy as np
import polars
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from distread.parquet import decimals
from tests.support import generators as g
from tests.support.reads import assert_answers, read_whole

ROWS = 50_000


@pytest.fixture
def decoded(monkeypatch):
    """What each call of Polars gave."""
    results, decode = [], decimals.decode
    monkeypatch.setattr(decimals, "decode", lambda *a: results.append(decode(*a)) or results[-1])
    return results


def write(path, seed, **layout):
    rng = np.random.default_rng(seed)
    columns = {kind: g.random_column(rng, kind, ROWS) for kind in g.FLAT if "decimal" in kind}
    table = g.with_ballast(pa.table({"id": np.arange(ROWS), **columns}), 12 * (seed % 2) + 1)
    pq.write_table(table, path, **g.random_layout(seed, table) | {"store_decimal_as_integer": False} | layout)
    return read_whole(path)


@pytest.mark.parametrize("seed", range(8))
def test_identical_to_pyarrow(tmp_path, decoded, seed):
    table = write(tmp_path / "t.parquet", seed, write_page_checksum=False)
    most = (pc.field("id") < 9000) | (pc.field("id") > 21_000)
    for query in g.Query(None, None, None), g.Query(["decimal_38"], None, None), g.Query(None, most, most):
        assert_answers(tmp_path, table, query)
    assert decoded
    assert None not in decoded


def test_pages_with_checksums_are_left_to_pyarrow(tmp_path, decoded):
    table = write(tmp_path / "t.parquet", 1, write_page_checksum=True)
    assert_answers(tmp_path, table, g.Query(None, None, None))
    assert set(decoded) == {None}


def test_pyarrow_takes_over_when_polars_fails(tmp_path, monkeypatch, decoded):
    def fail(*_, **__):
        raise polars.exceptions.ComputeError

    table = write(tmp_path / "t.parquet", 1, write_page_checksum=False)
    monkeypatch.setattr(polars, "read_parquet", fail)
    assert_answers(tmp_path, table, g.Query(None, None, None))
    assert set(decoded) == {None}
