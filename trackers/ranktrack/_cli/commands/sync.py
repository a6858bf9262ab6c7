"""`ranktrack sync`: one run after another, each to all of its backends at once."""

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
from ranktrack._delivery.feed import ARTIFACT
from ranktrack._delivery.reports import Opened, Remark, UploadTask, UserReport, Waiting
from ranktrack._delivery.supervisor import UploaderProcess
from ranktrack._journal.files import Copies
from ranktrack._journal.layout import FILES, JOURNAL
from ranktrack._journal.read import summary
from ranktrack._journal.read.replay import Replay
from ranktrack._journal.read.search import find_run
from ranktrack._model.records import TrackerError
from ranktrack._runtime.threads import Deadline
from ranktrack._runtime.warnings import Warnings, say

_GRACE = 20.0
_LOG_EVERY = 10.0


def sync(runs: Sequence[str], root: Path, to: Sequence[str]) -> int:
    """Returns the exit status."""
    patience = finish_timeout()
    complete = True
    with _signals() as signals:
        for run in runs:
            try:
                complete &= _sync(find_run(run, root), to, patience, signals)
            except (TrackerError, OSError) as error:
                complete = False
                say(str(error))
            if signals:
                return 128 + signals[0]
    return 0 if complete else 1


@contextlib.contextmanager
def _signals() -> Iterator[list[int]]:
    """Collects them, so that an uploader can first save its position."""
    seen: list[int] = []
    before = {n: signal.signal(n, lambda n, _: seen.append(n)) for n in (signal.SIGINT, signal.SIGTERM)}
    before[signal.SIGPIPE] = signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # an uploader may die
    try:
        yield seen
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Upload:
    def __init__(self, task: UploadTask) -> None:
        self.title = f"{task.folder.name} to {task.backend}"
        self._url = ""
        self._said_waiting = -math.inf
        self._warn = Warnings()
        self.delivery = UploaderProcess(task, self._tell)

    def _tell(self, news: UserReport) -> None:
        if isinstance(news, Opened):
            self._url = news.url
        elif isinstance(news, Remark):
            self._warn(f"{self.title}: {news.text}", news.topic)
        elif isinstance(news, Waiting):
            if time.monotonic() - self._said_waiting > _LOG_EVERY:
                self._said_waiting = time.monotonic()
                say(f"{self.title}: {news.text}")
        else:  # each try fails with the same words, but for an address or a time
            self._warn(f"{self.title}: {news.text}", news.text[:60])

    def result(self, is_live: bool, stopped: bool) -> Text:
        if self.delivery.delivered:
            word = "delivered" if self.delivery.confirmed else "already delivered"
            word += " so far, and still running" * is_live
            outcome = Text.assemble((word, "green"), terminal.line(self._url and f". See: {self._url}"))
        elif stopped:
            outcome = terminal.line("stopped. The same command goes on from here", "yellow")
        else:
            outcome = terminal.line("not delivered", "red")
        return Text.assemble(terminal.line(self.title), ": ", outcome)


def _sync(folder: Path, to: Sequence[str], patience: float, signals: list[int]) -> bool:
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
            uploads.append(_Upload(UploadTask(folder, backend, {}, None, patience)))
            stack.callback(uploads[-1].delivery.close)
        _wait(uploads, (folder / JOURNAL).stat().st_size, signals)
    is_live = summary.writer_is_alive(summary.load(folder), folder)
    for upload in uploads:
        terminal.console().print(upload.result(is_live, bool(signals)), soft_wrap=True)
    if not is_live and not signals and (folder / FILES).exists():
        reached = (cursors.furthest(folder, backend) for backend in (*run.backends, *backends))
        delivered = min(position.complete_to(ARTIFACT) for position in reached)
        Copies(Replay(folder).advance().contents.artifacts).delete_superseded(folder, delivered)
    return sum(bool(upload.delivery.delivered) for upload in uploads) == len(backends)


def _wait(uploads: Sequence[_Upload], size: int, signals: list[int]) -> None:
    console = terminal.console(stderr=True)
    deadline = Deadline()
    stopping = False
    logged = time.monotonic()
    name = progress.TextColumn("{task.description}", markup=False)
    columns = name, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    with progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:
        under_way = {bars.add_task(terminal.line(up.title).plain, total=size): up for up in uploads}
        while under_way and len(signals) < 2 and deadline.left > 0:
            if signals and not stopping:
                stopping = True
                deadline.shorten_to(_GRACE)
                for upload in under_way.values():
                    upload.delivery.stop()
                say("saving the position; press Ctrl-C again to leave at once")
            time.sleep(0.05)
            is_due = not console.is_terminal and time.monotonic() - logged > _LOG_EVERY
            if is_due:
                logged = time.monotonic()
            for bar, upload in list(under_way.items()):
                upload.delivery.poll()
                done = min(upload.delivery.handed, size * 0.99)  # some may still be on its way
                bars.update(bar, completed=done)
                if upload.delivery.delivered is not None:
                    bars.remove_task(bar)
                    del under_way[bar]
                elif is_due:
                    say(f"{upload.title}: {done / max(size, 1):.0%}")
