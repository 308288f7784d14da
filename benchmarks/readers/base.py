"""What every reader must be able to do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from benchmarks.answers import Answer, summarise, total
from benchmarks.jobs import Job


@dataclass(frozen=True)
class Setup:
    on_disk: bool = False
    may_cache: bool = True  # False where a run can't be given a bucket name of its own
    ray_address: str | None = None  # None: start a cluster on this machine
    dask_address: str | None = None
    dask_tuned_address: str | None = None


class Reader(ABC):
    """Making one starts its engine. A query is whatever lazy object its library has."""

    def __init__(self, setup: Setup, tuned: bool = False) -> None:
        self.setup, self.tuned = setup, tuned
        self.start()

    def start(self) -> None:  # noqa: B027 (some have nothing to start)
        pass

    def stop(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def open(self, lake: str, job: Job) -> Any: ...

    @abstractmethod
    def batches(self, query: Any) -> Iterable[pa.Table | pa.RecordBatch]: ...

    @abstractmethod
    def head(self, query: Any) -> pa.Table: ...

    @abstractmethod
    def count(self, query: Any) -> int: ...

    def read(self, lake: str, job: Job) -> Answer:
        """Decode every row. Override it where the library has a faster way than a stream of batches."""
        return total(summarise(batch, job.check) for batch in self.batches(self.open(lake, job)))

    def run(self, lake: str, job: Job) -> Answer:
        if job.action == "read":
            return self.read(lake, job)
        query = self.open(lake, job)
        if job.action == "count":
            return self.count(query), 0.0
        rows = self.head(query) if job.action == "head" else next(filter(len, self.batches(query)))
        return rows.num_rows, float(rows[job.check][0].as_py())
