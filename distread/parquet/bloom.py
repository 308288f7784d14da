"""Parquet's split-block Bloom filter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from distread.errors import BadFileError
from distread.parquet import thrift

HEADER_BYTES = 64  # more than any header takes
_BLOCK_BYTES = 32
_SALTS = (0x47B6137B, 0x44974D91, 0x8824AD5B, 0xA2B7289D, 0x705495C7, 0x2DF1424B, 0x9EFC4947, 0x5C6BFB31)


def _header(data: Any) -> tuple[Any, int]:
    header, length = thrift.BloomHeader.read(memoryview(data)[:HEADER_BYTES], "Bloom filter")
    if not header.size or header.size < 0 or header.size % _BLOCK_BYTES:
        raise BadFileError("its Bloom filter is damaged (its size is not whole blocks)")
    return header, length


def filter_length(start: Any) -> int:
    header, length = _header(start)
    return int(length + header.size)


def may_contain_any(data: Any, values: Sequence[bytes]) -> bool:
    """`values` are as the column stores them."""
    header, length = _header(data)
    if not all(choice and choice.first for choice in (header.algorithm, header.hash, header.codec)):
        return True  # a kind of filter that is newer than we are
    if length + header.size > len(data):
        raise BadFileError("its Bloom filter is damaged (it ends early)")
    blocks = np.frombuffer(data, "<u4", header.size // 4, length).reshape(-1, 8)
    hashes = np.array([xxhash.xxh64_intdigest(value) for value in values], np.uint64)
    chosen = blocks[((hashes >> 32) * len(blocks)) >> 32]
    bits = (hashes.astype(np.uint32)[:, None] * np.array(_SALTS, np.uint32)) >> 27
    return bool(((chosen >> bits) & 1).all(axis=1).any())
