"""distread on Dask, started as for the untuned stock reader."""

from typing import Any

import dask.dataframe as dd

import distread_dask
from benchmarks.jobs import Job
from benchmarks.readers.with_dask import DaskReader
from benchmarks.readers.with_distread import UsesDistread, scan_for


class ScanReader(UsesDistread, DaskReader):
    def open(self, lake: str, job: Job) -> dd.DataFrame:
        return distread_dask.from_scan(scan_for(lake, job), dtype_backend="pyarrow")


class SwapReader(UsesDistread, DaskReader):
    """The stock code, with only read_parquet changed."""

    def read_parquet(self, url: str, **options: Any) -> dd.DataFrame:
        return distread_dask.read_parquet(url, **options)
