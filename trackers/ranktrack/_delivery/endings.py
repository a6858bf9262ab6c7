"""Tells a backend why an attempt has failed or was killed, in the words of `ranktrack why`.

The explanation is a `Text`, which every backend and plugin already takes. It is not in the journal, since the
process that writes the journal may be the one that has died.
"""

from __future__ import annotations

import contextlib
import socket
import time
from pathlib import Path

from ranktrack._delivery import cursors
from ranktrack._delivery.reports import UploaderControl
from ranktrack._journal import attached
from ranktrack._journal.layout import ATTACHED
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read.attempts import attempts_of
from ranktrack._journal.read.replay import Replay
from ranktrack._model.entries import ConsoleEntry
from ranktrack._model.records import ENDINGS, AlertLevel, Text, TrackerError
from ranktrack._model.text import printable
from ranktrack._runtime import timeouts

CAUSE_WAIT = 3.0
"""Rank 0's cause is usually stored a tenth of a second after its death. Without diagnosis none comes."""
_CONSOLE_CHARACTERS = 100_000
"""How much of an attached attempt's console a backend gets. Its own console is the training's alone."""


def texts(folder: Path, line: int, *, has_end: bool) -> list[Text]:
    """Tells of the attempt that ends at the offset `line`, with an `EndEntry` or by its writer's death.

    That is its explanation if it has failed or was killed, and for an attached process also its console.
    """
    try:
        contents = Replay(folder).advance().contents
    except (TrackerError, OSError):  # The backend must get the run's status even if the folder is gone.
        return []
    index = sum(facts.offset <= line for facts in contents.facts) - 1
    attempt = next((each for each in attempts_of(folder, contents, False) if each.index == index), None)
    if not attempt or has_end != bool(contents.attempts[index].status):
        return []
    run = attached.run_of(folder)
    prefix = ENDINGS if folder == run else f"{ATTACHED}/{folder.name}/"
    name = f"{prefix}attempt-{attempt.number}"
    ended = contents.attempts[index].ended
    console = "" if folder == run else _console(folder, contents.facts[index].offset, line)
    found = [Text(name=f"{name}-console", text=console, time=ended)] if console else []
    if not attempt.cause:
        return found
    urls = {backend: cursors.furthest(run, backend).url for backend in cursors.begun(run)}
    links = [f"{backend}: {url}" for backend, url in urls.items() if url]
    links.append(f"folder: {folder.absolute()} on {socket.gethostname()}")
    subject = "The run" if attempt.number == 1 else f"Attempt {attempt.number}"
    if folder != run:
        subject = f"The attached process {folder.name}"
    headline, *rest = attempt.explanation
    ending = "was killed" if attempt.status == "killed" else "has failed"
    lines = [f"{subject} {ending}. {headline}", *rest, *links]
    alert: AlertLevel | None = None if attempt.cause.reason == "signal" else "error"
    return [*found, Text(name=name, text=printable("\n".join(lines)), time=ended, alert=alert)]


def _console(folder: Path, begin: int, end: int) -> str:
    """Returns the end of what was printed between two offsets."""
    text = ""
    with contextlib.closing(JournalReader(folder, lambda begin, end: None)) as journal:
        for entry, _, _ in journal.read(begin, end, with_points=False):
            if isinstance(entry, ConsoleEntry):
                text = (text + entry.text)[-_CONSOLE_CHARACTERS:]
    return text


def wait_for_cause(folder: Path, control: UploaderControl) -> None:
    """Waits briefly for the cause of rank 0's death, which another process stores beside the journal."""
    deadline = time.monotonic() + CAUSE_WAIT
    contents = Replay(folder).advance().contents
    while time.monotonic() < deadline and not control.is_out_of_time:
        if any(cause.rank == 0 and not cause.handled for cause in contents.causes_of()):
            return
        control.sleep(timeouts.UPLOADER_FAST_TICK)
