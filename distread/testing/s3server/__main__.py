"""`python -m s3server ROOT PARENT_PID` prints its URL, and serves until that parent is gone."""

import asyncio
import os
import resource
import socket
import sys
from contextlib import suppress

from .server import Server


async def accept_forever(listener: socket.socket, server: Server) -> None:
    connections: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly
    while True:
        with suppress(ConnectionAbortedError):
            sock, (_, port) = await asyncio.get_running_loop().sock_accept(listener)
            task = asyncio.create_task(server.serve(sock, port))
            connections.add(task)
            task.add_done_callback(connections.discard)


async def main(root: str, parent: int) -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    listener.setblocking(False)
    accepting = asyncio.create_task(accept_forever(listener, Server(root)))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    while os.getppid() == parent and not accepting.done():
        await asyncio.sleep(0.25)


def allow_many_sockets() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for soft in (10240, hard):  # macOS refuses its own hard limit
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


if __name__ == "__main__":
    allow_many_sockets()
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
