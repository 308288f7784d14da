"""Files on this machine."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence

from distread.errors import StoreError
from distread.storage.blocking import BlockingTransport, Entry, explain
from distread.storage.failures import changed, fail
from distread.storage.store import resolve
from distread.storage.transport import ObjectInfo, TransientError


def read_ranges(info: ObjectInfo, ranges: Sequence[tuple[int, int]], into: memoryview) -> None:
    """Fill `into` with these ranges of this version of a file, back to back."""
    rest = into.cast("B") if into.nbytes else into
    try:
        with open("/" + info.key, "rb", buffering=0) as file:
            for start, end in ranges:
                while start < end and (count := os.preadv(file.fileno(), [rest[: end - start]], start)):
                    start, rest = start + count, rest[count:]
                if start < end:
                    raise changed(_url(info.key))
            # Checked last, so that a write during the read shows too.
            if _info(info.key, os.fstat(file.fileno())).version != info.version:
                raise changed(_url(info.key))
    except OSError as error:
        fail(_explain(error, _url(info.key), pinned=True))


class LocalTransport(BlockingTransport):
    requests_per_listing = 0

    def entries(self, folder: str, recursive: bool) -> Iterator[Entry]:
        top = os.stat("/" + folder)
        # A link to a folder that we are inside of is the only way to loop.
        waiting = [(folder, frozenset({(top.st_dev, top.st_ino)}))]
        while waiting:
            folder, inside = waiting.pop()
            for key, status in _children(folder):
                if stat.S_ISREG(status.st_mode):
                    yield _info(key, status)
                elif stat.S_ISDIR(status.st_mode) and (node := (status.st_dev, status.st_ino)) not in inside:
                    yield key + "/"
                    if recursive:
                        waiting.append((key + "/", inside | {node}))

    def stat(self, key: str) -> ObjectInfo:
        status = os.stat("/" + key)
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError
        return _info(key, status)

    def fetch(self, info: ObjectInfo, start: int, end: int) -> bytes:
        data = bytearray(end - start)
        read_ranges(info, [(start, end)], memoryview(data))
        return bytes(data)

    def explain(self, error: Exception, url: str, pinned: bool) -> Exception:
        return _explain(error, url, pinned)


def _children(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    try:
        names = os.listdir("/" + folder)
    except FileNotFoundError:  # removed since its parent was listed, as writers' scratch folders are
        return
    for name in names:
        try:
            yield folder + name, os.stat(f"/{folder}{name}")
        except PermissionError:
            raise
        except OSError:
            if os.path.lexists(f"/{folder}{name}") and not os.path.islink(f"/{folder}{name}"):
                raise  # neither removed meanwhile nor a broken link


def _info(key: str, status: os.stat_result) -> ObjectInfo:
    version = f"{status.st_mtime_ns:x}-{status.st_size:x}-{status.st_ino:x}"
    return ObjectInfo(key, status.st_size, version, status.st_mtime)


def _url(key: str) -> str:
    return resolve("/")[0].url(key)


def _explain(error: Exception, url: str, pinned: bool) -> Exception:
    if isinstance(error, OSError) and isinstance(error.filename, str):  # it may be a folder further down
        url = _url(error.filename[1:])
    ours = explain(error, url, pinned)
    if isinstance(ours, TransientError) and isinstance(error, OSError):  # a disk's errors don't pass
        return StoreError(f"{url}: {error.strerror}")
    return ours
