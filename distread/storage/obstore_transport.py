"""The fast transport, for S3, GCS and Azure.

obstore shows neither statuses nor headers, so a failure is recognised from its text. It also trims the
slashes around a key: a folder's marker is listed as an empty object, and a key that it would change or
refuse goes to another client.
"""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import obstore
from obstore.exceptions import InvalidPathError, UnauthenticatedError

from distread.errors import AccessDeniedError, StoreError, UnsupportedError
from distread.storage.failures import (
    changed,
    cut_short,
    fail,
    is_ours,
    missing,
    refusal,
    unreachable,
    untrusted,
)
from distread.storage.identity import quoted
from distread.storage.obstore_calls import tracked
from distread.storage.store import Store
from distread.storage.transport import (
    CHUNK_BYTES,
    QUIET_TIMEOUT_S,
    ObjectInfo,
    Page,
    TransientError,
    Transport,
)

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import ObjectStore

_PAGE_KEYS = 1000
_ODD_KEY = re.compile(r"(?:^|/)\.{0,2}/|(?:^|/)\.{1,2}$|[\x00-\x1f\x7f]")
_STATUS = re.compile(r" - Server returned non-2xx status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>")


def client_arguments(
    connect_timeout_s: float = QUIET_TIMEOUT_S, read_timeout_s: float = QUIET_TIMEOUT_S, **more: Any
) -> dict[str, Any]:
    """What every obstore store is made with."""
    options = {
        "allow_http": True,
        "connect_timeout": timedelta(seconds=connect_timeout_s),
        "read_timeout": timedelta(seconds=read_timeout_s),
        "timeout": timedelta(days=365),  # it covers the body, and can't be turned off
    }
    return {"client_options": options | more, "retry_config": {"max_retries": 0}}


@dataclass
class _Cursor:
    last: str  # the greatest key so far
    pages: int
    first_seen: dict[str, int]  # each key's page, where listings have no order to resume by
    stream: Any = None
    streamed: int = 0


