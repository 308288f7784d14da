"""Values of any type as text, for CSV and for the screen."""

from __future__ import annotations

import json
from typing import Any

import pyarrow as pa

from distread.parquet.arrow_types import cast, is_binary, plain, plain_type, with_children


def flat(column: pa.Array) -> pa.Array:
    """The column in a type that pyarrow can print: nested values become JSON, and bytes hexadecimal."""
    if column.type == pa.uuid():
        return _each(column, str)
    column = plain(column)
    if is_binary(column.type):
        return _each(column, bytes.hex)
    if pa.types.is_nested(column.type):
        return _each(cast(column, _with_times_as_text(column.type)), _json)
    return column


def texts(column: pa.Array) -> list[str | None]:
    return list(flat(column).cast(pa.large_string()).to_pylist())


def _each(column: pa.Array, convert: Any) -> pa.Array:
    return pa.array([None if v is None else convert(v) for v in column.to_pylist()], pa.large_string())


def _with_times_as_text(type_: pa.DataType) -> pa.DataType:
    """Python's own types hold neither nanoseconds nor years past 9999."""
    if pa.types.is_temporal(plain_type(type_)):
        return pa.large_string()
    return with_children(type_, lambda field: field.with_type(_with_times_as_text(field.type)))


def _json(value: object) -> str:
    return json.dumps(
        value, ensure_ascii=False, default=lambda v: v.hex() if isinstance(v, bytes) else str(v)
    )
