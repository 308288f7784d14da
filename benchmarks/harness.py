"""The method: a process per reader, a started engine, nothing cached, checked answers, medians."""

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import IO, Any

from benchmarks.jobs import WARM_UP
from benchmarks.process import ReaderFailed, ReaderProcess
from benchmarks.readers import READERS
from benchmarks.readers.base import Setup
from benchmarks.referee import Referee, WrongAnswer
from benchmarks.stores import Store

START_TIMEOUT_S = 180
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "DO_NOT_TRACK": "1",
}


@dataclass(frozen=True)
class Method:
    store: Store
    setup: Setup
    runs: int
    timeout: float  # for one run
    process_per_job: bool
    pythons: dict[str, str]  # by the reader's name, or the first word of it
    log: IO[str]  # takes what the readers print


class Contestant:
    """One reader, measured on one job after another. A failure costs it a restart, and only that job."""

    def __init__(self, name: str, method: Method) -> None:
        self.name, self.method = name, method
        self._warm: ReaderProcess | None = None

    def results(self, referees: dict[str, Referee]) -> Iterator[dict[str, Any]]:
        with closing(self):
            for job, referee in referees.items():
                print(f"--- {self.name}: {job}", file=self.method.log, flush=True)
                try:
                    result = self._measure(referee)
                except (ReaderFailed, WrongAnswer) as failure:  # a reader that fails is a result too
                    result = {"error": str(failure)}
                if "error" in result or self.method.process_per_job:
                    self.close()
                yield {"job": job, "reader": self.name, **result}

    def close(self) -> None:
        if self._warm:
            self._warm.close()
        self._warm = None

    def _measure(self, referee: Referee) -> dict[str, Any]:
        method, job, runs = self.method, referee.job, []
        for seed in range(method.runs):
            run = (self._cold_run if job.cold else self._warm_run)(referee, seed)
            answer = run.pop("answer")
            runs.append(run | method.store.traffic())
            referee.check(answer)
        if job.action == "read" and not job.cold:
            untimed = method.store.begin_run(0), referee.every_column
            referee.check_every_column(self._warm_process().ask(untimed, 3 * method.timeout)["answer"])
        figures = {name: [run[name] for run in runs] for name in runs[0]}
        summary = {
            name: max(values) if name.startswith("peak_") else statistics.median(values)
            for name, values in figures.items()
        }
        return summary | {"seconds_of_each_run": figures["seconds"]}

    def _warm_run(self, referee: Referee, seed: int) -> dict[str, Any]:
        process = self._warm_process()
        return process.ask((self.method.store.begin_run(seed), referee.job), self.method.timeout)

    def _cold_run(self, referee: Referee, seed: int) -> dict[str, Any]:
        self.close()
        lake, start = self.method.store.begin_run(seed), time.perf_counter()
        with closing(self._spawn()) as process:
            self._start_engine(process)
            reply = process.ask((lake, referee.job), self.method.timeout)
            return reply | {"seconds": time.perf_counter() - start}

    def _warm_process(self) -> ReaderProcess:
        if not self._warm:
            self._warm = self._spawn()
            self._start_engine(self._warm)
            for seed in range(2):  # late imports, and the engine's workers
                self._warm.ask((self.method.store.begin_run(seed), WARM_UP), START_TIMEOUT_S)
        return self._warm

    def _spawn(self) -> ReaderProcess:
        method = self.method
        python = method.pythons.get(self.name) or method.pythons.get(self.name.partition("-")[0])
        environment = method.store.environment() | QUIET | READERS[self.name].environment
        if not method.setup.ray_address:
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback
        return ReaderProcess(python or sys.executable, environment, method.log)

    def _start_engine(self, process: ReaderProcess) -> None:
        process.ask((READERS[self.name], self.method.setup), START_TIMEOUT_S)
