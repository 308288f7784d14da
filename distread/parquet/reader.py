"""pyarrow's low-level reader, opened the one way that we use it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from pyarrow._parquet import ParquetReader  # pyarrow.parquet exports it, but imports every filesystem too

from distread.errors import BadFileError, DistreadError

MAX_FOOTER_BYTES = 256 << 20


@contextmanager
def blaming_the_file() -> Iterator[None]:
    try:
        yield
    except (DistreadError, MemoryError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise BadFileError(f"it is damaged: {str(error).strip()[:300]!r}") from None


def open_data(data: Any, metadata: Any, int96_unit: str) -> ParquetReader:
    reader = ParquetReader()
    reader.open(
        pa.BufferReader(data),
        metadata=metadata,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
        thrift_string_size_limit=MAX_FOOTER_BYTES,
    )
    return reader


def open_footer(footer: bytes, int96_unit: str) -> ParquetReader:
    with blaming_the_file():
        reader = open_data(footer, None, int96_unit)
        reader.schema_arrow.names  # noqa: B018  (raises on names that aren't UTF-8)
        return reader
