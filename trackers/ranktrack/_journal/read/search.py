"""Finds runs among those in one folder.

`Search` filters and sorts them by their params and results, for `search_runs` and `ranktrack ls`. `find_run`
finds the one run that a user names. `follow_run` finds a live run again after its folder has changed.
"""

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
from ranktrack._journal.read import parts, query, summary
from ranktrack._journal.read.query import Column, Columns, Condition, RunRow
from ranktrack._journal.read.results import summary_of
from ranktrack._model.entries import LabelsEntry, RunSummary
from ranktrack._model.history import Fork
from ranktrack._model.records import Status, TrackerError
from ranktrack._runtime.warnings import Warnings, say

T = TypeVar("T")

_MOST_LISTED = 5
"""The error for an ambiguous name lists this many of the newest runs that it fits."""


def search_runs(
    dir: str | os.PathLike[str] | None = None,
    *,
    where: str | Iterable[str] = (),
    sort: str | Iterable[str] = (),
    columns: str | Iterable[str] = (),
) -> list[dict[str, Any]]:
    """Returns one flat row for each run in `dir` (default: RANKTRACK_DIR or ./runs), for `pandas.DataFrame`.

    Without `columns`, a row has the run's fields, "params.NAME" and "summary.KEY". With them, it has "id" and
    those. What a run lacks is None. The arguments take the same texts as `ranktrack ls`, singly or in lists:

    - `where` has conditions of the form NAME OP VALUE, all of which a run must meet. OP is =, ==, !=, <, <=,
      > or >=. They are never evaluated as code.
    - `sort` has names, and "-NAME" descends. In both directions numbers come first, then texts, then NaN,
      and then the runs that lack the value.
    - `columns` has names and shell patterns, such as "val/*".

    A name is looked up as a field (id, name, project, group, tags, parent, status, started, duration,
    world_size, last_step, dir), then as a param, and then in `Run.summary`. "params.NAME" and "summary.KEY"
    say which is meant. "KEY.best" is the best value as `ranktrack show` gives it: by `define_metric`, or else
    by the key's name. These conditions show the forms of values:

        lr<1e-2                    a number, even if a param holds it as text; NaN is neither less nor greater
        loss=nan  amp=true         NaN, and a boolean
        betas=[0.9,0.95]           an entire list
        tag=base                   a list that has the item
        name=trial-*  name="a*b"   a shell pattern, and a literal text
        group=none                 the runs that lack it
        opt.name!=adam             exactly the runs that = does not match, so also those that lack it
        started>2026-12-24T18:30   by local time; a date is enough
        "a<b"=1                    a name with an operator in it
    """
    if isinstance(dir, str) and set(dir) & set("<>=") and not Path(dir).expanduser().exists():
        raise TrackerError(f"there is no folder {dir!r}. If it is a condition, pass it as where={dir!r}")
    found = Search(runs_folder(dir), _texts("where", where), _texts("sort", sort), _texts("columns", columns))
    _, rows = found.table()
    return rows


def _texts(name: str, given: Any) -> list[str]:
    """Checks an argument that is one string or several, and returns it as a list."""
    is_single = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    texts: list[Any] = [given] if is_single else list(given)
    if not all(isinstance(text, str) for text in texts):
        raise TrackerError(f"{name} must be a string or a list of strings, not {given!r}")
    return texts


class ListedRun(NamedTuple):
    """One run as a search sees it."""

    folder: Path
    run: RunSummary
    row: RunRow


class Search:
    """The result of one search: the `runs` in `root` that meet all conditions, in order."""

    def __init__(self, root: Path, where: Iterable[str], sort: Iterable[str], columns: Sequence[str]) -> None:
        conditions = [query.parse_condition(text) for text in where]
        sort = list(sort)
        names = [*(condition.name for condition in conditions), *sort, *columns]
        self.runs = _load_runs(root, with_guesses=any(".best" in name for name in names))
        self.total = len(self.runs)
        """How many runs there were before the conditions."""
        self.chosen: dict[str, Column] = {}
        """The columns that `columns` names, by heading."""
        self.used: dict[str, Column] = {}
        """The columns that `where` and `sort` name."""
        if self.runs:  # Without any run, every name would be an error.
            known = Columns([listed.row for listed in self.runs], Warnings())
            self.chosen = known.chosen(columns)
            for condition in conditions:
                self._filter(condition, known)
            self._sort(list(known.split(sort)), known)

    def table(self) -> tuple[list[str], list[dict[str, Any]]]:
        """Returns the headings and the rows. If no columns were chosen, it has all that these runs have."""
        rows = [listed.row for listed in self.runs]
        columns = {"id": Column("fields", "id")} | self.chosen if self.chosen else Columns(rows, say).all()
        return list(columns), [{name: column.of(row) for name, column in columns.items()} for row in rows]

    def _filter(self, condition: Condition, known: Columns) -> None:
        is_text = not condition.is_order and query.as_number(condition.value) is None
        column = known.find(condition.name, for_text=is_text)
        self.used[condition.name] = column
        test = _field_test(condition, column.key) if column.source == "fields" else condition.test()
        self.runs = [listed for listed in self.runs if test(column.of(listed.row))]

    def _sort(self, keys: Sequence[str], known: Columns) -> None:
        """Sorts by several names, of which those that begin with "-" descend."""
        for key in keys:
            name = key.removeprefix("-")
            self.used[name] = known.find(name)
        for key in reversed(keys):  # The sort is stable, so the name that is applied last counts most.
            self._sort_by(self.used[key.removeprefix("-")], descends=key.startswith("-"))

    def _sort_by(self, column: Column, *, descends: bool) -> None:
        self.runs.sort(key=lambda listed: query.sort_key(column.of(listed.row), descends), reverse=descends)


