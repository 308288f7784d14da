"""Calls into obstore, tracked so that none is under way when the interpreter finalises.

obstore's threads take the GIL to deliver a result or a cancellation. One that does so during
finalisation aborts the process, as would happen after any read that was left with requests in flight.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

from distread.errors import StoreError

P = ParamSpec("P")
T = TypeVar("T")

_SETTLE_S = 0.05  # for a thread to let go of Python once its future is done; obstore gives no signal
_CANCEL_S = 1.0

_pending: set[asyncio.Future[object]] = set()
_last_done = float("-inf")
_exiting = False


async def tracked(call: Callable[P, Awaitable[T]], *arguments: P.args, **keywords: P.kwargs) -> T:
    global _last_done
    if _exiting:
        raise StoreError("The interpreter is exiting.")
    future = asyncio.ensure_future(call(*arguments, **keywords))
    _pending.add(future)  # type: ignore[arg-type]
    try:
        return await future
    finally:
        _last_done = time.monotonic()
        _pending.discard(future)


@atexit.register
def _settle() -> None:
    global _exiting
    _exiting = True
    deadline = time.monotonic() + _CANCEL_S
    while running := [future for future in _pending.copy() if future.get_loop().is_running()]:
        for future in running:
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                future.get_loop().call_soon_threadsafe(future.cancel)
        time.sleep(0.005)
        if time.monotonic() > deadline:
            break
    time.sleep(max(0.0, _last_done + _SETTLE_S - time.monotonic()))
