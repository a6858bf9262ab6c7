"""Tells a backend why an attempt has failed or was killed, in the words of `ranktrack why`.

The explanation is a `Text`, which every backend and plugin already takes. It is not in the journal, since the
process that writes the journal may be the one that has died.
"""

from __future__ import annotations

import socket
import time
from pathlib import Path

from ranktrack._delivery import cursors
from ranktrack._delivery.reports import UploaderControl
from ranktrack._journal.read.attempts import attempts_of
from ranktrack._journal.read.replay import Replay
from ranktrack._model.records import ENDINGS, Text, TrackerError
from ranktrack._model.text import printable
from ranktrack._runtime import timeouts

_CAUSE_WAIT = 3.0
"""Rank 0's cause is usually stored a tenth of a second after its death. Without diagnosis none comes."""


def ending_text(folder: Path, line: int, *, has_end: bool) -> Text | None:
    """Explains the attempt that ends at the offset `line`, with an `EndEntry` or by its writer's death."""
    try:
        contents = Replay(folder).advance().contents
    except (TrackerError, OSError):  # The backend must get the run's status even if the folder is gone.
        return None
    index = sum(facts.offset <= line for facts in contents.facts) - 1
    attempt = next((each for each in attempts_of(folder, contents, False) if each.index == index), None)
    if not (attempt and attempt.cause) or has_end != bool(contents.attempts[index].status):
        return None
    urls = {backend: cursors.furthest(folder, backend).url for backend in cursors.begun(folder)}
    links = [f"{backend}: {url}" for backend, url in urls.items() if url]
    links.append(f"folder: {folder.absolute()} on {socket.gethostname()}")
    subject = "The run" if attempt.number == 1 else f"Attempt {attempt.number}"
    headline, *rest = attempt.explanation
    ending = "was killed" if attempt.status == "killed" else "has failed"
    lines = [f"{subject} {ending}. {headline}", *rest, *links]
    return Text(
        name=f"{ENDINGS}attempt-{attempt.number}",
        text=printable("\n".join(lines)),
        time=contents.attempts[index].ended,
        alert=None if attempt.cause.reason == "signal" else "error",
    )


def wait_for_cause(folder: Path, control: UploaderControl) -> None:
    """Waits briefly for the cause of rank 0's death, which another process stores beside the journal."""
    deadline = time.monotonic() + _CAUSE_WAIT
    contents = Replay(folder).advance().contents
    while time.monotonic() < deadline and not control.is_out_of_time:
        if any(cause.rank == 0 and not cause.handled for cause in contents.causes_of()):
            return
        control.sleep(timeouts.UPLOADER_FAST_TICK)
