"""Fits columns into the terminal's width. rich's Table would cut numbers, and take seconds for many rows.

A short grid is a list of rows of `Text`. `natural_widths` measures it, `narrow_widest` takes room from the
columns that can spare it, and `aligned` makes each row's line. `names_and_figures` does all three for the
commonest shape.

The grid of `ls` may have thousands of rows, for which even a `Text` in each cell is too slow. It is a list of
`GridColumn` with plain strings, which `fit` narrows and `segments` writes.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from ranktrack._cli.render import terminal

GAP = 2
"""This many spaces lie between two columns. A grid that is short of room has only one."""


def natural_widths(rows: Iterable[Sequence[Text]]) -> list[int]:
    """Returns the width of each column's widest cell."""
    return [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]


def total_width(widths: Sequence[int], gap: int = GAP) -> int:
    """Returns the width of a line with these columns, and the gaps between them."""
    return sum(widths) + gap * (len(widths) - 1)


def narrow_widest(widths: list[int], room: int, least_widths: Mapping[int, int], gap: int = GAP) -> None:
    """Narrows the widest of the columns in `least_widths`, until all fit or that one is at its least."""
    while total_width(widths, gap) > room:
        widest = max(least_widths, key=widths.__getitem__)
        if widths[widest] <= least_widths[widest]:
            return
        widths[widest] -= 1


def aligned(
    cells: Sequence[Text], widths: Sequence[int], numbers: Collection[int] = (), gap: int = GAP
) -> Text:
    """Cuts or pads the cells in place, and joins them. The columns in `numbers` are aligned to the right."""
    for column, (cell, width) in enumerate(zip(cells, widths, strict=True)):
        cell.truncate(width, overflow="ellipsis")
        cell.align("right" if column in numbers else "left", width)
    line = Text(" " * gap).join(cells)
    line.rstrip()
    return line


def names_and_figures(
    headings: Sequence[str], rows: Iterable[Sequence[Text]], width: int, *, fold: bool = True
) -> list[Text]:
    """Lays out a column of names, and columns of figures that stay whole.

    A name with too little room is folded onto further lines, or without `fold` loses its middle.
    """
    table = [[Text(heading, "bold") for heading in headings], *rows]
    widths = natural_widths(table)
    narrow_widest(widths, width, {0: len(headings[0])})
    measure = terminal.console()
    lines = []
    for name, *figures in table:
        parts = name.wrap(measure, widths[0], overflow="fold") if fold else [_shortened(name, widths[0])]
        first, *others = parts
        lines += [aligned([first, *figures], widths, numbers=range(1, len(widths))), *others]
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return lines


def _shortened(name: Text, width: int) -> Text:
    """Cuts out the middle of a name, since keys that are alike often differ only at their end."""
    if name.cell_len <= width:
        return name
    end = name[-(width // 2) :]
    name.truncate(max(1, width - end.cell_len), overflow="ellipsis")
    shortened = name + end
    shortened.truncate(width, overflow="crop")  # Wide characters at the end may have taken all the room.
    return shortened


class GridCell(NamedTuple):
    text: str
    style: str = ""


@dataclass(eq=False)
class GridColumn:
    """One column of a long grid."""

    heading: str
    cells: list[GridCell]
    is_numbers: bool = False
    narrowest: int | None = None
    """Its cells may be cut to this width. With None they stay whole."""
    above: str = ""
    """If the heading has been folded, this is its first part."""
    width: int = field(init=False)

    def __post_init__(self) -> None:
        self._widest_cell = max(_width(cell.text) for cell in set(self.cells))
        self.width = max(self._widest_cell, cell_len(self.heading))

    @property
    def least_width(self) -> int:
        of_cells = min(self._widest_cell, self.narrowest or self._widest_cell)
        return max(of_cells, cell_len(self.above), cell_len(self.heading))

    def fold_heading(self) -> None:
        """Folds a heading that is wider than the cells, after the separator that is nearest to its middle."""
        name = self.heading
        ends = [separator.end() for separator in re.finditer(r"[./_ ](?=.)", name)]
        if ends and cell_len(name) > self._widest_cell:
            end = min(ends, key=lambda end: abs(2 * end - len(name)))
            self.above = name[:end].rstrip()
            self.heading = name[end:]
            self.width = max(self._widest_cell, self.least_width)


def fit(columns: list[GridColumn], room: int, spare: Sequence[GridColumn]) -> int:
    """Changes the columns so that they fit, and returns the gap to leave between them.

    As far as needed, it drops the `spare` ones, folds headings, drops the last columns, and cuts cells.
    """

    def excess(gap: int) -> int:
        return max(0, total_width([column.width for column in columns], gap) - room)

    for column in spare:
        if excess(GAP):
            columns.remove(column)
    for column in sorted(columns, key=lambda column: -len(column.heading)):
        if excess(1):
            column.fold_heading()
    while len(columns) > 1 and total_width([column.least_width for column in columns], gap=1) > room:
        columns.pop()
    for column in reversed(columns):
        column.width = max(column.width - excess(1), column.least_width)
    return 1 if excess(GAP) else GAP


def segments(columns: Sequence[GridColumn], gap: int) -> Iterator[Segment]:
    """Gives the headings and the rows, in the form that rich prints fastest."""
    if any(column.above for column in columns):
        yield from _row_segments([GridCell(column.above, "bold") for column in columns], columns, gap)
    yield from _row_segments([GridCell(column.heading, "bold") for column in columns], columns, gap)
    for cells in zip(*(column.cells for column in columns), strict=True):
        yield from _row_segments(cells, columns, gap)


def _row_segments(cells: Sequence[GridCell], columns: Sequence[GridColumn], gap: int) -> Iterator[Segment]:
    """Gives one line. Neighbouring cells without a style share a segment."""
    plain = ""
    for (text, style), column in zip(cells, columns, strict=True):
        padding = column.width - _width(text)
        if padding < 0:
            text = _without_middle(text, column.width)
        if column.is_numbers:
            plain += " " * padding
        if style:
            yield Segment(plain)
            yield Segment(text, Style.parse(style))
            plain = ""
        else:
            plain += text
        if not column.is_numbers:
            plain += " " * padding
        plain += " " * gap
    yield Segment(plain.rstrip() + "\n")


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _without_middle(text: str, width: int) -> str:
    """Cuts out the middle of a text, since the names in a sweep differ at their ends."""
    end = set_cell_size(text[::-1], width // 2)[::-1]
    return f"{set_cell_size(text, width - width // 2 - 1)}…{end}"
