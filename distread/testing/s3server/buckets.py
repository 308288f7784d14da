"""The folders under a root, seen as buckets of keys. Always as they are on disk now."""

import bisect
import hashlib
import os
import time
from collections.abc import Iterator
from typing import BinaryIO

from .wire import Refusal

_NOT_NAMES = {"", ".", ".."}


def etag(bucket: str, stat: os.stat_result) -> str:
    version = f"{bucket}/{stat.st_ino}/{stat.st_mtime_ns}/{stat.st_size}"
    return f'"{hashlib.md5(version.encode()).hexdigest()}"'


class Buckets:
    def __init__(self, root: str) -> None:
        self._root = root
        self._folders: dict[tuple[int, int], tuple[int, list[str]]] = {}  # by inode: change time, names

    def require(self, bucket: str) -> None:
        if bucket in _NOT_NAMES or not os.path.isdir(f"{self._root}/{bucket}"):
            raise Refusal(404, "NoSuchBucket")

    def open(self, bucket: str, key: str) -> BinaryIO:
        if _NOT_NAMES & set(key.split("/")):
            raise Refusal(404, "NoSuchKey")
        try:
            return open(f"{self._root}/{bucket}/{key}", "rb", buffering=0)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise Refusal(404, "NoSuchKey") from None

    def objects(self, bucket: str, start: str, folder: str = "") -> Iterator[tuple[str, os.stat_result]]:
        """Keys from `start` on, in order. Lazy, so a page costs the same in a bucket of any size."""
        names = self._names(f"{self._root}/{bucket}/{folder}")
        head, slash, _ = start[len(folder) :].partition("/") if start.startswith(folder) else ("", "", "")
        for at in range(bisect.bisect_left(names, head + slash), len(names)):
            key = folder + names[at]
            if key.endswith("/"):
                yield from self.objects(bucket, start, key)
                continue
            try:
                stat = os.stat(f"{self._root}/{bucket}/{key}")
            except OSError:  # deleted just now, or a broken link
                continue
            yield key, stat

    def _names(self, path: str) -> list[str]:
        """A folder's entries in key order, subfolders ending in "/". Read again only if it changed."""
        try:
            now, stat = time.time_ns(), os.stat(path)
            inode = stat.st_dev, stat.st_ino
            changed, names = self._folders.get(inode, (None, []))
            if changed == stat.st_ctime_ns:
                return names
            names = sorted(entry.name + "/" * entry.is_dir() for entry in os.scandir(path))
        except OSError:
            return []
        # File times move in ticks. Until this tick is over, another change could hide in it.
        tick_ns = 20_000_000 if stat.st_ctime_ns % 10**9 else 2 * 10**9
        if now - stat.st_ctime_ns > tick_ns:
            self._folders[inode] = stat.st_ctime_ns, names
        return names
