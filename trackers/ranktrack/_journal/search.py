"""Finding runs by their params and results, for `search_runs` and `ranktrack ls`."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, get_args

from ranktrack._journal import summary, synopsis
from ranktrack._journal.root import runs_folder
from ranktrack._model import conditions
from ranktrack._model.columns import Column, Columns, Row
from ranktrack._model.conditions import Condition
from ranktrack._model.entries import Summary
from ranktrack._model.history import Fork
from ranktrack._model.records import Status, TrackerError
from ranktrack._runtime import Warnings, say


class Listed(NamedTuple):
    folder: Path
    run: Summary
    row: Row


class Search:
    """The runs in `root` that meet all conditions, in order."""

    def __init__(self, root: Path, where: Iterable[str], sort: Iterable[str], columns: Sequence[str]) -> None:
        wanted = [conditions.parse(text) for text in where]
        self.runs = _load(root)
        self.total = len(self.runs)
        self.chosen: dict[str, Column] = {}
        """What `columns` names, by heading."""
        self.used: dict[str, Column] = {}
        """What `where` and `sort` name."""
        if self.runs:  # or else every name would be unknown
            names = Columns([listed.row for listed in self.runs], Warnings())
            self.chosen = names.chosen(columns)
            for condition in wanted:
                self._filter(condition, names)
            self._sort(list(names.split(sort)), names)

    def table(self) -> tuple[list[str], list[dict[str, Any]]]:
        """The headings and the rows. Without chosen columns, it has all that these runs have."""
        rows = [listed.row for listed in self.runs]
        columns: Mapping[str, Column] = (
            {"id": Column("fields", "id")} | self.chosen if self.chosen else Columns(rows, say).all()
        )
        return list(columns), [{name: column.of(row) for name, column in columns.items()} for row in rows]

    def _filter(self, condition: Condition, names: Columns) -> None:
        is_text = not condition.is_order and conditions.number(condition.value) is None
        column = self.used[condition.name] = names.find(condition.name, for_text=is_text)
        test = _field_test(condition, column.key) if column.source == "fields" else condition.test()
        self.runs = [listed for listed in self.runs if test(column.of(listed.row))]

    def _sort(self, keys: Sequence[str], names: Columns) -> None:
        self.used |= {name: names.find(name) for name in (key.removeprefix("-") for key in keys)}
        for key in reversed(keys):
            self._sort_by(self.used[key.removeprefix("-")], descends=key.startswith("-"))

    def _sort_by(self, column: Column, *, descends: bool) -> None:
        self.runs.sort(key=lambda run: conditions.sort_key(column.of(run.row), descends), reverse=descends)


def search_runs(
    dir: str | os.PathLike[str] | None = None,
    *,
    where: str | Iterable[str] = (),
    sort: str | Iterable[str] = (),
    columns: str | Iterable[str] = (),
) -> list[dict[str, Any]]:
    """One flat row for each run in `dir` (default: RANKTRACK_DIR or ./runs), for `pandas.DataFrame`.

    `where`, `sort` and `columns` are those of `ranktrack ls`, such as "lr<0.01", "-val/acc" and "val/*".
    Without `columns`, a row has the run's fields, "params.NAME" and "summary.KEY". What a run lacks is None.
    """
    if isinstance(dir, str) and set(dir) & set("<>=") and not Path(dir).expanduser().exists():
        raise TrackerError(f"there is no folder {dir!r}. If it is a condition, pass it as where={dir!r}")
    options = _texts("where", where), _texts("sort", sort), _texts("columns", columns)
    return Search(runs_folder(dir), *options).table()[1]


def _texts(name: str, given: Any) -> list[str]:
    texts: list[Any] = (
        [given] if isinstance(given, str | Mapping) or not isinstance(given, Iterable) else list(given)
    )
    if not all(isinstance(text, str) for text in texts):
        raise TrackerError(f"{name} must be a string or a list of strings, not {given!r}")
    return texts


def _load(root: Path) -> list[Listed]:
    found = []
    for folder, run in summary.load_all(root, skipped=say):
        try:
            status = summary.status(run, folder)  # first: a writer that is found dead has written all
            values = synopsis.load(folder, run, skipped=say)
        except (TrackerError, FileNotFoundError) as error:  # unreadable, or just deleted
            say(str(error))
            continue
        fields = {
            "id": run.id,
            "name": run.name,
            "project": run.project,
            "group": run.group,
            "tags": run.tags,
            "parent": run.parent and str(Fork(*run.parent)),
            "status": status,
            "started": run.started,
            "duration": summary.duration(run, status),
            "world_size": run.world_size,
            "last_step": values.last_step,
            "dir": str(folder),
        }
        found.append(
            Listed(folder, run, {"fields": fields, "params": values.params, "summary": values.summary})
        )
    return found


def _field_test(condition: Condition, field: str) -> Callable[[Any], bool]:
    if field == "status" and condition.value not in get_args(Status):
        raise TrackerError(
            f"there is no status {condition.value!r}: choose from {', '.join(get_args(Status))}"
        )
    if field == "parent" and "@" not in condition.value:
        of_id = condition.test(is_label=True)
        return lambda parent: of_id(parent and parent.rpartition("@")[0])
    if field == "started" and re.fullmatch(r"\d{4}-\d\d-\d\d", condition.value):  # the whole day
        of_day = condition._replace(value=condition.value.replace("-", "")).test(is_label=True)
        return lambda moment: of_day(int(time.strftime("%Y%m%d", time.localtime(moment))))
    if field == "started" and conditions.number(condition.value) is None:
        try:
            condition = condition._replace(value=str(datetime.fromisoformat(condition.value).timestamp()))
        except ValueError:
            raise TrackerError(
                f"started needs a time, such as 2026-12-24 or 2026-12-24T18:30, not {condition.value!r}"
            ) from None
    return condition.test(is_label=True)
