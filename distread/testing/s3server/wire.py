"""As much HTTP/1.1 as S3 clients need."""

import asyncio
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote


@dataclass
class Request:
    method: str
    bucket: str
    key: str
    query: dict[str, str]
    headers: dict[str, str]
    body: bytes

    @property
    def op(self) -> str:
        return "LIST" if self.method == "GET" and not self.key else self.method


class Refusal(Exception):
    """An S3 error reply: status and error code."""


class Connection:
    def __init__(self, sock: socket.socket, peer: int) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock, self.peer = sock, peer
        self.loop = asyncio.get_running_loop()
        self._unread = b""

    async def _receive(self) -> None:
        data = await self.loop.sock_recv(self.sock, 65536)
        if not data:
            raise ConnectionResetError
        self._unread += data

    def hung_up(self) -> bool:
        """Ask only when the socket is readable. Early bytes of the next request are kept."""
        try:
            data = self.sock.recv(65536)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        self._unread += data
        return not data

    async def next_request(self) -> Request:
        while b"\r\n\r\n" not in self._unread:
            await self._receive()
        head, self._unread = self._unread.split(b"\r\n\r\n", 1)
        first, *lines = head.decode().split("\r\n")
        method, target, _ = first.split(" ")
        headers = {k.lower(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
        length = int(headers.get("content-length", 0))
        while len(self._unread) < length:
            await self._receive()
        body, self._unread = self._unread[:length], self._unread[length:]
        path, _, query = target.partition("?")
        bucket, _, key = unquote(path).lstrip("/").partition("/")
        return Request(method, bucket, key, dict(parse_qsl(query, True)), headers, body)

    async def reply(self, status: int, headers: Mapping[str, object], body: bytes = b"") -> None:
        fields = {"Content-Length": len(body), "x-amz-bucket-region": "us-east-1", **headers}
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"]
        lines += [f"{name}: {value}" for name, value in fields.items()]
        await self.loop.sock_sendall(self.sock, "\r\n".join([*lines, "", ""]).encode() + body)


def byte_range(header: str, size: int) -> tuple[int, int] | None:
    """None where S3 sends the whole object: malformed, reversed, several, or a suffix of nothing."""
    first, _, last = header.removeprefix("bytes=").partition("-")
    if not re.fullmatch(r"bytes=(\d+-\d*|-\d+)", header) or not (first or size):
        return None
    if first and last and int(last) < int(first):
        return None
    start = int(first) if first else max(0, size - int(last))
    if start >= size:
        raise Refusal(416, "InvalidRange")
    return start, min(size, int(last) + 1) if first and last else size
