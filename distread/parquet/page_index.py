"""A chunk's pages: where each is, which rows it holds, and what is known of its values."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import Any

from distread.errors import BadFileError
from distread.parquet import thrift
from distread.parquet.statistics import ALL_NULL, Domain, Facts
from distread.ranges import Range, Ranges, merge


class Pages:
    def __init__(self, offset_index: Any, chunk: Range, rows: int) -> None:
        pages = thrift.OffsetIndex.read(offset_index, "page index")[0].pages
        if not pages or any(None in (page.offset, page.size, page.first_row) for page in pages):
            raise BadFileError("its page index is damaged (a page is incomplete)")
        self.row_edges: list[int] = [*(page.first_row for page in pages), rows]
        # A page runs to the start of the next, whatever size a writer gave it.
        self._byte_edges: list[int] = [*(page.offset for page in pages), chunk[1]]
        self._start = chunk[0]
        rising = all(a < b for a, b in pairwise(self._byte_edges))
        rising &= all(a <= b for a, b in pairwise(self.row_edges))
        if not rising or self.row_edges[0] != 0 or self._byte_edges[0] < self._start:
            raise BadFileError("its page index is damaged (pages are out of order, or outside their chunk)")

    def _holding(self, rows: Ranges) -> list[tuple[int, int]]:
        edges = self.row_edges
        return [(bisect_right(edges, start) - 1, bisect_left(edges, end)) for start, end in rows]

    def widen(self, rows: Ranges) -> Ranges:
        """All rows of the pages that hold these."""
        return merge((self.row_edges[first], self.row_edges[last]) for first, last in self._holding(rows))

    def byte_ranges(self, rows: Ranges) -> Ranges:
        """The dictionary page, and the pages that hold these rows."""
        edges = self._byte_edges
        return merge([(self._start, edges[0]), *((edges[a], edges[b]) for a, b in self._holding(rows))])

    def facts(self, column_index: Any, domain: Domain) -> list[Facts]:
        index, _ = thrift.ColumnIndex.read(column_index, "page index")
        count = len(self.row_edges) - 1
        null_counts = index.null_counts or [None] * count
        if any(
            len(items or ()) != count for items in (index.null_pages, index.mins, index.maxes, null_counts)
        ):
            raise BadFileError("its page index is damaged (its lists differ in length)")
        pages = zip(
            index.null_pages, index.mins, index.maxes, null_counts, pairwise(self.row_edges), strict=True
        )
        return [
            # Some writers call a page null when they merely have no bounds for it.
            (ALL_NULL if nulls == end - start else Facts())
            if null_page
            else domain.facts(low, high, nulls if nulls != end - start else None, end - start, exact=False)
            for null_page, low, high, nulls, (start, end) in pages
        ]
