"""`ranktrack sync`: delivers one run after another, each to all of its backends at once.

Each backend gets the same uploader process as in a live job. This module starts those, and shows how they do.
"""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich import progress
from rich.text import Text

from ranktrack._api.settings import finish_timeout
from ranktrack._cli.render import terminal
from ranktrack._delivery import cursors, registry
from ranktrack._delivery.reports import Opened, Remark, UploadTask, UserReport, Waiting
from ranktrack._delivery.supervisor import UploaderProcess
from ranktrack._journal import attached
from ranktrack._journal.copies import Copies
from ranktrack._journal.layout import FILES, JOURNAL
from ranktrack._journal.read import summary
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.search import find_run
from ranktrack._model.records import TrackerError
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Deadline
from ranktrack._runtime.warnings import Warnings, say

_LOG_INTERVAL = 10.0
"""A rate limit, and the progress if there is no terminal for a bar, are mentioned at most this often."""


def sync_runs(names: Sequence[str], root: Path, to: Sequence[str]) -> int:
    """Delivers the runs, and returns the exit status. A run that fails does not stop the others."""
    timeout = finish_timeout()
    has_failed = False
    has_found_run = False
    with _collected_signals() as signals:
        for name in names:
            try:
                folder = _find_or_skip(name, root)
                if folder:
                    has_found_run = True
                    has_failed |= not _sync_run(folder, to, timeout, signals)
            except (TrackerError, OSError) as error:
                has_failed = True
                say(str(error))
            if signals:
                return 128 + signals[0]
    if not (has_found_run or has_failed):
        raise TrackerError("nothing was delivered, since none of these is a run: see `ranktrack ls`")
    return 1 if has_failed else 0


def _find_or_skip(name: str, root: Path) -> Path | None:
    """Returns the run's folder, or None for a path that exists and is no run.

    A pattern such as `runs/*` also matches other folders, such as those that a SummaryWriter makes there.
    """
    try:
        return find_run(name, root)
    except TrackerError:
        if not (name and Path(name).exists()) or _names_any_run(name, root):
            raise
    say(f"skipping {name}, which is not a run folder")
    return None


def _names_any_run(name: str, root: Path) -> bool:
    """Returns whether it is a run's name or begins a run's id. `find_run` fails if it is that for several."""
    runs = summary.load_all(root, skipped=lambda _: None)
    return any(run.name == name or run.id.startswith(name) for _, run in runs)


@contextlib.contextmanager
def _collected_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM in a list, so that the uploaders can save their cursors before the end."""
    signals: list[int] = []

    def collect(number: int, _frame: object) -> None:
        signals.append(number)

    previous = {
        signal.SIGINT: signal.signal(signal.SIGINT, collect),
        signal.SIGTERM: signal.signal(signal.SIGTERM, collect),
        signal.SIGPIPE: signal.signal(signal.SIGPIPE, signal.SIG_IGN),  # An uploader may die at any moment.
    }
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _SyncUpload:
    """One run's way to one backend. It owns the uploader, and tells the user what that reports."""

    def __init__(self, task: UploadTask) -> None:
        self.title = f"{task.folder.name} to {task.backend}"
        self._url = ""
        self._said_waiting_at = -math.inf
        self._warn = Warnings()
        self.uploader = UploaderProcess(task)

    def poll(self) -> None:
        for report in self.uploader.poll():
            self._show(report)

    def result(self, *, is_live: bool, was_stopped: bool) -> Text:
        if self.uploader.delivered:
            words = "delivered" if self.uploader.confirmed else "already delivered"
            if is_live:
                words += " so far, and still running"
            outcome = Text.assemble(
                (words, "green"), terminal.line(f". See: {self._url}" if self._url else "")
            )
        elif was_stopped:
            outcome = terminal.line("stopped. The same command goes on from here", "yellow")
        else:
            outcome = terminal.line("not delivered", "red")
        return Text.assemble(terminal.line(self.title), ": ", outcome)

    def _show(self, report: UserReport) -> None:
        if isinstance(report, Opened):
            self._url = report.url
        elif isinstance(report, Remark):
            self._warn(f"{self.title}: {report.text}", report.topic)
        elif isinstance(report, Waiting):
            if time.monotonic() - self._said_waiting_at > _LOG_INTERVAL:
                self._said_waiting_at = time.monotonic()
                say(f"{self.title}: {report.text}")
        else:  # Each try fails with the same first words, and then an address or a time that differs.
            self._warn(f"{self.title}: {report.text}", report.text[:60])


