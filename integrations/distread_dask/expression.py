"""A read as a Dask expression. It soaks up columns, masks and partition choices, and plans when lowered."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from distread import Scan
from distread.execution.survey import survey
from distread.planning.files import Span
from distread.planning.predicate import Hint, Unknown, leaves
from distread.planning.query import Filter, Select
from distread.planning.slices import BLOCK_BYTES
from distread.planning.source import ROW_NUMBER
from distread_dask import masks
from distread_dask.conversion import Conversion
from distread_dask.launch import Launch
from distread_dask.partitioning import Partition
from distread_dask.private import BlockwiseIO, Len, PartitionsFiltered, can_push_filter, needed_columns, nodes
from distread_dask.tasks import Converter, lower


@dataclass(frozen=True, repr=False)
class Frame:
    """All that is settled when the DataFrame is made."""

    scan: Scan
    partitions: list[Partition]
    divisions: tuple[Any, ...] | None
    conversion: Conversion
    meta: pd.DataFrame
    token: str
    is_stock: bool  # its partitions and row labels are those that stock Dask gives

    def __dask_tokenize__(self) -> str:
        return self.token

    def __repr__(self) -> str:
        return repr(self.scan)

    @property
    def keeps_all_rows(self) -> bool:
        return all(isinstance(step, Select) for step in self.scan.spec.steps)


class ReadDistread(PartitionsFiltered, BlockwiseIO):
    # masks are applied here; hints only prune; first_partitions and first_rows are all that `head` needs
    _parameters = [
        "source",
        "columns",
        "masks",
        "hints",
        "first_partitions",
        "first_rows",
        "_partitions",
        "_series",
    ]
    _defaults = dict.fromkeys(_parameters[1:]) | {"masks": (), "hints": (), "_series": False}
    _absorb_projections = True
    _funcname = "read_parquet"

    @cached_property
    def _name(self) -> str:
        return f"read_parquet-{self.deterministic_token}"

    @property
    def columns(self) -> list[Any]:
        chosen = self.operand("columns")
        return list(self.source.meta.columns if chosen is None else chosen)

    @cached_property
    def _meta(self) -> Any:
        return self.source.meta[self.columns[0] if self._series else self.columns]

    def _divisions(self) -> tuple[Any, ...]:
        divisions: tuple[Any, ...] | None = self.source.divisions
        return divisions or (None,) * (len(self.source.partitions) + 1)

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        if isinstance(parent, nodes.Index):
            wanted = needed_columns(self, parent, dependents)
            columns = [name for name in self.columns if name in wanted]
            if columns != self.columns:
                return nodes.Index(self.substitute_parameters({"columns": columns, "_series": False}))
        elif isinstance(parent, nodes.Filter) and parent.frame._name == self._name and not self._series:
            return self._push_mask(parent, dependents)
        elif (
            isinstance(parent, Len | nodes.Lengths)
            and self.source.keeps_all_rows
            and not self.masks + self.hints
        ):
            return nodes.Literal(sum(self._lengths) if isinstance(parent, Len) else self._lengths)
        elif (
            type(parent) is nodes.Head and self.first_partitions is None and parent.operand("npartitions") > 0
        ):
            rows = parent.n if parent.n > 0 and not self.masks else None
            return parent.substitute(
                self,
                self.substitute_parameters(
                    {"first_partitions": parent.operand("npartitions"), "first_rows": rows}
                ),
            )
        return super()._simplify_up(parent, dependents)

    def _push_mask(self, parent: Any, dependents: Any) -> Any:
        if not can_push_filter(self, parent, dependents, allow_reduction=False):
            return None
        mask = masks.translate(parent.predicate, self)
        if masks.is_comparison(mask) and not self.hints:
            return self.substitute_parameters({"masks": (*self.masks, mask)})
        # Pruning must not disturb the mask's other parts, nor the labels of the rows that stay.
        row_by_row = all(node._name == self._name or _is_row_by_row(node) for node in parent.predicate.walk())
        useful = not all(isinstance(leaf, Unknown) for leaf in leaves(masks.hint(mask, self.source.meta)))
        if row_by_row and useful and not self.hints and (self._labels_from_files or not self._labels_matter):
            return parent.substitute(self, self.substitute_parameters({"hints": (mask,)}))
        return None

    @property
    def _labels_matter(self) -> bool:
        return bool(self.source.is_stock and not self.source.conversion.index)

    @property
    def _labels_from_files(self) -> bool:
        """Whether each row's default label is its number in its file."""
        whole_files = all(
            groups is None for partition in self.source.partitions for _, groups in partition.spans
        )
        return bool(self._labels_matter and whole_files and self.source.keeps_all_rows and not self.masks)

    @cached_property
    def _lengths(self) -> tuple[int, ...]:
        spec, chosen = self.source.scan.spec, [self.source.partitions[at] for at in self._partitions]
        files = spec.discover().catalog.files
        wanted = {files[position][:2] for partition in chosen for position, _ in partition.spans}
        groups = {item.position: item.groups or [] for item in survey(spec, lambda file: file[:2] in wanted)}
        return tuple(
            sum(
                g.rows for at, span in partition.spans for g in groups[at] if span is None or g.number in span
            )
            for partition in chosen
        )

    def _lower(self) -> Any:
        source: Frame = self.source
        chosen = list(self._partitions)
        layout: dict[int, list[Span]] = {}
        for place in sorted(set(chosen[: self.first_partitions])):
            for position, groups in source.partitions[place].spans:
                layout.setdefault(position, []).append(Span(place, groups))
        names = source.conversion.to_read(
            [*self.columns, *(name for mask in self.masks for name in masks.columns_in(mask))]
        )
        names += [ROW_NUMBER] if self.hints and self._labels_from_files else []
        pruning = [Filter(Hint(masks.hint(mask, source.meta))) for mask in self.masks + self.hints]
        everything = len(self.columns) == len(source.meta.columns) and self.operand("columns") is None
        spec = source.scan.spec.then(*pruning, Select(tuple(names), exhaustive=everything))
        launch = Launch(spec, BLOCK_BYTES, self.first_rows, layout)
        source.scan.last_run = launch.run.record
        converter = Converter(source.conversion, self._meta, self.masks, self._name)
        return lower(launch, converter, chosen, source.partitions, self.divisions, self._name)


def _is_row_by_row(node: Any) -> bool:
    return isinstance(node, nodes.Elemwise | nodes._DelayedExpr) and not isinstance(
        node, nodes.Map | nodes.Apply
    )
