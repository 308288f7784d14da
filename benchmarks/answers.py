"""Boils rows down to two numbers that every reader must agree on.

The engines' workers get this module by value, so it imports nothing else from the benchmarks.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Answer = tuple[int, float]  # rows, and the sum or fingerprint of the job's check columns


def _row_hashes(columns: Iterable[pa.Array], rows: int) -> np.ndarray:
    hashes = np.zeros(rows, np.uint64)
    for column in columns:
        hashes = (hashes ^ _bits(column)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> 32
    return hashes


def _bits(column: pa.Array) -> np.ndarray:
    """64 bits a value, the same whichever Arrow type a reader chose. Text and bytes count by length."""
    kind = column.type
    if pa.types.is_struct(kind):
        return _row_hashes(column.flatten(), len(column))
    if pa.types.is_nested(kind):
        ends = np.cumsum(np.append(0, pc.list_value_length(column).fill_null(0)))
        items = pc.list_flatten(column)
        running = np.cumsum(np.append(np.uint64(0), _row_hashes([items], len(items))))
        return np.diff(running[ends])
    if pa.types.is_date32(kind):
        column = column.cast(pa.int32())
    elif "string" in str(kind) or "binary" in str(kind):
        column = pc.binary_length(column.cast(pa.large_binary()))
    return np.asarray(column.cast(pa.float64())).view(np.uint64)


def summarise(rows: pa.Table | pa.RecordBatch, check: str | list[str]) -> Answer:
    """Sums one column, or the row hashes of several, so that a blank or misaligned column shows."""
    if isinstance(check, str):
        return rows.num_rows, float(pc.sum(rows[check]).as_py() or 0)
    hashes = _row_hashes((rows[name] for name in check), rows.num_rows)
    return rows.num_rows, float((hashes >> 40).sum())  # small enough to add exactly as floats


def total(answers: Iterable[Answer]) -> Answer:
    parts = list(answers)
    return int(sum(rows for rows, _ in parts)), float(sum(value for _, value in parts))
