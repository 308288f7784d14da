"""Dask's own read_parquet, on distributed."""

import copyreg
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import cloudpickle
import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
from distributed import Client
from pyarrow.fs import FileInfo, LocalFileSystem, S3FileSystem

from benchmarks import answers
from benchmarks.jobs import BUILD_COLUMNS, BUILD_KEY, HEAD_ROWS, PROBE_KEY, Job
from benchmarks.readers.base import Reader


class DaskReader(Reader):
    def start(self) -> None:
        address = (self.tuned and self.setup.dask_tuned_address) or self.setup.dask_address
        workers = {"n_workers": os.cpu_count(), "threads_per_worker": 16 if self.tuned else 1}
        self.client = (
            Client(address) if address else Client(**workers, host="127.0.0.1", dashboard_address=None)
        )
        cloudpickle.register_pickle_by_value(answers)  # so that workers need no checkout
        if self.tuned:
            self.client.run(pa.set_io_thread_count, 64)
            dask.config.set({"optimization.tune.active": False})  # fused files are read one after another

    def stop(self) -> None:
        self.client.close()

    def read_parquet(self, url: str, **options: Any) -> dd.DataFrame:
        return dd.read_parquet(url, **options)

    def open(self, lake: str, job: Job) -> dd.DataFrame:
        read = partial(self.read_parquet, dtype_backend="pyarrow")
        frame = read(f"{lake}/{job.path}", columns=job.columns, filters=job.filters)
        if job.build:
            build = read(f"{lake}/{job.build}", columns=BUILD_COLUMNS)
            frame = frame.merge(build, left_on=PROBE_KEY, right_on=BUILD_KEY, broadcast=True)
        return frame

    def read(self, lake: str, job: Job) -> answers.Answer:
        check, summarise = job.check, answers.summarise

        def one_row(part: pd.DataFrame) -> pd.DataFrame:
            whole = isinstance(check, list)
            value = summarise(pa.Table.from_pandas(part), check)[1] if whole else float(part[check].sum())
            return pd.DataFrame({"rows": [len(part)], "value": [value]})

        parts = self.open(lake, job).map_partitions(one_row, meta={"rows": "int64", "value": "float64"})
        return answers.total(parts.compute().itertuples(index=False))

    def batches(self, query: dd.DataFrame) -> Iterable[pa.Table]:
        return (pa.Table.from_pandas(part.compute()) for part in query.partitions)

    def head(self, query: dd.DataFrame) -> pa.Table:
        return pa.Table.from_pandas(query.head(HEAD_ROWS))

    def count(self, query: dd.DataFrame) -> int:
        return len(query)


class DaskArrowReader(DaskReader):
    """Dask's newer reader, which it picks for a pyarrow filesystem."""

    def start(self) -> None:
        # It sends FileInfo objects to the scheduler, and pyarrow can't pickle them.
        copyreg.pickle(
            FileInfo, lambda f: (partial(FileInfo, mtime_ns=f.mtime_ns, size=f.size), (f.path, f.type))
        )
        super().start()

    def read_parquet(self, url: str, **options: Any) -> dd.DataFrame:
        filesystem = LocalFileSystem() if self.setup.on_disk else "arrow"
        if url.startswith("s3://"):  # an instance, because filesystem="arrow" can drop the endpoint
            endpoint, region = os.environ.get("AWS_ENDPOINT_URL"), os.environ.get("AWS_REGION")
            filesystem = S3FileSystem(endpoint_override=endpoint, region=region)
        return dd.read_parquet(url, filesystem=filesystem, **options)
