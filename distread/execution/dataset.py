"""A source as one scan found it. Scans derived from that one share its listing and its sample."""

from __future__ import annotations

import threading
import uuid
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from distread.errors import BadFileError, naming
from distread.execution.fetching import MetadataFetcher
from distread.execution.listing import Lister
from distread.execution.together import map_together
from distread.parquet.footer import Footer
from distread.parquet.schema import FileSchema
from distread.planning.catalog import SAMPLE_SIZE, Catalog, choose_sample
from distread.planning.files import SMALL_FILE, tail_length
from distread.planning.source import File, Source
from distread.runtime.host import Host, host
from distread.runtime.messages import Read
from distread.storage.costs import usual_limits
from distread.storage.store import Store
from distread.storage.transport import ObjectInfo

FileKey = tuple[Store, ObjectInfo]


@dataclass
class Discovery:
    catalog: Catalog
    sample: dict[FileKey, Footer]
    identities: tuple[str | None, ...]  # who we are to each store
    skipped: list[str] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"sample": {}}


class Dataset:
    def __init__(self, source: Source, scope: str | None = None, found: Discovery | None = None) -> None:
        self.source = source
        self.scope = scope or uuid.uuid4().hex
        self.read_id = uuid.uuid4().hex  # what is fetched before a run counts towards that run
        self._found = found
        self._finding: tuple[Host, Future[Discovery]] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.source, self.scope, self._found)

    def start_run(self) -> str:
        with self._lock:
            read_id, self.read_id = self.read_id, uuid.uuid4().hex
        return read_id

    def start_discovery(self, read: Read) -> Future[Discovery] | None:
        with self._lock:
            if self._found is None and (self._finding is None or self._finding[0] is not host()):
                self._finding = host(), host().submit(self._discover(read))
            return self._finding[1] if self._finding else None

    def discover(self, read: Read) -> Discovery:
        if self._found is None and (finding := self.start_discovery(read)):
            try:
                self._found = finding.result()
            finally:
                finding.cancel()  # after Ctrl-C; and a failure is not remembered
                self._finding = None
        assert self._found is not None
        return self._found

    async def _discover(self, read: Read) -> Discovery:
        source, service = self.source, host().service
        lister = Lister(service, read, source)
        listing = await lister.run()
        size = usual_limits(read.model.profile).request_size
        likely = sum(
            [
                1 + file.info.size // size + (file.info.size > SMALL_FILE)
                for file in listing.files[:SAMPLE_SIZE]
            ]
        )
        fetcher = MetadataFetcher(service, replace(read, requests=likely), source.int96_unit)
        generous = read.model.goal == "cost" and not read.model.prices.usd(size=1)
        sample: dict[FileKey, Footer] = {}
        bad: dict[FileKey, str] = {}

        async def read_schema(file: File, keep: bool = True) -> FileSchema | None:
            key = file.store, file.info
            try:
                footer = sample.get(key) or await fetcher.footer(
                    file, tail_length(file.info.size, generous), lister.tails.get(key)
                )
            except BadFileError:
                if not source.skip_bad_files:
                    raise
                bad[key] = file.url
                return None
            if keep:
                sample[key] = footer
            return footer.schema

        while not sample:
            candidates = [f for f in listing.files or filter(None, [listing.spare]) if f[:2] not in bad]
            if not candidates:
                raise BadFileError(
                    f"{source.describe()} has no readable file; the first of them is {min(bad.values())}"
                )
            chosen = [candidates[at] for at in choose_sample(candidates)]
            schemas = await map_together(read_schema, chosen)
        if source.merge_schema:
            chosen, schemas = (
                candidates,
                await map_together(lambda file: read_schema(file, keep=False), candidates),
            )
        listing.files = [file for file in listing.files if file[:2] not in bad] if bad else listing.files
        catalog = Catalog(source, listing, [(f, s.arrow) for f, s in zip(chosen, schemas, strict=True) if s])
        for file in chosen:
            if file.texts and (footer := sample.get(file[:2])):
                with naming(file.url):
                    catalog.check_folder_agrees(file, footer)
        stores = dict.fromkeys(store for store, _ in source.locations)
        identities = [
            "local" if s.is_local else (await service.transport(read, s)).identity() for s in stores
        ]
        fetcher.tally.update(requests=listing.finds, bytes=listing.found_bytes)
        return Discovery(catalog, sample, tuple(identities), sorted(bad.values()), fetcher.tally)
