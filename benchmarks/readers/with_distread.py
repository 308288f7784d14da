"""distread in one process. Here and on the engines it keeps its default settings."""

from collections.abc import Iterable

import pyarrow as pa

import distread
from benchmarks.jobs import BUILD_COLUMNS, BUILD_KEY, HEAD_ROWS, PROBE_KEY, Job
from benchmarks.readers.base import Reader


def scan_for(lake: str, job: Job) -> "distread.Scan":
    scan = distread.scan(f"{lake}/{job.path}", columns=job.columns, filters=job.filters)
    if job.build:
        build = distread.scan(f"{lake}/{job.build}", columns=BUILD_COLUMNS)
        scan = scan.join(build, left_on=PROBE_KEY, right_on=BUILD_KEY)
    return scan


class UsesDistread(Reader):
    def start(self) -> None:
        distread.configure(cache=self.setup.may_cache)
        super().start()


class LocalReader(UsesDistread):
    def open(self, lake: str, job: Job) -> "distread.Scan":
        return scan_for(lake, job)

    def batches(self, query: "distread.Scan") -> Iterable[pa.RecordBatch]:
        with query.to_batches() as stream:
            yield from stream

    def head(self, query: "distread.Scan") -> pa.Table:
        return query.head(HEAD_ROWS)

    def count(self, query: "distread.Scan") -> int:
        return query.count_rows()
