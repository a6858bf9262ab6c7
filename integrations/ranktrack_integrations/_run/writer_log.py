"""Turns what the `SummaryWriter`s of one folder write into calls of the tracker.

TensorBoard shows a metric beside the hparams only if it was declared with them. So scripts declare it with a
placeholder before they train, just as others give a result afterwards. What follows tells which it was:

- A value that comes with hparams is a placeholder if the writer goes on to log that tag.
- Values that are all blank, such as 0 or -1, are placeholders if it goes on to log any scalar. So are those
  of a writer that never came to log one, because the script failed first or logs only on rank 0.

Such values are held until that is known, at the latest until the writer is closed or the script ends.
"""

from __future__ import annotations

import copy
import functools
import io
import math
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from ranktrack import Tracker, TrackerError
from ranktrack._api.sources import WriterSource
from ranktrack._capture.exits import is_failure
from ranktrack_integrations._run import parent
from ranktrack_integrations._run.patching import reporting
from ranktrack_integrations._run.tracking import tracking

P = ParamSpec("P")

_LIGHTNING_PLACEHOLDER = ("hp_metric", -1)
"""Lightning declares this metric with every set of hparams. It is never a result."""

_logs: dict[str, WriterLog] = {}
_sources: dict[str, WriterSource] = {}


class WriterLog:
    """Owns the values of one folder that may be placeholders, in the writer's process.

    Any thread may call it.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._has_scalars = False
        self._tags_without_step: set[str] = set()
        """The tags that have had a point without a step."""
        self._declared: set[str] = set()
        """The metrics of hparams whose value is still to come, as a scalar without a step."""
        self._blank_scalars: dict[str, float] = {}
        """Blank scalars without a step, which the next event may declare as metrics of hparams."""
        self._results: dict[str, float] = {}
        """The values that came with hparams, and may yet turn out to be placeholders."""
        self._result_tags: set[str] = set()
        """The tags whose results have been logged into the run's summary."""
        self._newer_than_results: dict[str, float] = {}
        """The last scalar of each such tag since its result. It replaces that result in the summary."""
        self._params: dict[str, Any] = {}
        self._trials = _Repeats()
        self._texts: dict[str, _Repeats] = {}

    def scalar(self, tag: str, value: float, step: int | None) -> None:
        """Logs a scalar, or holds it if it may belong to hparams."""
        if step is None and tag not in self._tags_without_step:
            if tag in self._declared:
                self._declared.remove(tag)
                self._hold_results({tag: value})
                return
            if _is_blank(value) and tag not in self._blank_scalars:
                self._blank_scalars[tag] = value
                return
        self._release_blank_scalars()
        self._point(tag, value, step)

    def declare(self, tags: Collection[str]) -> None:
        """Notes that an event has named the metrics of hparams.

        Their values came just before it, or come next.
        """
        given = {tag: self._blank_scalars.pop(tag) for tag in tags if tag in self._blank_scalars}
        self._release_blank_scalars()
        self._declared = set(tags) - set(given)
        if self._has_scalars:
            self._hold_results(given)

    def trial(self, params: Mapping[str, Any], results: dict[str, float]) -> None:
        """Logs a call of `add_hparams`, and holds its results until they are known to be no placeholders."""
        self.release()
        self.params(params)
        self._hold_results(results)

    def params(self, params: Mapping[str, Any]) -> None:
        self._params = {name: _copied(value) for name, value in params.items()}
        self._send_when_used(_log_params, self._params)

    def text(self, tag: str, text: str, step: int | None) -> None:
        """Logs a text. One with a step is a row of a table.

        A run's text has no step and supersedes the one before, so a text that changes also makes a table of
        all its versions.
        """
        if step is not None:
            self._send_when_used(_log_row, tag, {"text": text}, step)
            return
        self._send_when_used(_log_text, tag, text)
        for row in self._texts.setdefault(tag, _Repeats()).add({"text": text}):
            self._send_when_used(_log_row, tag, row, None)

    def histogram(self, tag: str, values: Any, step: int | None) -> None:
        self._send(_log_histogram, tag, values, step)

    def image(self, tag: str, content: bytes, step: int | None) -> None:
        self._send(_log_image, tag, content, step)

    def media(self, tag: str, content: bytes, suffix: str, step: int | None) -> None:
        self._send(_log_media, tag, content, suffix, step)

    def purge(self, step: int) -> None:
        """Rewinds this writer's keys, since TensorBoard hides what the folder has from `step` on."""
        parent.catch_up()  # A child may have written to this folder.
        self._send_when_used(WriterSource.rewind, step - 1)

    def release(self) -> None:
        """Logs all that is held. No scalar is going to follow, so none of it was a placeholder."""
        self._release_blank_scalars()
        outdated = self._newer_than_results
        if outdated:
            self._newer_than_results = {}
            self._send_when_used(_log_results, outdated)
        self._release_results()

    def _point(self, tag: str, value: float, step: int | None) -> None:
        """Logs a scalar as a point, and drops the held results that it shows to be placeholders."""
        self._has_scalars = True
        self._declared.clear()
        if step is None:
            self._tags_without_step.add(tag)
        if self._results:
            if all(map(_is_blank, self._results.values())):
                self._results = {}
            self._results.pop(tag, None)
        if tag in self._result_tags:
            self._newer_than_results[tag] = value
        self._send(_log_scalar, tag, value, step)

    def _hold_results(self, results: Mapping[str, float]) -> None:
        self._results.update(item for item in results.items() if item != _LIGHTNING_PLACEHOLDER)
        if self._has_scalars and not all(map(_is_blank, self._results.values())):
            self._release_results()  # The training came first, so they are its results.

    def _release_results(self) -> None:
        """Logs the held results into the summary.

        A run has only one set of params and results, so those of several trials also make the table
        `hparams`.
        """
        results = self._results
        self._results = {}
        is_doubtful = not self._has_scalars and all(map(_is_blank, results.values()))
        if not results or (is_doubtful and is_failure(sys.exc_info()[1])):
            return
        self._result_tags.update(results)
        self._newer_than_results = {
            tag: value for tag, value in self._newer_than_results.items() if tag not in results
        }
        self._send_when_used(_log_results_of_rank_zero if is_doubtful else _log_results, results)
        for row in self._trials.add(self._params | results):
            self._send_when_used(_log_row, "hparams", row, None)

    def _release_blank_scalars(self) -> None:
        while self._blank_scalars:
            tag, value = self._blank_scalars.popitem()
            self._point(tag, value, None)

    def _send(self, log: Callable[Concatenate[WriterSource, P], None], *args: P.args, **_: P.kwargs) -> None:
        _send(self._folder, log, args, uses_run=True)

    def _send_when_used(
        self, log: Callable[Concatenate[WriterSource, P], None], *args: P.args, **_: P.kwargs
    ) -> None:
        """Sends what scripts log while they set up, which must not put the run in use."""
        _send(self._folder, log, args, uses_run=False)


