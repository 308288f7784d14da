"""The two ways in through `dd.read_parquet`: `engine="distread"`, and the config `dataframe.backend`."""

from __future__ import annotations

from functools import wraps
from typing import Any

from distread_dask.frames import read_parquet
from distread_dask.private import (
    PandasExpressionBackend,
    PandasFrameBackend,
    expression_dispatch,
    frame_dispatch,
)


def register_engine() -> None:
    """Engine names have no registry, so the pandas backend's reader is wrapped."""
    pandas = expression_dispatch.dispatch("pandas")
    stock = pandas.read_parquet

    @wraps(stock)
    def choose(*args: Any, **options: Any) -> Any:
        engine = options.get("engine")
        return (read_parquet if isinstance(engine, str) and engine == "distread" else stock)(*args, **options)

    pandas.read_parquet = choose


class ExpressionBackend(PandasExpressionBackend):
    """Parquet is ours. The pandas backend has the rest."""

    def __getattribute__(self, name: str) -> Any:
        return (
            read_parquet if name == "read_parquet" else getattr(expression_dispatch.dispatch("pandas"), name)
        )


class FrameBackend(PandasFrameBackend):
    def __getattribute__(self, name: str) -> Any:
        return getattr(frame_dispatch.dispatch("pandas"), name)
