"""A result is a flat dict: setting, job, reader, host, and either the figures or "error"."""

import json
import os
import platform
from collections.abc import Callable, Iterable
from datetime import date
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

Result = dict[str, Any]


class Metric(NamedTuple):
    key: str
    title: str
    show: Callable[[float], str]


METRICS = [
    Metric("seconds", "seconds", lambda value: f"{value:.3f}" if value < 1 else f"{value:.2f}"),
    Metric("requests", "requests", lambda value: f"{value:,.0f}"),
    Metric("bytes", "MB fetched", lambda value: f"{value / 1e6:,.1f}"),
    Metric("usd", "$ per 1,000 runs", lambda value: f"{value * 1000:.3f}"),
    Metric("peak_memory", "peak memory, MB", lambda value: f"{value / 1e6:,.0f}"),
]


def describe_host() -> str:
    wanted = {"distread", "pyarrow", "polars", "ray", "dask"}
    versions = sorted({f"{each.name} {each.version}" for each in distributions() if each.name in wanted})
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs"
    return f"{date.today()}, {machine}, Python {platform.python_version()}, {', '.join(versions)}"


def save(results: list[Result], path: Path) -> None:
    path.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")  # a line each, for diffs


def merge(paths: Iterable[Path]) -> list[Result]:
    """Where files measured the same thing, the last one counts."""
    results = (result for path in paths for result in json.loads(path.read_text()))
    return list({(each["setting"], each["job"], each["reader"]): each for each in results}.values())


def grouped(results: Iterable[Result], key: str) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result[key], []).append(result)
    return groups


def metrics_in(results: list[Result]) -> list[Metric]:
    """A real bucket or a disk has no request log."""
    return [metric for metric in METRICS if any(metric.key in each for each in results)] or METRICS[:1]