class ObstoreTransport:
    keys_per_request = 1000

    def __init__(self, store: Store, client: ObjectStore, identity: str | None, ordered: bool = True) -> None:
        self.store, self.client, self._identity, self.ordered = store, client, identity, ordered

    def identity(self) -> str | None:
        return self._identity

    async def list_all(self, folder: str, after: str = "", cursor: object | None = None) -> Page:
        at = _Cursor(after, 0, {}) if cursor is None else cursor
        if not isinstance(at, _Cursor) or _ODD_KEY.search(folder):
            return await (await self.other_client(folder)).list_all(folder, after, cursor)
        # Taken out of the cursor, so that after a failure or a cancellation it starts a new stream.
        stream, at.stream = at.stream, None
        streamed = at.streamed if stream else 0
        client = self.client
        try:
            offset = at.last if self.ordered and at.last else None
            stream = stream or obstore.list(client, folder, offset=offset, chunk_size=_PAGE_KEYS)
            listed: Sequence[ObjectMeta] = await tracked(stream.__anext__)
        except StopAsyncIteration:
            listed = []
        except (InvalidPathError, ValueError):
            stream = None
        except Exception as error:
            fail(await self.explain(error, client, folder))
        if stream is None:
            page = await (await self.other_client(folder)).list_all(folder, at.last)
            return page._replace(requests=page.requests + 1)
        objects, last = [], at.last
        for info in _inside(folder, listed):
            if not self.ordered:
                if info.key > after and at.first_seen.setdefault(info.key, at.pages) == at.pages:
                    objects.append(info)
            elif info.key > (at.last if info.size else last):  # a marker without its "/" is out of order
                objects.append(info)
                last = max(last, info.key)
        total = streamed + len(listed)
        requests = self._requests(total) - (self._requests(streamed) if streamed else 0)
        following = _Cursor(last, at.pages + 1, at.first_seen, stream, total)
        return Page(objects, (), following if len(listed) == _PAGE_KEYS else None, requests)

    async def list_level(self, folder: str) -> Page:
        client = self.client
        if not _ODD_KEY.search(folder):
            try:
                level = await tracked(obstore.list_with_delimiter_async, client, folder)
            except InvalidPathError:
                pass
            except Exception as error:
                fail(await self.explain(error, client, folder))
            else:
                folders = [prefix + "/" for prefix in level["common_prefixes"]]
                requests = self._requests(len(level["objects"]) + len(folders))
                return Page(_inside(folder, level["objects"]), folders, None, requests)
        return await (await self.other_client(folder)).list_level(folder)

    async def tail(self, key: str, length: int) -> tuple[ObjectInfo, bytes]:
        if not key or key.endswith("/"):
            raise missing(self.store.url(key))
        if _ODD_KEY.search(key):
            return await (await self.other_client(key)).tail(key, length)
        client = self.client
        try:
            if length and (found := await self.suffix(key, length)):
                return found
            head = await tracked(obstore.get_async, client, key, options={"head": True})
        except Exception as error:
            fail(await self.explain(error, client, key))
        if head.attributes.get("hdi_isfolder") == "true":  # Azure's folders are blobs
            raise missing(self.store.url(key))
        info = _info(head.meta)
        return info, b"".join(
            [chunk async for chunk in self.read(info, max(0, info.size - length), info.size)]
        )

    async def suffix(self, key: str, length: int) -> tuple[ObjectInfo, bytes] | None:
        """None where a suffix range doesn't work, as on an empty object."""
        try:
            reply = await tracked(obstore.get_async, self.client, key, options={"range": {"suffix": length}})
        except Exception as error:
            if re.search(r"status code: 416|source: (NotPartial|ParseContentRange)", str(error)):
                return None
            raise
        return _info(reply.meta), bytes(await tracked(reply.bytes_async))

    async def read(self, info: ObjectInfo, start: int, end: int) -> AsyncGenerator[bytes, None]:
        key, left, client = info.key, end - start, self.client
        if not left:
            yield b""
            return
        if _ODD_KEY.search(key):
            async with aclosing((await self.other_client(key)).read(info, start, end)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        options: GetOptions = {"range": (start, end)}
        if info.version:
            options["if_match"] = info.version
        try:
            reply = await tracked(obstore.get_async, client, key, options=options)
            meta = reply.meta  # some servers ignore If-Match
            if meta["size"] != info.size or (
                info.version and quoted(meta["e_tag"]) not in (info.version, "")
            ):
                raise changed(self.store.url(key))
            if reply.range != (start, end):
                raise StoreError(f"{self.store.url(key)}: the store sent other bytes than those asked for")
            stream = reply.stream(CHUNK_BYTES)
            yield b""
            while left > 0:  # asking the stream for its end would cost another trip to obstore's threads
                chunk = await tracked(stream.__anext__)
                left -= len(chunk)
                if left < 0:
                    raise StoreError(f"{self.store.url(key)}: the store sent more bytes than were asked for")
                yield chunk
        except StopAsyncIteration:
            fail(cut_short(self.store.url(key)))
        except Exception as error:
            fail(await self.explain(error, client, key, pinned=True))
        finally:  # hang up now, though a traceback may keep this frame
            reply = stream = None  # type: ignore[assignment]

    async def other_client(self, key: str) -> Transport:
        raise UnsupportedError(
            f"{self.store.url(key)}: a key here has an empty, '.' or '..' part, or a control character. "
            "Pass an fsspec filesystem as filesystem= to read it."
        )

    async def explain(
        self, error: Exception, client: ObjectStore, key: str, pinned: bool = False
    ) -> Exception:
        """`client` is the one that failed, which may no longer be `self.client`."""
        if is_ours(error):
            return error
        url, text = self.store.url(key), str(error)
        if isinstance(error, UnauthenticatedError) and "credential provider" in text:
            if "provider: TransientError" in text:
                return TransientError(f"{url}: refreshing the credentials failed")
            return AccessDeniedError(f"{url}: the credential provider gave no valid credentials")
        if status := _STATUS.search(text):
            if "token request" in text and int(status[1]) < 500 and status[1] != "429":
                return AccessDeniedError(f"{url}: no token could be fetched (HTTP {status[1]})")
            code = _CODE.search(text, status.end())
            return refusal(url, int(status[1]), code[1] if code else "", pinned=pinned)
        if "InvalidCertificate" in text:
            return untrusted(url)
        if "source: NotPartial" in text:
            return UnsupportedError(f"{url}: the store ignores ranges")
        if cause := re.search(r"HttpError \{\s+kind: (\w+)", text):
            if "token request" in text:
                return TransientError(f"{url}: no token could be fetched. For public data, pass anon=True.")
            return unreachable(url, "Timeout" if "TimedOut" in text else cause[1])
        if "InvalidListResponse" in text:  # some stores throttle with a 200 and broken XML
            return TransientError(f"{url}: the listing could not be parsed")
        cause = re.search(r"\n    source: (\w+)", text)
        return StoreError(f"{url}: the request failed ({cause[1] if cause else type(error).__name__})")

    def _requests(self, keys: int) -> int:
        return max(1, -(-keys // self.keys_per_request))


def _info(meta: ObjectMeta) -> ObjectInfo:
    return ObjectInfo(meta["path"], meta["size"], quoted(meta["e_tag"]), meta["last_modified"].timestamp())


def _inside(folder: str, listed: Iterable[ObjectMeta]) -> list[ObjectInfo]:
    """Without the folder's own marker."""
    return [_info(meta) for meta in listed if meta["path"].startswith(folder) and meta["path"]]
