"""Finding runs by their params and results, for `search_runs` and `ranktrack ls`."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from ranktrack._journal import lines
from ranktrack._journal.layout import JOURNAL, is_run, runs_folder
from ranktrack._journal.read import query, summary
from ranktrack._journal.read import summary as synopsis
from ranktrack._journal.read.query import Column, Columns, Condition, RunRow
from ranktrack._model.entries import LabelsEntry, RunSummary
from ranktrack._model.history import Fork
from ranktrack._model.records import Status, TrackerError
from ranktrack._runtime.warnings import Warnings, say


class ListedRun(NamedTuple):
    folder: Path
    run: RunSummary
    row: RunRow


class Search:
    """The runs in `root` that meet all conditions, in order."""

    def __init__(self, root: Path, where: Iterable[str], sort: Iterable[str], columns: Sequence[str]) -> None:
        wanted = [query.parse_condition(text) for text in where]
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
        is_text = not condition.is_order and query.as_number(condition.value) is None
        column = self.used[condition.name] = names.find(condition.name, for_text=is_text)
        test = _field_test(condition, column.key) if column.source == "fields" else condition.test()
        self.runs = [listed for listed in self.runs if test(column.of(listed.row))]

    def _sort(self, keys: Sequence[str], names: Columns) -> None:
        self.used |= {name: names.find(name) for name in (key.removeprefix("-") for key in keys)}
        for key in reversed(keys):
            self._sort_by(self.used[key.removeprefix("-")], descends=key.startswith("-"))

    def _sort_by(self, column: Column, *, descends: bool) -> None:
        self.runs.sort(key=lambda run: query.sort_key(column.of(run.row), descends), reverse=descends)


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


def _load(root: Path) -> list[ListedRun]:
    found = []
    for folder, run in summary.load_all(root, skipped=say):
        try:
            status = summary.status(run, folder)  # first: a writer that is found dead has written all
            values = synopsis.load_synopsis(folder, run, skipped=say)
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
            ListedRun(folder, run, {"fields": fields, "params": values.params, "summary": values.summary})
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
    if field == "started" and query.as_number(condition.value) is None:
        try:
            condition = condition._replace(value=str(datetime.fromisoformat(condition.value).timestamp()))
        except ValueError:
            raise TrackerError(
                f"started needs a time, such as 2026-12-24 or 2026-12-24T18:30, not {condition.value!r}"
            ) from None
    return condition.test(is_label=True)


# MERGED from lookup: From what a user calls a run to its folder.


def find_run(given: str, root: Path, *, by_beginning: bool = True) -> Path:
    """`given` is a folder, "latest", an id, a name, or the beginning of an id; in that order."""
    for folder in (
        (Path(given).expanduser() if given.startswith("~/") else Path(given)).absolute(),
        root / given,
    ):
        if is_run(folder):
            return folder
    runs = summary.load_all(root, skipped=say)
    if given == "latest" and runs:
        return runs[-1][0]
    for found, how in (
        ([folder for folder, run in runs if run.id == given], "have the id"),  # a folder may be renamed
        ([folder for folder, run in runs if run.name == given], "have the name"),
        (
            [folder for folder, run in runs if by_beginning and given and run.id.startswith(given)],
            "begin with",
        ),
    ):
        if len(found) == 1:
            return found[0]
        if found:
            raise TrackerError(f"{len(found)} runs {how} {given!r}: choose from {_some(found)}")
    if "/" in given or not given:
        raise TrackerError(f"{given!r} is not a run folder: it has no {JOURNAL}")
    raise TrackerError(
        f"there is no run {given!r} in {root}: see `ranktrack ls`" if runs else no_runs_message(root)
    )


def no_runs_message(root: Path) -> str:
    return f"there are no runs in {root}: name another folder with --dir or RANKTRACK_DIR"


def _some(folders: list[Path]) -> str:
    return "..., " * (len(folders) > 5) + ", ".join(folder.name for folder in folders[-5:])


# MERGED from following: Follows a live run, also when it gets its id or turns out to continue another run.


T = TypeVar("T")


def follow_run(folder: Path, watch: Callable[[Path, lines.JournalReader], T]) -> T:
    """Calls `watch` anew for each folder that the run has. It must return once its journal has gone."""
    while True:
        with contextlib.closing(lines.open_reader(folder, Warnings())) as journal:
            try:
                result = watch(folder, journal)
                if journal.is_in_place:
                    return result
            except (TrackerError, FileNotFoundError):
                if journal.is_in_place:
                    raise
            folder = _next_folder(folder, journal)
        say(f"the run goes on as {folder.name}: following it from its start")


def _next_folder(folder: Path, journal: lines.JournalReader) -> Path:
    """The open journal says where its run has gone."""
    ids = [entry.id for entry, _, _ in journal.read(with_points=False) if isinstance(entry, LabelsEntry)]
    found = folder.with_name(Path(ids[-1]).name) if ids else folder
    if not is_run(found):
        raise TrackerError(f"the run {folder} is gone: it was deleted or moved. See `ranktrack ls`")
    return found
