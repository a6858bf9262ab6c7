"""How values are written for people and for programs. Users' text reaches the terminal only through here."""

from __future__ import annotations

import csv
import json
import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ranktrack._model.records import Status
from ranktrack._model.text import printable
from ranktrack.backends._text import for_csv

SCREEN_LINES = 39  # and one for the prompt
_COLOURS = {"running": "cyan", "finished": "green", "failed": "red", "killed": "yellow"}
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def line(value: object, style: str = "", limit: int = 2000) -> Text:
    """Any value as one line of inert text."""
    words = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = Text(printable(words).replace("\n", "\\n").replace("\t", "\\t"), style)
    text.truncate(limit, overflow="ellipsis")
    return text


def wrapped(text: str, width: int, style: str = "", indent: int = 0) -> list[Text]:
    """Inert lines that fit `width`. What does not fit is indented further than the line it belongs to."""
    lines = []
    measure = console()
    for whole in text.split("\n"):
        words = whole.lstrip(" ")
        margin = min(indent + len(whole) - len(words), width // 4)
        inert = line(words, style)
        first, *others = inert.wrap(measure, max(1, width - margin), overflow="fold")
        rest = Text(inert.plain[len(first) :].lstrip(" "), style)
        more = list(rest.wrap(measure, max(1, width - margin - 4), overflow="fold")) if others else []
        lines += [Text(" " * margin) + first, *(Text(" " * (margin + 4)) + part for part in more)]
    for found in lines:
        found.rstrip()
    return lines


def aligned(
    rows: Iterable[Mapping[str, Text]], widths: Mapping[str, int], gap: int, numbers: Collection[str]
) -> list[Text]:
    """One line for each row. rich's Table would cut every column, and needs seconds for a thousand rows."""
    lines = []
    for row in rows:
        for name, width in widths.items():
            row[name].truncate(width, overflow="ellipsis")
            row[name].align("right" if name in numbers else "left", width)
        lines.append(Text(" " * gap).join(row[name] for name in widths))
        lines[-1].rstrip()
    return lines


def columns(
    headers: Sequence[str], rows: Iterable[Sequence[Text]], width: int, *, fold: bool = True
) -> list[Text]:
    """Names, and figures that stay whole. A name with too little room is folded, or else loses its middle."""
    table = [[Text(header, "bold") for header in headers], *rows]
    widths = [max(text.cell_len for text in column) for column in zip(*table, strict=True)]
    widths[0] = min(widths[0], max(len(headers[0]), width - sum(widths[1:]) - 2 * len(widths[1:])))
    lines = []
    measure = console()
    for name, *figures in table:
        parts = name.wrap(measure, widths[0], overflow="fold") if fold else [_shortened(name, widths[0])]
        first, *others = parts
        first.align("left", widths[0])
        for figure, room in zip(figures, widths[1:], strict=True):
            figure.align("right", room)
        lines += [Text("  ").join([first, *figures]), *others]
    for found in lines:
        found.rstrip()
        found.truncate(width, overflow="ellipsis")
    return lines


def _shortened(name: Text, width: int) -> Text:
    """Keys that are alike often differ only at their end."""
    if name.cell_len <= width:
        return name
    end = name[-(width // 2) :]
    name.truncate(max(1, width - end.cell_len), overflow="ellipsis")
    return name + end


def folded(text: str, width: int) -> list[Text]:
    """One line of text as inert lines that fit `width`."""
    return list(line(text, limit=1 << 30).wrap(console(), width, overflow="fold"))


def print_json(value: object) -> None:
    # With `indent`, json.dumps takes seconds for thousands of keys.
    print(msgspec.json.format(json.dumps(value), indent=2))


def status(word: Status) -> Text:
    return line(word, _COLOURS.get(word, ""))


def number(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def json_number(value: float) -> float | str:
    """JSON has no NaN or infinity. Python, pandas and JavaScript all make numbers of these strings."""
    return value if math.isfinite(value) else json.dumps(value)


def json_value(value: object) -> Any:
    """With `json_number` for all of its floats."""
    if isinstance(value, dict):
        return {name: json_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(json_value, value))
    return json_number(value) if isinstance(value, float) else value


def cell(value: object) -> str:
    """A table's cell or an annotated value, with short numbers. It is not yet inert."""
    if isinstance(value, list):
        items = (json.dumps(v, ensure_ascii=False) if isinstance(v, str) else cell(v) for v in value)
        return f"[{', '.join(items)}]"
    if isinstance(value, float):
        return number(value)
    return value if isinstance(value, str) else json.dumps(value)


def span(seconds: float, units: int = 2) -> str:
    """As in "45s", "3m07s" or "2d11h"."""
    left = max(0, int(seconds))
    parts = list[str]()
    for letter, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count:0{2 if parts else 1}}{letter}")
    return "".join(parts[:units]) or "0s"


def table(names: str, *numbers: str) -> Table:
    """A column of names, which fold, and columns of numbers."""
    columns = (Column(header, justify="right", no_wrap=True) for header in numbers)
    return Table(Column(names, overflow="fold"), *columns, box=None, pad_edge=False, header_style="bold")


def stacked(parts: Iterable[RenderableType | None]) -> Group:
    """With an empty line between them."""
    return Group(*[item for part in parts if part for item in (Text(), part)][1:])


# MERGED from formats: Users' values as cells of CSV and JSON.


def csv_text(text: str) -> str:
    """For a spreadsheet and for a terminal."""
    return printable(for_csv(text))


def print_csv(headings: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(csv_text, headings))
    writer.writerows([_csv_cell(row.get(name)) for name in headings] for row in rows)


def _csv_cell(value: object) -> object:
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False)
    return csv_text(value) if isinstance(value, str) else value
