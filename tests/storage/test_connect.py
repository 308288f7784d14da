import asyncio
import gc
import os
import subprocess
import sys

from distread.storage import connect as connecting
from distread.storage.connect import connect
from distread.storage.store import resolve


def test_transports_are_shared_until_the_environment_changes(run, monkeypatch):
    store, _ = resolve("s3://lake", {"key": "a", "secret": "b"}, None)

    async def together():
        return await asyncio.gather(connect(store), connect(store))

    first, second = run(together())
    assert first is second is run(connect(store))
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"] + "/other")
    assert run(connect(store)).identity() != first.identity()


def test_an_evicted_transport_closes_once_it_is_let_go(run, web, open_client, monkeypatch):
    monkeypatch.setattr(connecting, "MAX_TRANSPORTS", 1)
    monkeypatch.setattr(connecting, "_transports", type(connecting._transports)())
    web.files["file"] = b"data"
    client = open_client(web.url)
    open_client(web.url, {"headers": {"Another": "store"}})
    assert client.tail("file")[1] == b"data"
    session = client.transport._session
    del client
    gc.collect()
    run(asyncio.sleep(0.02))
    assert session.closed


SCRIPT = """
import asyncio, os, sys, threading
from distread.storage.connect import connect
from distread.storage.store import resolve

async def read(path, options=None):
    store, key = resolve(path, options, None)
    transport = await connect(store)
    assert (await transport.tail(key, 2))[1] == b"ta"
    return transport.identity()

loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
run = lambda *arguments: asyncio.run_coroutine_threadsafe(read(*arguments), loop).result()
print(run("s3://lake/file"), *{"botocore", "s3fs", "aiohttp", "pandas"} & set(sys.modules))
run("s3://lake/file", {"local_expiry_check": True})
run(os.environ["AWS_ENDPOINT_URL"] + "/lake/file")
"""


def test_another_process_imports_little_has_our_identity_and_exits_quietly(web, open_client, monkeypatch):
    web.files["lake/file"] = b"data"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "b")
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split() == [open_client("s3://lake").transport.identity()]


ABANDONING = """
import asyncio, threading
from distread.storage.connect import connect
from distread.storage.store import resolve

async def read_forever():
    transport = await connect(resolve("s3://lake", None, None)[0])
    while True:
        await transport.tail("abandoned", 2)
        started.set()

loop, started = asyncio.new_event_loop(), threading.Event()
threading.Thread(target=loop.run_forever, daemon=True).start()
reads = [asyncio.run_coroutine_threadsafe(read_forever(), loop) for _ in range(50)]
started.wait()
"""


def test_exiting_with_requests_in_flight_does_not_abort(sim):
    (sim.root / "lake/abandoned").write_bytes(b"data")
    sim.clear(ttfb_ms=10)
    for _ in range(3):
        command = [sys.executable, "-c", ABANDONING]
        done = subprocess.run(command, capture_output=True, env=os.environ | sim.environment, timeout=60)
        assert (done.returncode, done.stderr) == (0, b"")
