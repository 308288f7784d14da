"""Names for versions of objects and for readers of stores, equal across transports and processes."""

from __future__ import annotations

import hashlib


def digest(*parts: object) -> str:
    """Secrets count too: the right key id with the wrong secret must not be served cached bytes."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def quoted(etag: str | None) -> str:
    """An ETag as If-Match takes it. Azure's listings leave the quotes out."""
    return f'"{etag}"' if etag and etag[-1] != '"' else etag or ""
