"""Where a scan's files are, and the conventions by which they make a table."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from distread.planning.partitions import Texts, hive_texts, infer_type
from distread.planning.predicate import ALWAYS, Predicate
from distread.storage.store import Store
from distread.storage.transport import ObjectInfo

# Columns that no file holds. An integration gives them names through `Conventions.made_up`.
FILE_PATH, ROW_NUMBER = "\0path", "\0row"


class File(NamedTuple):
    store: Store
    info: ObjectInfo
    texts: Texts

    @property
    def url(self) -> str:
        return self.store.url(self.info.key)

    @property
    def path(self) -> str:
        return self.store.path(self.info.key)


class Conventions:
    """Those of `distread.scan`. Each integration overrides what its stock reader does differently."""

    ignore_missing = False
    ignore_unmatched = False  # patterns only
    made_up: Mapping[str, str] = {}

    def __init__(self, hive: bool = True, partition_schema: pa.Schema | None = None) -> None:
        self.hive = hive
        self.partition_schema = partition_schema

    def texts(self, store: Store, folder: str, base: str) -> Texts:
        """The partition values of a folder, found under `base` ("" for a file or pattern given outright)."""
        if not self.hive:
            return {}
        texts = hive_texts(folder[len(base) :] if base else store.path(folder))
        if self.partition_schema is None:
            return texts
        return {name: text for name, text in texts.items() if name in self.partition_schema.names}

    def partition_type(self, name: str, texts: Collection[str | None]) -> pa.DataType:
        return infer_type(texts) if self.partition_schema is None else self.partition_schema.field(name).type

    def notice(self, store: Store, base: str, objects: Sequence[ObjectInfo]) -> None:
        """Everything that a listing found, hidden objects too."""

    def accepts(self, file: File, named: bool) -> bool:
        """`named`: the user gave this very file, not its folder."""
        return True

    def arrange(self, files: list[File]) -> list[File]:
        return files

    def adapt(self, field: pa.Field) -> pa.Field:
        return field


@dataclass(frozen=True)
class Source:
    locations: tuple[tuple[Store, str], ...]
    conventions: Conventions = field(default_factory=Conventions)
    schema: pa.Schema | None = None
    merge_schema: bool = False
    skip_bad_files: bool = False
    marker: str | None = None
    int96_unit: str = "ns"
    first_filter: Predicate = ALWAYS  # the one given at the call, which may prune the listing

    def describe(self) -> str:
        store, key = self.locations[0]
        return store.url(key) + (f" and {len(self.locations) - 1:,} more" if self.locations[1:] else "")
