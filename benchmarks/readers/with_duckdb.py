"""DuckDB. For S3 it needs the package duckdb-extension-httpfs, and takes its keys from AWS_* variables."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

import duckdb
import pyarrow as pa

from benchmarks.answers import Answer, summarise
from benchmarks.jobs import BUILD_KEY, BUILD_VALUES, HEAD_ROWS, PROBE_KEY, Job
from benchmarks.readers.base import Reader


def _s3_secret() -> str:
    fields = {
        "KEY_ID": os.environ.get("AWS_ACCESS_KEY_ID"),
        "SECRET": os.environ.get("AWS_SECRET_ACCESS_KEY"),
        "SESSION_TOKEN": os.environ.get("AWS_SESSION_TOKEN"),
        "REGION": os.environ.get("AWS_REGION"),
    }
    if url := os.environ.get("AWS_ENDPOINT_URL"):
        fields |= {"ENDPOINT": urlsplit(url).netloc, "USE_SSL": str("https:" in url), "URL_STYLE": "path"}
    return ", ".join(["TYPE s3", *(f"{name} '{value}'" for name, value in fields.items() if value)])


class DuckDBReader(Reader):
    def start(self) -> None:
        self.db = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.db.sql(f"SET enable_external_file_cache = {self.setup.may_cache}")
        if self.tuned:
            self.db.sql("SET threads = 64")
        if not self.setup.on_disk:
            httpfs = next(Path(sys.prefix).rglob("httpfs.duckdb_extension"), None)
            if not httpfs:
                raise ImportError("DuckDB needs the package duckdb-extension-httpfs: see --python")
            self.db.sql(f"LOAD '{httpfs}'")
            self.db.sql(f"CREATE SECRET ({_s3_secret()})")

    def open(self, lake: str, job: Job) -> str:
        columns = (job.columns or ["*"]) + (BUILD_VALUES if job.build else [])
        query = f"SELECT {', '.join(columns)} FROM '{lake}/{job.glob}'"
        query += f" JOIN '{lake}/{job.build}/*.parquet' ON {PROBE_KEY} = {BUILD_KEY}" if job.build else ""
        return query + (f" WHERE {job.sql_condition}" if job.filters else "")

    def read(self, lake: str, job: Job) -> Answer:
        table = self.db.sql(self.open(lake, job)).to_arrow_table()  # its streaming path is slower
        return summarise(table, job.check)

    def batches(self, query: str) -> Iterable[pa.RecordBatch]:
        yield from self.db.sql(query).to_arrow_reader(2048)  # its own unit; the default is a million rows

    def head(self, query: str) -> pa.Table:
        return self.db.sql(f"{query} LIMIT {HEAD_ROWS}").to_arrow_table()

    def count(self, query: str) -> int:
        return int(self.db.sql(f"SELECT count(*) FROM ({query})").fetchall()[0][0])
