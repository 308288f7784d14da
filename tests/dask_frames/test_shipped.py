"""Dask's own Parquet tests, with distread as the reader."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import dask.dataframe

INTERNALS = {
    "test_pandas_timestamp_overflow_pyarrow": "passes a subclass of Dask's engine class",
    "test_parquet_botocore_exception": "patches Dask's get_engine",
    "test_pyarrow_filesystem_filters": "compares the names of optimized expressions",
    "test_partition_pruning": "counts the partitions of the Arrow-filesystem reader's optimized expression",
    "test_predicate_pushdown": "inspects the operands of Dask's expression",
    "test_predicate_pushdown_compound": "inspects the operands of Dask's expression",
    "test_aggregate_rg_stats_to_file": "reads the fragments of Dask's expression",
}
# Each asserts the opposite of a rule that distread promises for datasets, so no reader could do both.
ON_PURPOSE = {
    "test_extra_file": "expects a zero-byte .crc file to fail the read; we skip such files",
    "test_partitioned_column_overlap": "expects a partition key that is in the file too to fail the read",
    "test_pyarrow_schema_mismatch_explicit_schema_none": "expects values that don't fit the schema; we raise",
}


def outcomes(folder, *options):
    root = Path(dask.dataframe.__file__).parent
    suites = [root / "io/tests/test_parquet.py", root / "dask_expr/io/tests/test_parquet.py"]
    report = folder / "report.xml"
    (folder / "pytest.ini").write_text(f"[pytest]\npythonpath = {Path(__file__).parent}\n")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-c",
        "pytest.ini",
        "-p",
        "no:cacheprovider",
        "-m",
        "not network",
    ]
    subprocess.run([*command, f"--junitxml={report}", *options, *suites], cwd=folder, capture_output=True)
    return {
        (case.get("classname"), case.get("name")): all(child.tag.startswith("system") for child in case)
        for case in ElementTree.parse(report).iter("testcase")
    }


def test_what_passes_on_stock_dask_passes_on_distread(simulator, tmp_path):
    stock = {test for test, passed in outcomes(tmp_path).items() if passed}
    ours = outcomes(tmp_path, "-p", "swap_reader")

    failed = [name for suite, name in stock if not ours[suite, name]]

    assert {name.partition("[")[0] for name in failed} == {*INTERNALS, *ON_PURPOSE}
    assert len(stock) > 250
    assert len(failed) <= 0.05 * len(stock)