def _load_runs(root: Path, *, with_guesses: bool) -> list[ListedRun]:
    """With `with_guesses`, the summaries also have the best values that follow from a key's name alone."""
    found = []
    for folder, run in summary.load_all(root, skipped=say):
        try:
            # The status comes first, since a writer that is found dead has written all that it will.
            status = summary.status(run, folder)
            synopsis = summary.load_synopsis(folder, run, skipped=say)
            results = parts.saved_results(folder, synopsis, skipped=say)
        except (TrackerError, FileNotFoundError) as error:  # The run is unreadable, or was just deleted.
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
            "last_step": synopsis.last_step,
            "dir": str(folder),
        }
        if with_guesses:
            results.append((synopsis.results, {}))
        values = synopsis.summary
        if results:
            values = summary_of(results, with_guesses=with_guesses) | values
        row: RunRow = {"fields": fields, "params": synopsis.params, "summary": values}
        found.append(ListedRun(folder, run, row))
    return found


def _field_test(condition: Condition, field: str) -> Callable[[Any], bool]:
    """Returns the test for one of a run's own fields, some of which take values of their own form."""
    if field == "status" and condition.value not in get_args(Status):
        raise TrackerError(
            f"there is no status {condition.value!r}: choose from {', '.join(get_args(Status))}"
        )
    if field == "parent" and "@" not in condition.value:  # A parent without a step matches at any step.
        test_id = condition.test(is_label=True)
        return lambda parent: test_id(parent and parent.rpartition("@")[0])
    if field == "started" and re.fullmatch(r"\d{4}-\d\d-\d\d", condition.value):  # A date is its whole day.
        test_day = condition._replace(value=condition.value.replace("-", "")).test(is_label=True)
        return lambda moment: test_day(int(time.strftime("%Y%m%d", time.localtime(moment))))
    if field == "started" and query.as_number(condition.value) is None:
        try:
            condition = condition._replace(value=str(datetime.fromisoformat(condition.value).timestamp()))
        except ValueError:
            raise TrackerError(
                f"started needs a time, such as 2026-12-24 or 2026-12-24T18:30, not {condition.value!r}"
            ) from None
    return condition.test(is_label=True)


def find_run(given: str, root: Path, *, by_beginning: bool = True, leave_out: Path | None = None) -> Path:
    """Returns the folder of the run that a user means. Raises `TrackerError` if none or several fit.

    `given` is tried as a folder, as "latest", as an id, as a name, and as the beginning of an id.
    """
    path = Path(given).expanduser() if given.startswith("~/") else Path(given)
    for folder in (path.absolute(), root / given):
        if is_run(folder):
            return folder
    runs = [(folder, run) for folder, run in summary.load_all(root, skipped=say) if folder != leave_out]
    if given == "latest" and runs:
        return runs[-1][0]

    # A run's id differs from its folder's name if the user has renamed the folder.
    matches = {
        "have the id": [folder for folder, run in runs if run.id == given],
        "have the name": [folder for folder, run in runs if run.name == given],
    }
    if by_beginning and given:
        matches["begin with"] = [folder for folder, run in runs if run.id.startswith(given)]
    for how, found in matches.items():
        if len(found) == 1:
            return found[0]
        if found:
            raise TrackerError(f"{len(found)} runs {how} {given!r}: choose from {_newest_names(found)}")

    if "/" in given or not given:
        raise TrackerError(f"{given!r} is not a run folder: it has no {JOURNAL}")
    if not runs:
        raise TrackerError(no_runs_message(root))
    raise TrackerError(f"there is no run {given!r} in {root}: see `ranktrack ls`")


def no_runs_message(root: Path) -> str:
    return f"there are no runs in {root}: name another folder with --dir or RANKTRACK_DIR"


def _newest_names(folders: list[Path]) -> str:
    names = [folder.name for folder in folders]
    if len(names) > _MOST_LISTED:
        names = ["...", *names[-_MOST_LISTED:]]
    return ", ".join(names)


def follow_run(folder: Path, watch: Callable[[Path, lines.JournalReader], T]) -> T:
    """Calls `watch` for a live run's folder, and again for each folder that the run moves to.

    A pending run moves when it gets its id, or turns out to continue another run. `watch` must return, or
    raise, once its journal is no longer in place.
    """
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
    """Returns where a run has gone, by the last id in its journal, which stays readable while it is open."""
    ids = [entry.id for entry, _, _ in journal.read(with_points=False) if isinstance(entry, LabelsEntry)]
    found = folder.with_name(Path(ids[-1]).name) if ids else folder
    if not is_run(found):
        raise TrackerError(f"the run {folder} is gone: it was deleted or moved. See `ranktrack ls`")
    return found
