"""`hf://` through the Hub's own client, against a local server that answers as the Hub does."""

import hashlib
import io
import json
import threading
import time
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distread
from tests.support import events

API, FILES = "/api/datasets/org/name/", "/datasets/org/name/resolve/main/"


class Hub:
    def __init__(self, web):
        self.web, self.busy, self.peak, self.lock = web, 0, 0, threading.Lock()
        web.answer = self.answer
        self.options = {"endpoint": web.url, "token": "hf_SECRET"}

    def add(self, path, table):
        pq.write_table(table, sink := io.BytesIO())
        self.web.files[FILES[1:] + path] = sink.getvalue()

    def tree(self, folder, recursive):
        entries = {}
        for key, data in self.web.files.items():
            path = key.removeprefix(FILES[1:])
            if path.startswith(folder):
                entries[path] = {"type": "file", "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                while len(path := path.rpartition("/")[0]) > len(folder):
                    entries[path] = {"type": "directory", "oid": "0"}
        return [{"path": p, **e} for p, e in entries.items() if recursive or "/" not in p[len(folder) :]]

    def answer(self, request):
        url = urlsplit(request.path)
        path = unquote(url.path)
        if path.startswith(FILES):
            with self.lock:
                self.busy += 1
                self.peak = max(self.peak, self.busy)
            time.sleep(0.2)
            with self.lock:
                self.busy -= 1
            return None
        body = {"id": "org/name"}
        if path.startswith(API + "tree/main"):
            folder = path.removeprefix(API + "tree/main").strip("/")
            if not (body := self.tree(folder and folder + "/", "recursive=true" in url.query.lower())):
                return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"Content-Type": "application/json"}, json.dumps(body).encode()


@pytest.fixture
def hub(web, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", web.url)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    return Hub(web)


def test_a_dataset_on_the_hub_is_read_under_a_low_cap(hub):
    tables = [events(10, 10 * n) for n in range(40)]
    for n, table in enumerate(tables):
        hub.add(f"data/split={n // 20}/{n:02}.parquet", table)
    hub.add("data_old/0.parquet", events(10))

    scan = distread.scan("hf://datasets/org/name/data", storage_options=hub.options)

    assert scan.to_table().drop_columns("split").equals(pa.concat_tables(tables))
    assert scan.filter([("split", "=", 1)]).count_rows() == 200
    assert 4 < hub.peak <= 16
    assert {request.headers["authorization"] for request in hub.web.requests} == {"Bearer hf_SECRET"}
    assert "SECRET" not in f"{scan!r} {scan.plan()}"


def test_globs_and_missing_folders(hub):
    hub.add("data/train-0.parquet", events(10))
    hub.add("data/test-0.parquet", events(5))

    assert (
        distread.scan("hf://datasets/org/name/data/train-*", storage_options=hub.options).count_rows() == 10
    )
    with pytest.raises(distread.NotFoundError, match="org/name/other"):
        distread.scan("hf://datasets/org/name/other/", storage_options=hub.options).to_table()
