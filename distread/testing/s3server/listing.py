"""One page of ListObjects, version 1 or 2."""

import os
import time
from collections.abc import Callable, Iterator
from html import escape
from itertools import islice
from urllib.parse import quote

from .buckets import Buckets, etag
from .wire import Request


def _entries(
    buckets: Buckets, bucket: str, prefix: str, delimiter: str, after: str
) -> Iterator[tuple[str, os.stat_result | None]]:
    """Objects, and common prefixes (with no stat), in key order."""
    objects = buckets.objects(bucket, max(prefix, after + "\0"))
    while (found := next(objects, None)) and found[0].startswith(prefix):
        key, _ = found
        if not delimiter or (cut := key.find(delimiter, len(prefix))) < 0:
            yield found
            continue
        common = key[: cut + len(delimiter)]
        if common != after:
            yield common, None
        objects = buckets.objects(bucket, common + "\U0010ffff")


def list_page(buckets: Buckets, request: Request) -> bytes:
    query, bucket = request.query, request.bucket
    if "location" in query:
        return b"<LocationConstraint/>"
    prefix, url_encoded = query.get("prefix", ""), query.get("encoding-type") == "url"
    text: Callable[[str], str] = quote if url_encoded else escape
    token = bytes.fromhex(query.get("continuation-token", "")).decode()
    after = token or query.get("start-after") or query.get("marker", "")
    entries = _entries(buckets, bucket, prefix, query.get("delimiter", ""), after)
    page = list(islice(entries, min(1000, int(query.get("max-keys", 1000)))))
    truncated = bool(page and next(entries, None))

    xml = [f"<Name>{bucket}</Name><Prefix>{text(prefix)}</Prefix><KeyCount>{len(page)}</KeyCount>"]
    xml.append(f"<IsTruncated>{str(truncated).lower()}</IsTruncated>")
    if url_encoded:
        xml.append("<EncodingType>url</EncodingType>")
    if truncated:
        xml.append(f"<NextContinuationToken>{page[-1][0].encode().hex()}</NextContinuationToken>")
        xml.append("" if "list-type" in query else f"<NextMarker>{text(page[-1][0])}</NextMarker>")
    for key, stat in page:
        if stat:
            modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(stat.st_mtime))
            xml.append(
                f"<Contents><Key>{text(key)}</Key><LastModified>{modified}</LastModified>"
                f"<ETag>{etag(bucket, stat)}</ETag><Size>{stat.st_size}</Size></Contents>"
            )
    xml += [f"<CommonPrefixes><Prefix>{text(key)}</Prefix></CommonPrefixes>" for key, s in page if not s]
    return f"<ListBucketResult>{''.join(xml)}</ListBucketResult>".encode()
