"""run.json: what a list of runs needs, so that no journal has to be read for it."""

from __future__ import annotations

import contextlib
import io
import json
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from ranktrack._journal import deputy_file, lines, locks
from ranktrack._journal.replay import Replay
from ranktrack._model.entries import Summary
from ranktrack._model.records import Status, TrackerError
from ranktrack._runtime import is_shortage

SUMMARY = "run.json"
WRITER_LOCK = "writer.lock"
HEARTBEAT = 5.0
_PRESUMED_DEAD = 60.0


def encode(run: Summary) -> bytes:
    return json.dumps(msgspec.structs.asdict(run) | {"updated": time.time()}, indent=1).encode()


def save(run: Summary, folder: Path) -> None:
    replace_file(folder / SUMMARY, encode(run))


def is_foreign(folder: Path) -> bool:
    """Whether the script has put a run.json of its own there. The journal then stands in for ours."""
    with contextlib.suppress(OSError, ValueError):
        fields = json.loads(read_file(folder, SUMMARY))
        return not (isinstance(fields, dict) and {"format", "id", "started"} <= fields.keys())
    return False


def replace_file(path: Path, data: bytes) -> None:
    """A reader sees the old contents or the new ones, never a part."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(data)
    draft.replace(path)


def read_file(folder: Path, name: str) -> bytes:
    """Several times quicker than `Path.read_bytes`, which counts in a list of thousands of runs."""
    with io.FileIO(f"{folder}/{name}") as file:
        return file.readall()


def writer_is_alive(run: Summary, folder: Path) -> bool:
    held = locks.is_held(folder / WRITER_LOCK)
    # Some cluster file systems have no locks, or keep them to one host.
    unsure = held is None or run.host != socket.gethostname()
    if held or run.ended or not unsure:
        return bool(held)
    return time.time() - max(run.updated, deputy_file.vouched_at(folder)) < _PRESUMED_DEAD


def status(run: Summary, folder: Path) -> Status:
    if run.ended:
        return run.outcome
    # Read again if the writer is gone: it may have ended well since this summary was loaded.
    return "running" if writer_is_alive(run, folder) else load(folder).outcome


def duration(run: Summary, status: Status) -> float:
    return max(0.0, (time.time() if status == "running" else run.updated) - run.started)


def is_run(folder: Path) -> bool:
    return os.path.isfile(f"{folder}/{lines.JOURNAL}")  # noqa: PTH113 (as for `read_file`)


def load(folder: Path) -> Summary:
    """The folder's summary; rebuilt from the journal if a dying node left it empty."""
    if not is_run(folder):
        raise TrackerError(f"{folder} is not a run folder: it has no {lines.JOURNAL}")
    return _load(folder)


def _load(folder: Path) -> Summary:
    try:
        fields = json.loads(read_file(folder, SUMMARY))
        lines.check_format(fields["format"], folder)
        return msgspec.convert(fields, Summary)
    except (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        if is_shortage(error):
            raise
    replay, changed = Replay(folder).advance(), (folder / lines.JOURNAL).stat().st_mtime
    fields = {"format": lines.FORMAT, "id": folder.name, "started": changed}
    fields |= msgspec.structs.asdict(start) if (start := replay.contents.start) else {}
    fields |= {
        "updated": changed,
        "ended": bool(replay.contents.end),
        "outcome": replay.contents.status(writer_is_alive=False),
    }
    return msgspec.convert(fields, Summary)


def load_all(root: Path, skipped: Callable[[str], None]) -> list[tuple[Path, Summary]]:
    """The runs in `root`, oldest first."""
    found = []
    for folder in filter(is_run, root.glob("*")):
        try:
            found.append((folder, _load(folder)))
        except FileNotFoundError:  # it has just been removed
            pass
        except TrackerError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                skipped(str(error))
    return sorted(found, key=lambda run: (run[1].started, run[1].id))
