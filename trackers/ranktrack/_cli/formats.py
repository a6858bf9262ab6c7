"""Users' values as cells of CSV and JSON."""

from __future__ import annotations

import csv
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ranktrack._model.text import printable
from ranktrack.backends._text import for_csv


def inert(text: str) -> str:
    """For a spreadsheet and for a terminal."""
    return printable(for_csv(text))


def print_csv(headings: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(inert, headings))
    writer.writerows([_csv_cell(row.get(name)) for name in headings] for row in rows)


def _csv_cell(value: object) -> object:
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False)
    return inert(value) if isinstance(value, str) else value
