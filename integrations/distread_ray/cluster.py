"""This process's place in a Ray cluster: joining the job's budget, reaching services, and leaving."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray

from distread import settings
from distread.execution import builds
from distread.execution.job import Port
from distread.execution.spec import Topology
from distread.execution.stats import ByRead, ledger
from distread.join.expiring import Expiring
from distread.runtime.cluster import Alone
from distread.runtime.host import host
from distread_ray.actors import HEAD, Actors, connection

_ANSWER_S = 5.0
_lock = threading.Lock()
_current: Actors | None = None
_shared_builds: Expiring[tuple[Any, int]] = Expiring(lambda entry: entry[1], 2 * builds.default_build_limit())


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def actors() -> Actors:
    global _current
    with _lock:
        if _current is None or _current.connection != connection():
            _shared_builds.clear()
            _current = Actors(ray.get_runtime_context().get_job_id(), settings.current().idle_seconds)
        return _current


def attach(local_files: bool = False) -> list[str]:
    """Bring this process's own requests under the job's budget. Returns the nodes that can run tasks."""
    if not ray.is_initialized():
        ray.init()
    ours, nodes = (
        actors(),
        [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")],
    )
    ledger.sources["ray"] = gather_counts
    if not local_files:
        ours.idle_s = settings.current().idle_seconds
        ours.handle(HEAD)
        if len(nodes) == 1:  # it will be needed, so let it start while we list
            port(nodes[0])("usage")
        host().run(host().service.join(ours))
    return nodes


def topology(nodes: list[str], block_bytes: int, slots: int | None = None) -> Topology:
    count = max(1, len(nodes))
    return Topology(
        slots or max(1, int(ray.cluster_resources().get("CPU", 1))), count, count, False, block_bytes
    )


def port(node: str) -> Port:
    ours = actors()

    def call(method: str, *args: Any) -> Future[Any]:
        return host().submit(ours.call(node, method, *args))

    return call


def tell_running(method: str, *args: Any) -> list[Any]:
    """Call each service that is alive, and return the answers of those that gave one."""
    if not ray.is_initialized():
        return []
    calls = [
        handle.call.remote(method, *args) for where, handle in actors().running().items() if where != HEAD
    ]
    answers = []
    for ready in ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_S)[0] if calls else ():
        with suppress(ray.exceptions.RayError):
            answers.append(ray.get(ready))
    return answers


def gather_counts(ending: str | None = None) -> dict[str, ByRead]:
    return {name: counts for answer in tell_running("counts", ending) for name, counts in answer.items()}


def shared_builds() -> Expiring[tuple[Any, int]]:
    """References and sizes. Those from an earlier `ray.init` are gone."""
    actors()
    return _shared_builds


def shutdown() -> None:
    """Stop this job's actors now, which frees their caches. A later read starts new ones."""
    host().run(host().service.join(Alone()))
    _shared_builds.clear()
    builds.tables.clear()
    if ray.is_initialized():
        ledger.hear(gather_counts())
        for handle in actors().running().values():
            ray.kill(handle)
