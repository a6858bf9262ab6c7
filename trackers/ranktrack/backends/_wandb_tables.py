"""W&B's incremental tables."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ranktrack.backends._names import digest
from ranktrack.backends._tables import Part, Span
from ranktrack.backends._text import for_json
from ranktrack.backends._wandb_files import Files
from ranktrack.backends._wandb_names import MEDIA, STEP, HistoryKeys
from ranktrack.backends._wandb_sdk import log_increment

MOST_INCREMENTS, MOST_ROWS = 100, 200_000
"""What W&B shows of one table."""
_LONGEST_ARTIFACT_NAME = 128
_ADDED_TO_A_KEY = len("run--incr-" + "ranktrack/" + "-from-row-123456789" + "-crc32c")


@dataclass(frozen=True)
class _Table:
    """One table at W&B. It is logged in each increment's row, and so a resumed run's summary has it."""

    name: str
    columns: list[str]
    first: int
    last: int = -1
    time: int = 0
    whole_from: int = 0
    """W&B has every row from this one to `last`, in this table or in those before it."""
    increments: list[str] = field(default_factory=list)

    def takes(self, part: Part) -> bool:
        has_room = len(self.increments) < MOST_INCREMENTS and part.span.last - self.first < MOST_ROWS
        return has_room and set(part.columns) <= set(self.columns)


class Increments:
    """W&B's table cannot get another column or outgrow its limits, so it goes on as `KEY-from-row-N`."""

    def __init__(self, run: Any, files: Files, warn: Callable[[str], None], *, online: bool) -> None:
        self._run, self._files, self._warn, self._online = run, files, warn, online
        limit = max(20, _LONGEST_ARTIFACT_NAME - _ADDED_TO_A_KEY - len(run.id))
        rule = replace(MEDIA, what="table key", limit=limit, reserved=rf"{MEDIA.reserved}|-from-row-\d+$")
        self._names = HistoryKeys(rule, warn)
        self._tables: dict[str, _Table] = {}

    def spans(self, key: str) -> list[Span]:
        if not (self._run.resumed and (state := self._run.summary.get(_state_key(key)))):
            return []
        table = self._tables[key] = _Table(**json.loads(state))
        return [Span(table.whole_from, table.last, table.time)]

    def put(self, part: Part) -> None:
        import wandb

        table = self._tables.get(part.key)
        whole_from = table.whole_from if table and part.span.first == table.last + 1 else part.span.first
        if not (table and table.takes(part)):
            table = self._successor(table, part)
        columns: list[Any] = table.columns
        cells = part.cells(columns, for_json)
        increment = wandb.Table(columns, cells, allow_mixed_types=True, log_mode="INCREMENTAL")
        with self._files.uploading((part.key, part.span.first)):
            path = log_increment(self._run, table.name, increment, table.increments, wait=self._online)
        table = replace(table, last=part.span.last, time=part.span.time, whole_from=whole_from)
        table.increments.append(path)
        row = {table.name: increment, _state_key(part.key): json.dumps(asdict(table))}
        self._run.log(row | {STEP: part.rows[-1].get("step"), "_timestamp": part.span.time / 1000})
        self._tables[part.key] = table

    def _successor(self, table: _Table | None, part: Part) -> _Table:
        name, first = self._names[part.key], part.span.first
        if first or table:
            self._warn(f"the table {name!r} goes on in tables named '{name}-from-row-N'")
            name += f"-from-row-{first}"
        return _Table(name, list(dict.fromkeys([*(table.columns if table else ()), *part.columns])), first)


def _state_key(key: str) -> str:
    return f"_ranktrack_table_{digest(key, 16)}"
