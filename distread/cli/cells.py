"""Values of any type as text, for CSV and for the screen."""

from __future__ import annotations

import json
from typing import Any

import pyarrow as pa

from distread.errors import UnsupportedError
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
    stored = flat(column).cast(pa.large_string()).cast(pa.large_binary())  # it may not be valid UTF-8
    return [None if data is None else data.decode(errors="backslashreplace") for data in stored.to_pylist()]


def _each(column: pa.Array, convert: Any) -> pa.Array:
    try:
        values = column.to_pylist()
    except (ValueError, OverflowError) as error:
        raise UnsupportedError(f"a value of {column.type} can't be shown as text: {error}") from None
    return pa.array([None if value is None else convert(value) for value in values], pa.large_string())


def _with_times_as_text(type_: pa.DataType) -> pa.DataType:
    """Python's own types hold neither nanoseconds nor years past 9999."""
    if pa.types.is_temporal(plain_type(type_)):
        return pa.large_string()
    return with_children(type_, lambda field: field.with_type(_with_times_as_text(field.type)))


def _json(value: object) -> str:
    return json.dumps(
        value, ensure_ascii=False, default=lambda v: v.hex() if isinstance(v, bytes) else str(v)
    )
