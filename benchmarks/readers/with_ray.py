"""Ray Data's own read_parquet."""

import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.dataset as pads
import pyarrow.parquet as pq
import ray
from ray.data import Dataset
from ray.data.expressions import Expr, col

from benchmarks import answers
from benchmarks.jobs import BUILD_COLUMNS, BUILD_KEY, HEAD_ROWS, PROBE_KEY, Job
from benchmarks.readers.base import Reader

_COMPARE: dict[str, Callable[[Expr, Any], Expr]] = {">=": operator.ge, "<": operator.lt, "in": Expr.is_in}
_WHOLE_BLOCKS: dict[str, Any] = {"batch_format": "pyarrow", "batch_size": None}


class RayReader(Reader):
    def start(self) -> None:
        cluster: dict[str, Any]
        if self.setup.ray_address:  # its workers don't inherit our tuning
            tuning = {name: value for name, value in os.environ.items() if name.startswith("RAY_DATA_")}
            cluster = {"address": self.setup.ray_address, "runtime_env": {"env_vars": tuning}}
        else:
            cluster = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        ray.init(**cluster, log_to_driver=False, logging_level="ERROR")
        ray.data.DataContext.get_current().enable_progress_bars = False
        ray.cloudpickle.register_pickle_by_value(answers)  # so that workers need no checkout

    def stop(self) -> None:
        ray.shutdown()

    def read_parquet(self, url: str) -> Dataset:
        return ray.data.read_parquet(url, **({"num_cpus": 0.25} if self.tuned else {}))

    def open(self, lake: str, job: Job) -> Dataset:
        dataset = self.read_parquet(f"{lake}/{job.path}")
        for name, op, value in job.filters or []:
            dataset = dataset.filter(expr=_COMPARE[op](col(name), value))
        dataset = dataset.select_columns(job.columns) if job.columns else dataset
        if job.build:  # as Ray Data's users do, since it has no broadcast join
            build = ray.put(pq.read_table(f"{lake}/{job.build}", columns=BUILD_COLUMNS))
            dataset = dataset.map_batches(
                lambda table: table.join(ray.get(build), PROBE_KEY, BUILD_KEY, join_type="inner"),
                **_WHOLE_BLOCKS,
            )
        return dataset

    def read(self, lake: str, job: Job) -> answers.Answer:
        check, summarise = job.check, answers.summarise

        def one_row(table: pa.Table) -> pa.Table:
            rows, value = summarise(table, check)
            return pa.table({"rows": [rows], "value": [value]})

        parts = self.open(lake, job).map_batches(one_row, **_WHOLE_BLOCKS).take_all()
        return answers.total((part["rows"], part["value"]) for part in parts)

    def batches(self, query: Dataset) -> Iterable[pa.Table]:
        yield from query.iter_batches(**_WHOLE_BLOCKS, prefetch_batches=0)

    def head(self, query: Dataset) -> pa.Table:
        return query.take_batch(HEAD_ROWS, batch_format="pyarrow")

    def count(self, query: Dataset) -> int:
        return int(query.count())


class RayV1Reader(RayReader):
    """The older datasource, which takes pyarrow's options for merging ranges."""

    def read_parquet(self, url: str) -> Dataset:
        ranges = pa.CacheOptions(hole_size_limit=1 << 20, lazy=False)
        options = pads.ParquetFragmentScanOptions(pre_buffer=True, cache_options=ranges)
        blocks = 8 * int(ray.cluster_resources()["CPU"])
        return ray.data.read_parquet(
            url, num_cpus=0.25, fragment_scan_options=options, override_num_blocks=blocks
        )
