"""A broadcast join on blocks that some other reader made."""

from __future__ import annotations

from collections.abc import Callable

import pyarrow as pa

from distread import settings
from distread.errors import ArgumentError
from distread.execution.builds import Build, indexed
from distread.execution.run import apply_pipeline, read_build
from distread.execution.spec import Spec
from distread.planning.predicate import ALWAYS
from distread.planning.query import BuildSide, Compiler, Join


class TableJoin:
    """It travels to every task, so it holds the build side's schema and not its rows."""

    def __init__(self, join: Join, build: Build) -> None:
        self._join = join._replace(build=None)
        self.token, self.build_schema = build.token, build.table.schema
        self._idle_s = settings.current().idle_seconds

    def schema(self, probe_schema: pa.Schema) -> pa.Schema:
        return (
            Compiler(probe_schema, "the probe side")
            .compile([self._join], [self.build_schema])
            .pipeline.schema
        )

    def __call__(self, table: pa.Table, load_build: Callable[[], pa.Table]) -> pa.Table:
        pipeline = (
            Compiler(table.schema, "the probe side").compile([self._join], [self.build_schema]).pipeline
        )
        return apply_pipeline(
            table, pipeline, [indexed(self.token, pipeline.probes[0], load_build, self._idle_s)]
        )


def whole_build(join: Join) -> tuple[BuildSide, Build]:
    schema = join.build.compile().pipeline.schema if isinstance(join.build, Spec) else join.build.schema
    if missing := [name for name in join.right_on if name not in schema.names]:
        raise ArgumentError(
            f"the build side has no column {missing[0]!r}. Its columns are {schema.names[:20]}"
        )
    columns = schema.names if join.how in ("inner", "left") else dict.fromkeys(join.right_on)
    side = BuildSide(join, tuple(columns), ALWAYS)
    return side, read_build(side)
