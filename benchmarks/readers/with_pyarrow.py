"""pyarrow.dataset."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.dataset as pads
import pyarrow.parquet as pq

from benchmarks.answers import Answer, summarise
from benchmarks.jobs import BUILD_COLUMNS, BUILD_KEY, HEAD_ROWS, PROBE_KEY, Job
from benchmarks.readers.base import Reader


class ArrowReader(Reader):
    def start(self) -> None:
        if self.tuned:
            pa.set_io_thread_count(128)

    def open(self, lake: str, job: Job) -> pads.Scanner:
        where = pq.filters_to_expression(job.filters) if job.filters else None
        options = {"fragment_readahead": 128} if self.tuned else {}
        dataset = pads.dataset(f"{lake}/{job.path}", partitioning="hive")
        return dataset.scanner(columns=job.columns, filter=where, **options)

    def table(self, lake: str, job: Job) -> pa.Table:
        table = self.open(lake, job).to_table()
        if job.build:
            build = pads.dataset(f"{lake}/{job.build}").to_table(BUILD_COLUMNS)
            table = table.join(build, PROBE_KEY, BUILD_KEY, join_type="inner")
        return table

    def read(self, lake: str, job: Job) -> Answer:
        return summarise(self.table(lake, job), job.check)

    def batches(self, query: pads.Scanner) -> Iterable[pa.RecordBatch]:
        yield from query.to_batches()

    def head(self, query: pads.Scanner) -> pa.Table:
        return query.head(HEAD_ROWS)

    def count(self, query: pads.Scanner) -> int:
        return int(query.count_rows())
