"""A table of one line a row, fitted to the terminal. Through rich's Table, thousands of rows take seconds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style


class GridCell(NamedTuple):
    text: str
    style: str = ""


@dataclass(eq=False)
class GridColumn:
    heading: str
    cells: list[GridCell]
    is_numbers: bool = False
    narrowest: int | None = None
    """How far its cells may be cut, if at all."""
    above: str = ""
    """The first part of a heading that is folded."""
    width: int = field(init=False)

    def __post_init__(self) -> None:
        self._widest = max(_width(cell.text) for cell in set(self.cells))
        self.width = max(self._widest, cell_len(self.heading))

    @property
    def least_width(self) -> int:
        cells = min(self._widest, self.narrowest or self._widest)
        return max(cells, cell_len(self.above), cell_len(self.heading))

    def fold_heading(self) -> None:
        """In two, after the separator that is nearest to its middle."""
        name = self.heading
        ends = [found.end() for found in re.finditer(r"[./_ ](?=.)", self.heading)]
        if ends and cell_len(name) > self._widest:
            end = min(ends, key=lambda end: abs(2 * end - len(name)))
            self.above, self.heading = name[:end].rstrip(), name[end:]
            self.width = max(self._widest, self.least_width)


def fit(columns: list[GridColumn], room: int, spare: Sequence[GridColumn]) -> int:
    """Makes them fit, and returns the gap between them.

    In turn it drops the `spare` ones, folds headings, cuts cells from the right, and drops the last columns.
    """

    def excess(gap: int) -> int:
        return max(0, sum(column.width + gap for column in columns) - gap - room)

    for column in spare:
        if excess(2):
            columns.remove(column)
    for column in sorted(columns, key=lambda column: -len(column.heading)):
        if excess(1):
            column.fold_heading()
    while len(columns) > 1 and sum(column.least_width + 1 for column in columns) - 1 > room:
        columns.pop()
    for column in reversed(columns):
        column.width = max(column.width - excess(1), column.least_width)
    return 1 if excess(2) else 2


def segments(columns: Sequence[GridColumn], gap: int) -> Iterator[Segment]:
    if any(column.above for column in columns):
        yield from _line([GridCell(column.above, "bold") for column in columns], columns, gap)
    yield from _line([GridCell(column.heading, "bold") for column in columns], columns, gap)
    for cells in zip(*(column.cells for column in columns), strict=True):
        yield from _line(cells, columns, gap)


def _line(cells: Sequence[GridCell], columns: Sequence[GridColumn], gap: int) -> Iterator[Segment]:
    plain = ""
    for (whole, style), column in zip(cells, columns, strict=True):
        room = column.width - _width(whole)
        text = whole if room >= 0 else _cut(whole, column.width)
        before, after = (" " * room, "") if column.is_numbers else ("", " " * room)
        if style:
            yield from (Segment(plain + before), Segment(text, Style.parse(style)))
        plain = ("" if style else plain + before + text) + after + " " * gap
    yield Segment(plain.rstrip() + "\n")


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _cut(text: str, width: int) -> str:
    """In the middle, since names in a sweep differ at their ends."""
    tail = set_cell_size(text[::-1], width // 2)[::-1]
    return f"{set_cell_size(text, width - width // 2 - 1)}…{tail}"
