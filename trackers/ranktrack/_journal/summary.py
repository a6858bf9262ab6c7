"""run.json: what a list of runs needs, so that no journal has to be read for it."""

from __future__ import annotations

import dataclasses
import json
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ranktrack._journal import lines, locks
from ranktrack._model.records import Status, TrackerError

SUMMARY = "run.json"
WRITER_LOCK = "writer.lock"
HEARTBEAT = 5.0
_PRESUMED_DEAD = 60.0


@dataclass(kw_only=True)
class Summary:
    format: int = lines.FORMAT
    id: str
    name: str | None = None
    project: str | None = None
    tags: list[str] = field(default_factory=list)
    backends: list[str] = field(default_factory=list)
    started: float
    updated: float = 0.0
    host: str = ""
    world_size: int = 1
    last_step: int | None = None
    ended: bool = False
    outcome: Status = "failed"
    """The status once the run has ended, or if its writer dies now."""
    launch: dict[str, Any] = field(default_factory=dict)
    """Hashes by which a restarted or requeued job finds this run again."""

    def save(self, folder: Path) -> None:
        self.updated = time.time()
        replace_file(folder / SUMMARY, json.dumps(dataclasses.asdict(self), indent=1))

    def writer_is_alive(self, folder: Path) -> bool:
        held = locks.is_held(folder / WRITER_LOCK)
        # Some cluster file systems have no locks, or keep them to one host.
        unsure = held is None or self.host != socket.gethostname()
        return bool(held) or (unsure and not self.ended and time.time() - self.updated < _PRESUMED_DEAD)

    def status(self, folder: Path) -> Status:
        if self.ended:
            return self.outcome
        # Read again if the writer is gone: it may have ended well since this summary was loaded.
        return "running" if self.writer_is_alive(folder) else load(folder).outcome


def replace_file(path: Path, text: str) -> None:
    """A reader sees the old text or the new one, never a part."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def _from(fields: dict[str, Any]) -> Summary:
    return Summary(**{f.name: fields[f.name] for f in dataclasses.fields(Summary) if f.name in fields})


def load(folder: Path) -> Summary:
    """The folder's summary; rebuilt from the journal if a dying node left it empty."""
    if not (folder / lines.JOURNAL).is_file():
        raise TrackerError(f"{folder} is not a run folder: it has no {lines.JOURNAL}")
    try:
        fields = json.loads((folder / SUMMARY).read_bytes())
        lines.check_format(fields["format"], folder)
        return _from(fields)
    except (OSError, ValueError, KeyError, TypeError):
        changed = (folder / lines.JOURNAL).stat().st_mtime
        summary = Summary(id=folder.name, started=changed)
        for entry, _, _ in lines.read(folder):
            if entry["kind"] == "start":
                summary = _from(entry)
            elif entry["kind"] == "end":
                summary.ended, summary.outcome = True, entry["status"]
        summary.updated = changed
        return summary


def load_all(root: Path, skipped: Callable[[str], None]) -> list[tuple[Path, Summary]]:
    """The runs in `root`, oldest first."""
    found = []
    for journal in root.glob(f"*/{lines.JOURNAL}"):
        try:
            found.append((journal.parent, load(journal.parent)))
        except TrackerError as error:
            skipped(str(error))
    return sorted(found, key=lambda run: (run[1].started, run[1].id))


def runs_folder(given: str | os.PathLike[str] | None = None) -> Path:
    return Path(given or os.environ.get("RANKTRACK_DIR") or "runs").expanduser().absolute()
