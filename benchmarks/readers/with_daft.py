"""Daft's native runner."""

import os
from collections.abc import Iterable

import daft
import pyarrow as pa

from benchmarks.jobs import BUILD_COLUMNS, BUILD_KEY, HEAD_ROWS, PROBE_KEY, Job
from benchmarks.readers.base import Reader


class DaftReader(Reader):
    def start(self) -> None:
        endpoint = os.environ.get("AWS_ENDPOINT_URL")
        s3 = daft.io.S3Config(
            endpoint_url=endpoint,
            use_ssl=not (endpoint or "").startswith("http:"),
            region_name=os.environ.get("AWS_REGION"),
            key_id=os.environ.get("AWS_ACCESS_KEY_ID"),
            access_key=os.environ.get("AWS_SECRET_ACCESS_KEY"),
            session_token=os.environ.get("AWS_SESSION_TOKEN"),
        )
        self.io = daft.io.IOConfig(s3=s3.replace(max_connections=128) if self.tuned else s3)
        if self.tuned:
            daft.set_execution_config(scantask_max_parallel=128)

    def open(self, lake: str, job: Job) -> daft.DataFrame:
        frame = daft.read_parquet(f"{lake}/{job.glob}", io_config=self.io, hive_partitioning=True)
        frame = frame.where(daft.sql_expr(job.sql_condition)) if job.filters else frame
        frame = frame.select(*job.columns) if job.columns else frame
        if job.build:
            build = daft.read_parquet(f"{lake}/{job.build}/*.parquet", io_config=self.io)
            frame = frame.join(build.select(*BUILD_COLUMNS), left_on=PROBE_KEY, right_on=BUILD_KEY)
        return frame

    def batches(self, query: daft.DataFrame) -> Iterable[pa.RecordBatch]:
        yield from query.to_arrow_iter()

    def head(self, query: daft.DataFrame) -> pa.Table:
        return query.limit(HEAD_ROWS).to_arrow()

    def count(self, query: daft.DataFrame) -> int:
        return int(query.count_rows())