class _Repeats:
    """Holds the first row of a table back, since the table is needed only once a different row has come."""

    def __init__(self) -> None:
        self._first: dict[str, Any] | None = None
        self._has_second = False

    def add(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns the rows to log now."""
        if self._has_second:
            return [row]
        if self._first is None or self._first == row:
            self._first = row
            return []
        self._has_second = True
        return [self._first, row]


def log_of(folder: str) -> WriterLog:
    """Returns the log of `folder`, which is an absolute path or a URL."""
    return _logs.get(folder) or _logs.setdefault(folder, WriterLog(folder))


def flush_all() -> None:
    """Logs what the logs of all folders hold, since the script has ended."""
    for log in list(_logs.values()):
        with reporting("what a SummaryWriter logged last"):
            log.release()


def _forget_all() -> None:
    """Forgets the logs in a forked child, since its parent releases what they hold."""
    _logs.clear()
    _sources.clear()


os.register_at_fork(after_in_child=_forget_all)


def _is_blank(value: float) -> bool:
    """Whether scripts commonly use this value as a placeholder."""
    return value in (0, -1) or not math.isfinite(value)


def _copied(value: Any) -> Any:
    """Returns a param in a form that a child can send, and that stays as it is while it waits for the run."""
    if callable(value):
        return getattr(value, "__name__", str(value))
    return value.tolist() if hasattr(value, "tolist") else copy.deepcopy(value)


# `_send` finds the process that has the tracker, and the functions after it run there. So they and their
# arguments can be pickled.


def _send(folder: str, log: Callable[..., None], args: tuple[Any, ...], *, uses_run: bool) -> None:
    if tracking.logs_through_parent:
        tracking.tell_parent(_send, folder, log, args, uses_run=uses_run)
    elif uses_run:
        _log(folder, log, args, tracking.use())
    else:
        tracking.when_used(functools.partial(_log, folder, log, args))


def _log(folder: str, log: Callable[..., None], args: tuple[Any, ...], tracker: Tracker) -> None:
    """Calls `log` with the folder's source in the present tracker."""
    source = _sources.get(folder)
    if source is None or source.tracker is not tracker:
        began_in = tracking.launch.cwd
        source = WriterSource(tracker, folder, began_in, is_beside_own_tracker=tracking.is_made_by_script)
        _sources[folder] = source
    log(source, *args)


def _log_scalar(source: WriterSource, tag: str, value: float, step: int | None) -> None:
    source.tracker.log_metrics({source.key(tag): value}, step)


def _log_histogram(source: WriterSource, tag: str, values: Any, step: int | None) -> None:
    source.tracker.log_histogram(source.key(tag), values, step)


def _log_image(source: WriterSource, tag: str, content: bytes, step: int | None) -> None:
    from PIL import Image  # It is slow to import, and few ranks and children need it.

    source.tracker.log_image(source.key(tag), Image.open(io.BytesIO(content)), step, any_rank=True)


def _log_media(source: WriterSource, tag: str, content: bytes, suffix: str, step: int | None) -> None:
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        Path(file.name).write_bytes(content)
        source.tracker.log_media(source.key(tag), file.name, step, any_rank=True)


def _log_text(source: WriterSource, tag: str, text: str) -> None:
    try:
        source.tracker.log_text(source.key(tag), text, any_rank=True)
    except TrackerError:  # A text's name must be a path, and a tag need not be.
        _log_row(source, tag, {"text": text}, None)


def _log_row(source: WriterSource, tag: str, row: Mapping[str, Any], step: int | None) -> None:
    source.tracker.log_table(source.key(tag), [row], step)


def _log_params(source: WriterSource, params: Mapping[str, Any]) -> None:
    source.tracker.log_params({source.key(name): value for name, value in params.items()}, any_rank=True)


def _log_results(source: WriterSource, results: Mapping[str, float]) -> None:
    source.tracker.annotate(summary={source.key(tag): value for tag, value in results.items()})


def _log_results_of_rank_zero(source: WriterSource, results: Mapping[str, float]) -> None:
    if source.tracker.rank == 0:
        _log_results(source, results)
