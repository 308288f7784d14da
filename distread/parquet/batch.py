"""Columns of equal length, by name. Lighter than a RecordBatch, and it keeps its length with no columns."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import pyarrow as pa

from distread.parquet.arrow_types import take


class Batch(NamedTuple):
    rows: int
    columns: dict[str, pa.Array]

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> Batch:
        return cls(batch.num_rows, dict(zip(batch.schema.names, batch.columns, strict=True)))

    @property
    def size(self) -> int:
        return sum([array.get_total_buffer_size() for array in self.columns.values()])

    def take(self, rows: pa.Array) -> Batch:
        return Batch(len(rows), {name: take(array, rows) for name, array in self.columns.items()})

    def slice(self, start: int, end: int) -> Batch:
        return Batch(end - start, {name: array[start:end] for name, array in self.columns.items()})


def cut(batches: Iterable[Batch], lengths: Sequence[int]) -> Iterator[tuple[int, Batch]]:
    """The same rows, cut where each run of rows ends, and each with the number of its run."""
    ends, done = list(accumulate(lengths)), 0
    for batch in batches:
        first, last = done, done + batch.rows
        while done < last and (at := bisect_right(ends, done)) < len(ends):
            yield at, batch.slice(done - first, (done := min(last, ends[at])) - first)


def side_by_side(streams: Sequence[Iterator[Batch]]) -> Iterator[Batch]:
    """Streams of different columns of the same rows, as one. It ends with the shortest."""
    if len(streams) == 1:
        yield from streams[0]
        return
    heads = [next(stream, None) for stream in streams]
    while len(batches := [head for head in heads if head]) == len(streams):
        rows = min(batch.rows for batch in batches)
        yield Batch(rows, {name: array[:rows] for batch in batches for name, array in batch.columns.items()})
        heads = [
            batch.slice(rows, batch.rows) if batch.rows > rows else next(stream, None)
            for batch, stream in zip(batches, streams, strict=True)
        ]
