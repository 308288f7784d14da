"""The one decoding interface: bytes and a footer in, bounded batches of columns out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from distread.errors import BadFileError, SchemaError
from distread.parquet import decimals, thrift
from distread.parquet.arrow_types import is_list, nested_types, one_array, take
from distread.parquet.footer import Footer
from distread.parquet.reader import blaming_the_file, open_data
from distread.parquet.schema import FileSchema, Projection

BATCH_BYTES = 48 << 20
_MAX_BATCH_ROWS = 1 << 20
_NANOSECOND_RANGE_MS = 2**63 // 10**6


class Batch(NamedTuple):
    rows: int
    columns: dict[str, pa.Array]

    def take(self, rows: pa.Array) -> Batch:
        return Batch(len(rows), {name: take(array, rows) for name, array in self.columns.items()})

    def slice(self, start: int, end: int) -> Batch:
        return Batch(end - start, {name: array[start:end] for name, array in self.columns.items()})


def decode(
    data: pa.Buffer,
    footer: Footer,
    projection: Projection,
    size: int | None,
    threads: bool,
    needed: int | None = None,
) -> Iterator[Batch]:
    """The footer's offsets point into `data`.

    `size` is the decoded size, if that is known. `needed` says that the caller stops after so many rows.
    """
    schema = footer.schema
    if not projection.leaves:
        yield from without_columns(sum([group.num_rows for group in footer.row_groups()]))
        return
    with blaming_the_file():
        metadata = None if footer.tail is data else open_data(footer.tail, None, schema.int96_unit).metadata
        reader = open_data(data, metadata, schema.int96_unit)
        metadata = reader.metadata
        groups = list(range(metadata.num_row_groups))
        described = [metadata.row_group(group) for group in groups]
        rows = sum([group.num_rows for group in described])
        _check_int96(data, metadata, schema, projection.leaves)

        columns, apart = projection.columns, {}
        if names := decimals.slow_columns(schema, columns, rows if (needed or rows) > rows / 4 else 0):
            table = decimals.decode(data, footer, names)
            apart = {name: one_array(table[name]) for name in names} if table else {}
        leaves = [leaf for name, leaves in columns.items() if name not in apart for leaf in leaves]
        if not leaves:
            yield Batch(rows, apart)
            return

        # pyarrow can't join the dictionaries of two row groups inside a nested column.
        runs = [[group] for group in groups] if len(groups) > 1 and _nests_dictionary(schema) else [groups]
        # With no sure size, start with as many rows as couldn't hurt even if each held the whole input.
        uncompressed = max(len(data), sum([group.total_byte_size for group in described]))
        cautious = min(_MAX_BATCH_ROWS, max(256, (1 << 30) // uncompressed))
        batch_rows = _rows_per_batch(size, rows) if size else cautious
        done = 0
        for run in runs:
            for batch in reader.iter_batches(min(batch_rows, needed or batch_rows), run, leaves, threads):
                count = batch.num_rows
                arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
                yield Batch(count, arrays | {name: array.slice(done, count) for name, array in apart.items()})
                done += count
                if not size and done < rows:
                    batch_rows = _rows_per_batch(batch.get_total_buffer_size(), count)
                    reader.set_batch_size(batch_rows)
        if done != rows:
            raise BadFileError(f"it is damaged: its pages hold {done:,} rows, and its footer says {rows:,}")


def without_columns(rows: int) -> Iterator[Batch]:
    """Still in bounded batches, since constant columns may be added to them."""
    return (Batch(min(_MAX_BATCH_ROWS, rows - at), {}) for at in range(0, rows, _MAX_BATCH_ROWS))


def _rows_per_batch(size: int, rows: int) -> int:
    batches = max(1, round(size / BATCH_BYTES))
    even = -(-rows // batches) if size > BATCH_BYTES else BATCH_BYTES * rows // max(size, 1)
    return max(1, min(_MAX_BATCH_ROWS, even))


def _nests_dictionary(schema: FileSchema) -> bool:
    nested = (type_ for type_ in schema.arrow.types if type_.num_fields)
    return any(pa.types.is_dictionary(inner) for type_ in nested for inner in nested_types(type_))


def _check_int96(data: pa.Buffer, metadata: Any, schema: FileSchema, leaves: list[int]) -> None:
    """pyarrow wraps around, silently, when an INT96 doesn't fit in 64 bits of nanoseconds."""
    if schema.int96_unit != "ns":
        return
    for leaf in [leaf for leaf in leaves if schema.leaves[leaf].type == thrift.INT96]:
        reader = open_data(data, metadata, "ms")
        for batch in reader.iter_batches(
            _MAX_BATCH_ROWS, list(range(metadata.num_row_groups)), [leaf], False
        ):
            values = batch.column(0)
            while is_list(values.type) or pa.types.is_struct(values.type):
                values = values.flatten()[0] if pa.types.is_struct(values.type) else values.flatten()
            bounds = pc.min_max(values.view(pa.int64())).as_py().values()
            if any(bound is not None and abs(bound) >= _NANOSECOND_RANGE_MS for bound in bounds):
                raise SchemaError(
                    f"column {batch.schema.names[0]!r} has an INT96 timestamp outside the years 1677 to "
                    "2262, which nanoseconds can't hold. Pass int96_unit='us'"
                )
