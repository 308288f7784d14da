"""All that we use of Dask's private API."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import dask

from distread.errors import UnsupportedError

try:
    from dask._task_spec import DataNode, List, Task, TaskRef
    from dask.dataframe.backends import PandasBackendEntrypoint as PandasFrameBackend
    from dask.dataframe.backends import dataframe_creation_dispatch as frame_dispatch
    from dask.dataframe.core import _concat as concat
    from dask.dataframe.dask_expr import _expr as nodes
    from dask.dataframe.dask_expr._backends import PandasBackendEntrypoint as PandasExpressionBackend
    from dask.dataframe.dask_expr._backends import dataframe_creation_dispatch as expression_dispatch
    from dask.dataframe.dask_expr._collection import new_collection
    from dask.dataframe.dask_expr._reductions import Len, TreeReduce
    from dask.dataframe.dask_expr._repartition import RepartitionToFewer
    from dask.dataframe.dask_expr.io.io import BlockwiseIO
    from dask.dataframe.dask_expr.io.parquet import ReadParquet
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine, PartitionObj
    from dask.dataframe.io.parquet.core import NONE_LABEL, set_index_columns
    from dask.dataframe.io.parquet.utils import _get_aggregation_depth as aggregation_depth

    create_meta = ArrowDatasetEngine._create_dd_meta
    table_to_pandas = ArrowDatasetEngine._arrow_table_to_pandas
    Expr, PartitionsFiltered = nodes.Expr, nodes.PartitionsFiltered
    is_blockwise = nodes.is_valid_blockwise_op
    can_push_filter, needed_columns = nodes.is_filter_pushdown_available, nodes.determine_column_projection
except (ImportError, AttributeError) as error:
    raise UnsupportedError(
        f"Dask {dask.__version__} has moved a private API that distread uses ({error}). "
        "Upgrade distread, or install Dask 2026.11"
    ) from error

__all__ = [
    "NONE_LABEL",
    "BlockwiseIO",
    "DataNode",
    "Expr",
    "Len",
    "List",
    "PandasExpressionBackend",
    "PandasFrameBackend",
    "PartitionObj",
    "PartitionsFiltered",
    "ReadParquet",
    "RepartitionToFewer",
    "Task",
    "TaskRef",
    "TreeReduce",
    "aggregation_depth",
    "can_push_filter",
    "concat",
    "create_meta",
    "expression_dispatch",
    "frame_dispatch",
    "is_blockwise",
    "isin_values",
    "needed_columns",
    "new_collection",
    "nodes",
    "set_index_columns",
    "table_to_pandas",
    "task_arguments",
    "users",
]


def users(node: Any, dependents: Any) -> list[Any]:
    return [user for reference in dependents[node._name] if (user := reference()) is not None]


def task_arguments(spec: Any) -> Iterator[Any]:
    """The literal arguments of a task, and of the tasks that were fused into it."""
    if isinstance(spec, Task):
        for argument in spec.args:
            yield from task_arguments(argument)
    elif type(spec) is dict:
        for inner in spec.values():
            if not isinstance(inner, Task):
                break
            yield from task_arguments(inner)
    else:
        yield spec.value if isinstance(spec, DataNode) else spec


def isin_values(node: Any) -> Any:
    """Dask wraps them as a delayed object."""
    values = node.operand("values")
    if isinstance(values, nodes._DelayedExpr):
        held = values.obj.dask[values.obj.key]
        return held.value if isinstance(held, DataNode) else None if isinstance(held, Task | tuple) else held
    return values
