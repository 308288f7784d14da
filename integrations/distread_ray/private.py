"""All that we use of Ray Data's private API."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from time import monotonic, sleep
from typing import Any

import pyarrow as pa
import ray

from distread.errors import UnsupportedError

try:
    from ray.data._internal.arrow_block import _BATCH_SIZE_PRESERVING_STUB_COL_NAME
    from ray.data._internal.datasource_v2.common.synthesized_columns import _compute_row_hashes
    from ray.data._internal.execution.execution_callback import ExecutionCallback
    from ray.data._internal.execution.operators.limit_operator import LimitOperator
    from ray.data._internal.logical.interfaces import LogicalPlan, Rule
    from ray.data._internal.logical.operators import Limit, Read
    from ray.data._internal.logical.optimizers import LogicalOptimizer, get_logical_ruleset
    from ray.data._internal.logical.rules.limit_pushdown import LimitPushdownRule
    from ray.data.read_api import _resolve_parquet_args
except ImportError as error:
    raise UnsupportedError(
        f"Ray {ray.__version__} has moved a private API that distread uses ({error}). "
        "Upgrade distread, or install Ray 2.61"
    ) from error

_SHARE_PATIENCE_S = 0.03
_starting = threading.local()


def keep_row_count(table: pa.Table) -> pa.Table:
    """Ray loses the length of a block with no columns, unless it has this placeholder."""
    if table.num_columns:
        return table
    return pa.table({_BATCH_SIZE_PRESERVING_STUB_COL_NAME: pa.nulls(table.num_rows)})


def row_hashes(path: str, first_row: int, count: int) -> Any:
    return _compute_row_hashes(path, first_row, count)


def to_tensors(table: pa.Table, shapes: dict[str, Any]) -> pa.Table:
    present = {name: shape for name, shape in shapes.items() if name in table.column_names}
    return _resolve_parquet_args(present)["_block_udf"](table) if present else table


def epoch(context: Any) -> int:
    return int(context._execution_idx)


def sole_datasource(dataset: Any) -> Any:
    """The datasource, if all that the dataset does can be pushed into it."""
    operator = LogicalOptimizer().optimize(LogicalPlan(dataset._logical_plan.dag, dataset.context)).dag
    return getattr(operator, "datasource", None)


def push_limits_into(datasource: type) -> None:
    """Ray tells a read of a limit only if some other step lies between the two, so not for a plain `take`."""

    def push(node: Any) -> Any:
        read = node.input_dependencies[0] if isinstance(node, Limit) else None
        if (
            isinstance(read, Read)
            and isinstance(read.datasource, datasource)
            and read.per_block_limit is None
        ):
            return Limit(node.limit, input_dependencies=[replace(read, per_block_limit=node.limit)])
        return node

    class PushLimit(Rule):
        @classmethod
        def dependencies(cls) -> list[type]:
            return [LimitPushdownRule]

        def apply(self, plan: Any) -> Any:
            return LogicalPlan(plan.dag._apply_transform(push), plan.context)

    get_logical_ruleset().add(PushLimit)


def when_execution_ends(close: Callable[[], None]) -> None:
    """Call from `get_read_tasks`, which the executor runs on its caller's thread just before it starts."""
    _starting.closers = [*getattr(_starting, "closers", [])[-100:], close]


def _knows_its_share(executor: Any) -> bool:
    """Ask again for the executor's share of the cluster.

    Ray's first answer is always "nothing yet". The executor keeps that for a second, in which it runs
    one task at a time, however large the cluster is.
    """
    manager = executor._resource_manager
    manager._global_limits_last_update_time = 0
    return bool(manager.get_global_limits().cpu)


class _Watcher(ExecutionCallback):
    def __init__(self) -> None:
        self._closers: list[Callable[[], None]] = []
        self._settled = False

    def before_execution_starts(self, executor: Any) -> None:
        self._closers, _starting.closers = getattr(_starting, "closers", []), []
        # Under a limit one task may well be enough, and Ray kills the workers of those that it cancels.
        self._settled = any(isinstance(operator, LimitOperator) for operator in executor._topology)
        deadline = monotonic() + _SHARE_PATIENCE_S
        while not (self._settled or _knows_its_share(executor)) and monotonic() < deadline:
            sleep(0.001)

    def on_execution_step(self, executor: Any) -> None:
        self._settled = self._settled or _knows_its_share(executor)

    def after_execution_succeeds(self, executor: Any) -> None:
        while self._closers:
            self._closers.pop()()

    def after_execution_fails(self, executor: Any, error: Exception) -> None:
        self.after_execution_succeeds(executor)


def watch_executions(dataset: Any) -> None:
    classes = dataset.context.custom_execution_callback_classes
    if _Watcher not in classes:
        dataset.context.custom_execution_callback_classes = [*classes, _Watcher]
