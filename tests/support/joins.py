"""Seeded joins, and DuckDB's answers."""

import random

import duckdb
import numpy as np
import pyarrow as pa

_SQL = {"inner": "JOIN", "left": "LEFT JOIN", "semi": "SEMI JOIN", "anti": "ANTI JOIN"}
HOWS = list(_SQL)


def join_case(seed, how):
    """A probe table, a build table, their keys, and the rows (id, weight) that joining them gives."""
    rng = np.random.default_rng(seed)

    def side(rows, int_type):
        def holes():
            return rng.random(rows) < 0.1

        return {
            "number": pa.array(rng.integers(0, 30, rows), int_type, mask=holes()),
            "word": pa.array([f"w{n}" for n in rng.integers(0, 12, rows)], mask=holes()),
            "day": pa.array(rng.integers(0, 6, rows, "int32"), mask=holes()).view(pa.date32()),
        }

    probe = pa.table({"id": np.arange(600), **side(600, pa.int64())})
    keys = random.Random(seed).sample(["number", "word", "day"], 1 + seed % 2)
    build = pa.table({"weight": np.arange(25.0), **side(25, pa.int16())}).select(["weight", *keys])
    weight = "weight" if how in ("inner", "left") else "NULL"
    condition = " AND ".join(f"probe.{key} = build.{key}" for key in keys)
    query = f"SELECT id, {weight} FROM probe {_SQL[how]} build ON {condition} ORDER BY 1, 2"
    return probe, build, keys, duckdb.sql(query).fetchall()


def pairs(table):
    weights = table["weight"].to_pylist() if "weight" in table.column_names else [None] * len(table)
    return list(zip(table["id"].to_pylist(), weights, strict=True))
