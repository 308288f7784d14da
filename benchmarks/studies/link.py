"""A TCP relay on loopback whose speed can be changed while it runs."""

import asyncio
import multiprocessing
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvloop


async def _pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter, mb_s: Any) -> None:
    due = 0.0
    with suppress(ConnectionError):
        while data := await source.read(1 << 20):
            if mb_s.value:
                due = max(due, time.monotonic() - 0.005) + len(data) / (mb_s.value * 1e6)
                await asyncio.sleep(max(0.0, due - time.monotonic()))
            sink.write(data)
            await sink.drain()
    sink.close()


def _serve(listener: socket.socket, target: tuple[str, int], mb_s: Any) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        their_reader, their_writer = await asyncio.open_connection(*target, limit=1 << 20)
        await asyncio.gather(_pump(reader, their_writer, mb_s), _pump(their_reader, writer, mb_s))

    async def run() -> None:
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    uvloop.run(run())


@contextmanager
def limited_link(target: tuple[str, int]) -> Iterator[tuple[int, Any]]:
    """The port that leads to `target`, and a shared number to set its MB/s by (0 for no limit)."""
    context = multiprocessing.get_context("spawn")
    mb_s = context.Value("d", 0.0, lock=False)
    with socket.create_server((target[0], 0)) as listener:
        relay = context.Process(target=_serve, args=(listener, target, mb_s), daemon=True)
        relay.start()
        try:
            yield listener.getsockname()[1], mb_s
        finally:
            relay.kill()