def _sync_run(folder: Path, to: Sequence[str], timeout: float, signals: list[int]) -> bool:
    """Delivers one run, and returns whether every backend now has it."""
    folder = attached.run_of(folder)
    run = summary.load(folder)
    backends = to or run.backends
    if not backends:
        raise TrackerError(f"the run {folder.name} names no backend: choose one with --to, as in --to mlflow")
    uploads = []
    with contextlib.ExitStack() as stack:
        for backend in backends:
            try:
                registry.require_sdk(backend)
            except TrackerError as error:
                say(f"{folder.name} to {backend}: {error}")
                continue
            upload = _SyncUpload(UploadTask(folder, backend, {}, None, timeout))
            stack.callback(upload.uploader.close)
            uploads.append(upload)
        parts = [folder, *attached.folders(folder)]
        _wait_for(uploads, sum((part / JOURNAL).stat().st_size for part in parts), signals)

    is_live = summary.writer_is_alive(summary.load(folder), folder)
    for upload in uploads:
        terminal.console().print(upload.result(is_live=is_live, was_stopped=bool(signals)), soft_wrap=True)
    for part in parts:
        if not signals and (part / FILES).exists() and not summary.writer_is_alive(summary.load(part), part):
            _delete_superseded_artifacts(part, [*run.backends, *backends])
    return len(uploads) == len(backends) and all(upload.uploader.delivered for upload in uploads)


def _wait_for(uploads: Sequence[_SyncUpload], journal_size: int, signals: list[int]) -> None:
    """Shows the uploads' progress until they end. One signal stops them, and a second ends the wait."""
    console = terminal.console(stderr=True)
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    deadline = Deadline()
    is_stopping = False
    logged_at = time.monotonic()
    with bars:
        under_way = {
            bars.add_task(terminal.line(upload.title).plain, total=journal_size): upload for upload in uploads
        }
        while under_way and len(signals) < 2 and deadline.left > 0:
            if signals and not is_stopping:
                is_stopping = True
                deadline.shorten_to(timeouts.SYNC_STOP)
                for upload in under_way.values():
                    upload.uploader.stop()
                say("saving the position; press Ctrl-C again to leave at once")
            time.sleep(timeouts.SYNC_TICK)
            should_log = not console.is_terminal and time.monotonic() - logged_at > _LOG_INTERVAL
            if should_log:
                logged_at = time.monotonic()
            for bar, upload in list(under_way.items()):
                upload.poll()
                # The bar stops short of the end, since what the SDK was handed may still be on its way.
                done = min(upload.uploader.handed, journal_size * 0.99)
                bars.update(bar, completed=done)
                if upload.uploader.delivered is not None:
                    bars.remove_task(bar)
                    del under_way[bar]
                elif should_log:
                    say(f"{upload.title}: {done / max(journal_size, 1):.0%}")


def _delete_superseded_artifacts(folder: Path, backends: Sequence[str]) -> None:
    """Deletes the older copies of artifacts that all backends have got, as a live writer would have done."""
    reached = [cursors.furthest_of_part(folder, backend) for backend in backends]
    delivered = min(cursor.complete_to(cursors.ARTIFACT) for cursor in reached)
    for notice in Copies(Replay(folder).advance().contents.versions).tidy(folder, delivered, backends):
        say(notice)
