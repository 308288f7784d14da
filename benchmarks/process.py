"""Starts a reader's process, watches its time and memory, and leaves none of its children behind."""

import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import IO, Any

import psutil

from distread.settings import host_memory

SAMPLE_S = 0.05
FIND_CHILDREN_S = 0.5  # less often, since it reads the whole process table


class ReaderFailed(Exception):
    """The reader raised, died, or ran out of time or memory. Its process is of no more use."""


class ReaderProcess:
    def __init__(self, python: str, environment: Mapping[str, str], log: IO[str]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._root = psutil.Popen(
                [python, "-m", "benchmarks.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=Path(__file__).parents[1],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._tree, self._tree_found_at, self._busy = {self._root}, 0.0, False

    def ask(self, message: object, timeout: float) -> dict[str, Any]:
        """The reply, with the peak memory while we waited for it."""
        deadline, peak, self._busy = time.monotonic() + timeout, self._memory(), True
        try:
            self._connection.send(message)
            while not self._connection.poll(SAMPLE_S):
                peak = max(peak, self._memory())
                if peak > 0.85 * host_memory():  # before the system picks a victim of its own
                    raise ReaderFailed(f"out of memory at {peak / 1e9:.1f} GB")
                if time.monotonic() > deadline:
                    raise ReaderFailed(f"timed out after {timeout:g} s")
            reply: dict[str, Any] = self._connection.recv()
        except (EOFError, ConnectionError):
            raise ReaderFailed("its process died") from None
        self._busy = False
        if "error" in reply:
            raise ReaderFailed(reply["error"])
        return reply | {"peak_memory": max(peak, self._memory())}

    def close(self) -> None:
        self._find_children()
        self._connection.close()
        with suppress(psutil.TimeoutExpired):
            self._root.wait(0 if self._busy else 15)
        self._find_children()
        for process in self._tree:
            with suppress(psutil.Error):
                process.kill()
        self._root.wait()

    def _find_children(self) -> None:
        self._tree = {process for process in self._tree if process.is_running()}
        self._tree_found_at = time.monotonic()
        with suppress(psutil.Error):
            self._tree.update(self._root.children(recursive=True))

    def _memory(self) -> int:
        """Resident bytes of the tree. On Linux, shared pages (libraries, Ray's object store) count once."""
        if time.monotonic() - self._tree_found_at > FIND_CHILDREN_S:
            self._find_children()
        private = most_shared = 0
        for process in self._tree:
            with suppress(psutil.Error):
                usage = process.memory_info()
                shared = getattr(usage, "shared", 0)
                private, most_shared = private + usage.rss - shared, max(most_shared, shared)
        return private + most_shared
