"""Ordinary tables: TPC-H, event logs and a feature table."""

import subprocess
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import sizes

MakeTable = Callable[[np.random.Generator, int, int], pa.Table]  # from the dice, first id and row count


def write_files(folder: Path, size: sizes.Size, make: MakeTable, seed: int, **options: Any) -> None:
    rng = np.random.default_rng(seed)
    folder.mkdir()
    for n in range(size.files):
        pq.write_table(make(rng, n * size.rows, size.rows), folder / f"part-{n:02}.parquet", **options)


@cache
def _pages() -> pa.Array:
    return pa.array([f"/shop/item/{n}" for n in range(5000)])


def events(rng: np.random.Generator, first_id: int, rows: int) -> pa.Table:
    return pa.table(
        {
            "id": np.arange(first_id, first_id + rows),
            "user": rng.integers(0, 1_000_000, rows),
            "amount": rng.random(rows).round(4),
            "page": _pages().take(rng.integers(0, len(_pages()), rows)),
            "score": rng.random(rows),
        }
    )


def features(columns: int) -> MakeTable:
    return lambda rng, _, rows: pa.table({f"f{c:03}": rng.random(rows, np.float32) for c in range(columns)})


def tpch(folder: Path, scale: float) -> None:
    """lineitem and part, rewritten without string_view, which Daft and Table.join refuse."""
    generate = [f"{sysconfig.get_path('scripts')}/tpchgen-cli", "parquet", "--output-dir", str(folder)]
    generate += ["-s", str(sizes.TPCH_SCALE_FACTOR * scale)]
    for name, parts in (("lineitem", sizes.LINEITEM.scaled(scale).files), ("part", 1)):
        subprocess.run([*generate, "--tables", name, "--parts", str(parts)], check=True, capture_output=True)
    for path in folder.rglob("*.parquet"):
        table = pq.read_table(path)
        plain = [f.with_type(pa.string()) if f.type == pa.string_view() else f for f in table.schema]
        pq.write_table(table.cast(pa.schema(plain)), path, row_group_size=100_000)


def small_files(folder: Path, scale: float) -> None:
    """Files of about 80 KB, 20 to a Hive partition, as a streaming job leaves them."""
    rng = np.random.default_rng(1)
    files, rows = sizes.SMALL_FILES.scaled(scale)
    for n in range(files):
        path = folder / f"day={n // 20:03}" / f"part-{n % 20:02}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(events(rng, n * rows, rows), path)


def wide(folder: Path, scale: float) -> None:
    """200 columns with 8 KB chunks, in 20 row groups a file."""
    size = sizes.WIDE.scaled(scale)
    write_files(folder, size, features(200), seed=2, row_group_size=2000, use_dictionary=False)


def sorted_events(folder: Path, scale: float) -> None:
    """Sorted by id, one row group a file, with a page index."""
    pages = {"write_page_index": True, "max_rows_per_page": 20_000, "use_dictionary": ["page"]}
    write_files(folder, sizes.SORTED_EVENTS.scaled(scale), events, seed=3, **pages)


def tiny(folder: Path, _scale: float) -> None:
    write_files(folder, sizes.TINY, events, seed=4)


def warm_up(folder: Path, _scale: float) -> None:
    write_files(folder, sizes.WARM_UP, events, seed=5)
