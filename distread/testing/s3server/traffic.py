"""The request log, and which requests are in flight."""

import asyncio
import selectors
import time
from collections import Counter
from itertools import accumulate
from typing import Any

from .wire import Connection, Request

Row = dict[str, Any]

USD_PER_READ = 0.0004 / 1000  # GET and HEAD, S3 Standard
USD_PER_LIST = 0.005 / 1000
CLOSE_LAG_S = 0.010  # clients close a cancelled request's socket in the background, about this late


class Traffic:
    def __init__(self) -> None:
        self.admitted: set[Connection] = set()  # in flight, and not throttled
        self._in_flight: dict[Connection, tuple[asyncio.Task[Any], Row]] = {}
        # A selector of our own (epoll or kqueue), which can be asked for hang-ups at any moment.
        self._hang_ups = selectors.DefaultSelector()
        asyncio.get_running_loop().add_reader(self._hang_ups.fileno(), self._drop_abandoned)
        self.clear()

    def clear(self) -> None:
        self.log: list[Row] = []
        self._cpu_at_clear = time.process_time()

    def begin(self, connection: Connection, request: Request) -> Row:
        row: Row = {
            "op": request.op,
            "key": request.key or request.query.get("prefix", ""),
            "status": 200,
            "range": request.headers.get("range"),
            "bytes": 0,
            "at": time.monotonic(),
            "peer": connection.peer,
            "pinned": "if-match" in request.headers,
        }
        self.log.append(row)
        task = asyncio.current_task()
        assert task
        self._in_flight[connection] = task, row
        self._hang_ups.register(connection.sock.fileno(), selectors.EVENT_READ, connection)
        self._drop_abandoned()  # now, so that a request and its replacement never count together
        row["at"] = row.get("end") or time.monotonic()
        return row

    def end(self, connection: Connection, lag: float = 0.0) -> None:
        """Call before a reply's last bytes go out: the client may send its next request at once."""
        self.admitted.discard(connection)
        if connection in self._in_flight:
            _, row = self._in_flight.pop(connection)
            row["end"] = max(row["at"], time.monotonic() - lag)
            self._hang_ups.unregister(connection.sock.fileno())

    def _drop_abandoned(self) -> None:
        for key, _ in self._hang_ups.select(0):
            if key.data.hung_up():
                self._in_flight[key.data][0].cancel()
                self.end(key.data, CLOSE_LAG_S)

    def stats(self) -> dict[str, float]:
        served = Counter(row["op"] for row in self.log if row["status"] != 503)
        steps = [(row["at"], 1) for row in self.log] + [(row["end"], -1) for row in self.log if "end" in row]
        return {
            "requests": len(self.log),
            **{op.lower(): served[op] for op in ("GET", "HEAD", "LIST")},
            "throttled": sum(row["status"] == 503 for row in self.log),
            "bytes": sum(row["bytes"] for row in self.log),
            "peak_in_flight": max(accumulate((step for _, step in sorted(steps)), initial=0)),
            "usd": (served["GET"] + served["HEAD"]) * USD_PER_READ + served["LIST"] * USD_PER_LIST,
            "server_cpu_s": round(time.process_time() - self._cpu_at_clear, 3),
        }
