"""How single values are written, for people and for programs.

Users' text reaches the terminal only through here. It is made *inert* on the way: control characters are
spelt out, and rich reads no markup in it.
"""

from __future__ import annotations

import csv
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from rich.console import Console, Group, RenderableType
from rich.text import Text

from ranktrack._model.records import Status
from ranktrack._model.text import printable
from ranktrack.backends._text import for_csv

SCREEN_LINES = 39
"""`why` fits into a screen of 40 lines, with one left for the prompt."""
LONGEST_LINE = 2000
"""A line is cut here unless its caller says otherwise, so that a huge value cannot flood the terminal."""
_STATUS_COLOURS = {"running": "cyan", "finished": "green", "failed": "red", "killed": "yellow"}
_TIME_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def console(*, stderr: bool = False) -> Console:
    """Returns a console that takes text literally, without markup, emoji or highlighting."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def line(value: object, style: str = "", limit: int = LONGEST_LINE) -> Text:
    """Returns any value as one line of inert text."""
    words = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = Text(printable(words).replace("\n", "\\n").replace("\t", "\\t"), style)
    text.truncate(limit, overflow="ellipsis")
    return text


def folded(text: str, width: int) -> list[Text]:
    """Returns a text of any length as inert lines that fit `width`."""
    measure = console()
    return [
        part
        for paragraph in text.split("\n")
        for part in line(paragraph, limit=sys.maxsize).wrap(measure, width, overflow="fold")
    ]


def wrapped(text: str, width: int, style: str = "", indent: int = 0) -> list[Text]:
    """Returns inert lines that fit `width` and keep their indentation. Continuations are indented further."""
    lines = []
    measure = console()
    for original in text.split("\n"):
        words = original.lstrip(" ")
        margin = min(indent + len(original) - len(words), width // 4)
        inert = line(words, style)
        first, *others = inert.wrap(measure, max(1, width - margin), overflow="fold")
        lines.append(Text(" " * margin) + first)
        if others:
            rest = Text(inert.plain[len(first) :].lstrip(" "), style)
            for part in rest.wrap(measure, max(1, width - margin - 4), overflow="fold"):
                lines.append(Text(" " * (margin + 4)) + part)
    for each in lines:
        each.rstrip()
    return lines


def stacked(parts: Iterable[RenderableType | None]) -> Group:
    """Puts parts below each other, with an empty line between them. Empty parts are left out."""
    items = [item for part in parts if part for item in (Text(), part)]
    return Group(*items[1:])


def status(word: Status) -> Text:
    return line(word, _STATUS_COLOURS.get(word, ""))


def number(value: float) -> str:
    """Returns a number with four significant digits, or without an exponent if it is a moderate integer."""
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def span(seconds: float, units: int = 2) -> str:
    """Returns a length of time in its largest units, as in "45s", "3m07s" or "2d11h"."""
    left = max(0, int(seconds))
    parts: list[str] = []
    for letter, size in _TIME_UNITS:
        count, left = divmod(left, size)
        if parts:
            parts.append(f"{count:02}{letter}")
        elif count:
            parts.append(f"{count}{letter}")
    return "".join(parts[:units]) or "0s"


def cell(value: object) -> str:
    """Returns a table's cell or an annotated value, with short numbers. The result is not yet inert."""
    if isinstance(value, list):
        items = (
            json.dumps(item, ensure_ascii=False) if isinstance(item, str) else cell(item) for item in value
        )
        return f"[{', '.join(items)}]"
    if isinstance(value, float):
        return number(value)
    return value if isinstance(value, str) else json.dumps(value)


def print_json(value: object) -> None:
    # msgspec does the indenting, since json.dumps takes seconds for it with thousands of keys.
    print(msgspec.json.format(json.dumps(value), indent=2))


def json_number(value: float) -> float | str:
    """Returns NaN and infinity, which JSON lacks, as strings that Python, pandas and JavaScript all parse."""
    return value if math.isfinite(value) else json.dumps(value)


def json_value(value: object) -> Any:
    """Applies `json_number` to all floats in a value."""
    if isinstance(value, dict):
        return {name: json_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(json_value, value))
    return json_number(value) if isinstance(value, float) else value


def print_csv(headings: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(csv_text, headings))
    writer.writerows([_csv_cell(row.get(name)) for name in headings] for row in rows)


def csv_text(text: str) -> str:
    """Makes a text inert both for a spreadsheet and for a terminal."""
    return printable(for_csv(text))


def _csv_cell(value: object) -> object:
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False)
    return csv_text(value) if isinstance(value, str) else value
