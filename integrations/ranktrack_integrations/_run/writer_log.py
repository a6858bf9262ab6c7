"""What the run gets from the `SummaryWriter`s of one folder.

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
from ranktrack_integrations._run.tracking import at_end, tracking

P = ParamSpec("P")

_LIGHTNING_PLACEHOLDER = "hp_metric", -1

_logs: dict[str, WriterLog] = {}
_sources: dict[str, WriterSource] = {}


class WriterLog:
    """Owns the values that may be placeholders, in the writer's process. Any thread may call it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._has_scalars = False
        self._counted: set[str] = set()
        """The tags that have had a point without a step."""
        self._declared: set[str] = set()
        """Metrics of hparams whose value is still to come, as a scalar without a step."""
        self._undeclared: dict[str, float] = {}
        """Blank scalars without a step, which the next event may declare as metrics of hparams."""
        self._results: dict[str, float] = {}
        self._given: set[str] = set()
        """The tags whose results the run has."""
        self._outdated: dict[str, float] = {}
        """The last scalars that have followed those results."""
        self._params: dict[str, Any] = {}
        self._trials = _Repeats()
        self._texts: dict[str, _Repeats] = {}

    def scalar(self, tag: str, value: float, step: int | None) -> None:
        if step is None and tag not in self._counted:
            if tag in self._declared:
                self._declared.remove(tag)
                self._hold_results({tag: value})
                return
            if _is_blank(value) and tag not in self._undeclared:
                self._undeclared[tag] = value
                return
        self._release_undeclared()
        self._point(tag, value, step)

    def declare(self, tags: Collection[str]) -> None:
        """An event has named the metrics of hparams. Their values came just before it, or come next."""
        given = {tag: self._undeclared.pop(tag) for tag in tags if tag in self._undeclared}
        self._release_undeclared()
        self._declared = set(tags) - set(given)
        if self._has_scalars:
            self._hold_results(given)

    def trial(self, params: Mapping[str, Any], results: dict[str, float]) -> None:
        """A call of `add_hparams`."""
        self.release()
        self.params(params)
        self._hold_results(results)

    def params(self, params: Mapping[str, Any]) -> None:
        self._params = {name: _copied(value) for name, value in params.items()}
        self._send_later(_log_params, self._params)

    def text(self, tag: str, text: str, step: int | None) -> None:
        """A run's text has no step and supersedes the one before, so the others are rows of a table."""
        if step is not None:
            self._send_later(_log_row, tag, {"text": text}, step)
            return
        self._send_later(_log_text, tag, text)
        for row in self._texts.setdefault(tag, _Repeats()).add({"text": text}):
            self._send_later(_log_row, tag, row, None)

    def histogram(self, tag: str, values: Any, step: int | None) -> None:
        self._send(_log_histogram, tag, values, step)

    def image(self, tag: str, content: bytes, step: int | None) -> None:
        self._send(_log_image, tag, content, step)

    def media(self, tag: str, content: bytes, suffix: str, step: int | None) -> None:
        self._send(_log_media, tag, content, suffix, step)

    def purge(self, step: int) -> None:
        """TensorBoard hides what the folder has from `step` on."""
        parent.catch_up()  # A child may have written to this folder.
        self._send_later(WriterSource.rewind, step - 1)

    def release(self) -> None:
        """No scalar follows, so what is held was no placeholder."""
        self._release_undeclared()
        outdated = self._outdated
        if outdated:
            self._outdated = {}
            self._send_later(_log_results, outdated)
        self._release_results()

    def _point(self, tag: str, value: float, step: int | None) -> None:
        self._has_scalars = True
        self._declared.clear()
        if step is None:
            self._counted.add(tag)
        if self._results:
            if all(map(_is_blank, self._results.values())):
                self._results = {}
            self._results.pop(tag, None)
        if tag in self._given:
            self._outdated[tag] = value
        self._send(_log_scalar, tag, value, step)

    def _hold_results(self, results: Mapping[str, float]) -> None:
        self._results.update(item for item in results.items() if item != _LIGHTNING_PLACEHOLDER)
        if self._has_scalars and not all(map(_is_blank, self._results.values())):
            self._release_results()  # The training came first, so they are its results.

    def _release_results(self) -> None:
        """A run has one set of params and results, so those of several trials also make a table."""
        results = self._results
        self._results = {}
        is_doubtful = not self._has_scalars and all(map(_is_blank, results.values()))
        if not results or (is_doubtful and is_failure(sys.exc_info()[1])):
            return
        self._given.update(results)
        self._outdated = {tag: value for tag, value in self._outdated.items() if tag not in results}
        self._send_later(_log_results_of_rank_zero if is_doubtful else _log_results, results)
        for row in self._trials.add(self._params | results):
            self._send_later(_log_row, "hparams", row, None)

    def _release_undeclared(self) -> None:
        while self._undeclared:
            tag, value = self._undeclared.popitem()
            self._point(tag, value, None)

    def _send(self, log: Callable[Concatenate[WriterSource, P], None], *args: P.args, **_: P.kwargs) -> None:
        _send(self._folder, log, args, opens_run=True)

    def _send_later(
        self, log: Callable[Concatenate[WriterSource, P], None], *args: P.args, **_: P.kwargs
    ) -> None:
        """For what scripts log while they set up, which must not open a run that is yet to be named."""
        _send(self._folder, log, args, opens_run=False)


class _Repeats:
    """Rows that are needed only once a second, different one has come."""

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
    """`folder` is an absolute path or a URL."""
    return _logs.get(folder) or _logs.setdefault(folder, WriterLog(folder))


def _release_all() -> None:
    for log in list(_logs.values()):
        with reporting("what a SummaryWriter logged last"):
            log.release()


def _forget_all() -> None:
    """In a forked child, since its parent releases what was held."""
    _logs.clear()
    _sources.clear()


at_end.append(_release_all)
os.register_at_fork(after_in_child=_forget_all)


def _is_blank(value: float) -> bool:
    return value in (0, -1) or not math.isfinite(value)


def _copied(value: Any) -> Any:
    """A param that a child can send, and that stays as it is while it waits for the run."""
    if callable(value):
        return getattr(value, "__name__", str(value))
    return value.tolist() if hasattr(value, "tolist") else copy.deepcopy(value)


# The rest runs in the process that has the tracker. The functions and their arguments can be pickled.


def _send(folder: str, log: Callable[..., None], args: tuple[Any, ...], *, opens_run: bool) -> None:
    if tracking.logs_through_parent:
        tracking.tell_parent(_send, folder, log, args, opens_run=opens_run)
    elif opens_run:
        _log(folder, log, args, tracking.use())
    else:
        tracking.when_used(functools.partial(_log, folder, log, args))


def _log(folder: str, log: Callable[..., None], args: tuple[Any, ...], tracker: Tracker) -> None:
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
    from PIL import Image  # At the top, every rank and every spawned worker would pay for it.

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
