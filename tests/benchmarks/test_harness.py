"""The benchmark command end to end at a tiny scale, and the checks that keep its figures honest."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from benchmarks.answers import summarise
from benchmarks.datasets import write_missing
from benchmarks.jobs import job_groups
from benchmarks.referee import Referee, WrongAnswer
from benchmarks.report import results, table


def benchmarks(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments, "--data", folder, "--out", folder / "out"]
    subprocess.run([*command, "--scale", "0.001", "--runs", "1"], cwd=Path(__file__).parents[2], check=True)
    return json.loads((folder / "out.json").read_text())


def test_a_run_measures_checks_and_renders(tmp_path):
    jobs = ["join", "lookup", "nested", "head", "cold-start"]
    measured = benchmarks(tmp_path, "--jobs", ",".join(jobs), "--readers", "pyarrow,polars", "--store", "3ms")
    assert [each.get("error") or each["job"] for each in measured] == jobs * 2
    assert all(each[metric.key] > 0 for each in measured for metric in results.METRICS)
    written = {path.name for path in (tmp_path / "lake-x0.001").iterdir()}
    assert written == {"tpch", "sorted_events", "nested", "tiny", "warm_up"}

    benchmarks(tmp_path, "report", tmp_path / "out.json", "--readers", "polars")
    for rendered in ("out.md", "out.svg"):
        text = (tmp_path / rendered).read_text()
        assert "lookup" in text
        assert "| pyarrow" not in text


def test_a_failure_or_a_timeout_costs_only_that_job(tmp_path):
    options = ["--readers", "pyarrow", "--profile", '{"deny": "wide"}']
    denied, fine = benchmarks(tmp_path, "--jobs", "wide,tiny-file", *options)
    assert "wide" in denied["error"]
    assert "error" not in fine
    [slow] = benchmarks(tmp_path, "--jobs", "small", "--readers", "pyarrow", "--timeout", "0.001")
    assert slow["error"] == "timed out after 0.001 s"


def test_the_referee_rejects_wrong_answers(tmp_path):
    write_missing(tmp_path, ["tiny"], scale=1)
    referee = Referee(str(tmp_path), job_groups()["latency"]["tiny-file"])
    referee.check((100, 4950.0))
    for wrong in [(99, 4950.0), (100, 4951.0)]:
        with pytest.raises(WrongAnswer):
            referee.check(wrong)
    with pytest.raises(WrongAnswer):
        referee.check_every_column((100, 4950.0))


def test_a_fingerprint_ignores_row_order_but_sees_a_misaligned_column():
    rows = pa.table({"id": [1, 2, 3], "items": [[{"x": 1.0}], [], [{"x": None}, {"x": 2.0}]]})
    shuffled = rows.take([2, 0, 1])
    misaligned = rows.set_column(1, "items", shuffled["items"])
    right, reordered, wrong = (summarise(each, ["id", "items"]) for each in (rows, shuffled, misaligned))
    assert right == reordered != wrong


def test_speed_ups_use_the_best_peer_of_the_same_engine_from_the_latest_file(tmp_path):
    def saved(name, *rows):
        labels = {"setting": "s", "host": "h"}
        results.save([{"job": j, "reader": r, "seconds": s, **labels} for j, r, s in rows], tmp_path / name)
        return tmp_path / name

    first = saved("1", ("a", "ray", 2), ("a", "ray-tuned", 3), ("a", "dask", 0.1), ("a", "distread-ray", 9))
    second = saved("2", ("a", "distread-ray", 1), ("b", "ray-tuned", 8), ("b", "distread-ray", 1))
    text = " ".join(table.markdown(results.merge([first, second])).split())
    assert "| distread-ray | Ray | 2.00x | 8.00x | 4.00x |" in text
