"""A build table, ready to be probed. The probe side keeps its order, and a null key matches nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distread.join.lookup import KeyLookup
from distread.parquet.arrow_types import cast, one_array, take, without_views
from distread.parquet.decoding import BATCH_BYTES, Batch

HOWS = ("inner", "left", "semi", "anti")


class BuildTable:
    built = 0  # in this process

    def __init__(self, table: pa.Table, keys: Sequence[str], key_types: Sequence[pa.DataType]) -> None:
        BuildTable.built += 1
        self.nbytes: int = table.get_total_buffer_size()
        self._row_bytes = self.nbytes / max(1, table.num_rows)
        self._types = dict(zip(table.column_names, table.schema.types, strict=True))
        self._columns = {
            name: one_array(cast(table[name], without_views(t))) for name, t in self._types.items()
        }
        self._lookup = KeyLookup([self._columns[key] for key in keys], key_types)
        codes = self._lookup.own_codes
        rows = np.flatnonzero(codes >= 0)
        # Rows sorted by code, and where each code's begin. A last entry serves the code -1.
        self._counts = np.append(np.bincount(codes[rows], minlength=self._lookup.size), 0)
        self._starts = np.cumsum(self._counts) - self._counts
        self._unique = len(rows) == self._lookup.size
        self._rows = np.zeros(len(rows) + 1, np.int32 if len(codes) < 2**31 else np.int64)
        if self._unique:
            self._rows[codes[rows]] = rows
        else:
            self._rows[:-1] = rows[np.argsort(codes[rows], kind="stable")]

    def probe(
        self, batch: Batch, keys: Sequence[pa.Array], how: str, payload: Mapping[str, str]
    ) -> Iterator[Batch]:
        """`payload` names each column to add, and the build side's column that it comes from."""
        codes = self._lookup.codes(keys)
        found = codes >= 0
        if how in ("semi", "anti"):
            yield _pick(batch, np.flatnonzero(found == (how == "semi")), increasing=True)
            return
        for probe_rows, positions in self._pairs(batch, codes, found, how == "left"):
            unmatched = None if how == "inner" else ~found[probe_rows]
            build_rows = pa.array(self._rows.take(positions), mask=unmatched)
            added = {
                name: cast(take(self._columns[own], build_rows), self._types[own])
                for name, own in payload.items()
            }
            yield Batch(len(positions), _pick(batch, probe_rows, self._unique).columns | added)

    def _pairs(self, batch: Batch, codes: Any, found: Any, keep_all: bool) -> Iterator[tuple[Any, Any]]:
        """Probe rows, each with a position in `_rows`, in batches that repeated keys can't blow up."""
        row_bytes = sum(a.get_total_buffer_size() for a in batch.columns.values()) / max(1, batch.rows)
        step = max(1, int(2 * BATCH_BYTES / (row_bytes + self._row_bytes + 24)))
        if self._unique:
            rows = np.arange(batch.rows) if keep_all or found.all() else np.flatnonzero(found)
            codes = codes if len(rows) == batch.rows else codes[rows]
            for start in range(0, len(rows), step):
                yield rows[start : start + step], codes[start : start + step]
            return
        counts = np.maximum(self._counts[codes], keep_all)
        ends = np.cumsum(counts)
        begins = ends - counts
        for start in range(0, int(ends[-1]) if batch.rows else 0, step):
            stop = min(start + step, int(ends[-1]))
            rows = np.repeat(np.arange(batch.rows), np.clip(ends, start, stop) - np.clip(begins, start, stop))
            yield rows, self._starts[codes[rows]] + np.arange(start, stop) - begins[rows]


def _pick(batch: Batch, rows: Any, increasing: bool) -> Batch:
    if increasing and len(rows) == batch.rows:
        return batch
    return batch.take(pa.array(rows))
