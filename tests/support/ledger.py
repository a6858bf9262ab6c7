"""A small real plugin, "ledger", which runs in an uploader process as any named backend does.

It appends the records that it gets to ./ledger/records.jsonl. Files in that folder switch on faults: with
`no-key` it cannot open, with `down` every later call raises, and with `hang` every later call blocks.
"""

import dataclasses
import json
import os
import time
from pathlib import Path

from ranktrack import Artifact, Point, TrackerError


class LedgerBackend:
    """Holds records until a flush, so that a killed uploader loses some, as it would with a real SDK."""

    def destination(self, info):
        self._folder = Path("ledger").absolute()
        return str(self._folder)

    def open(self, info):
        self._folder.mkdir(exist_ok=True)
        (self._folder / "pid").write_text(str(os.getpid()))
        if (self._folder / "no-key").exists():
            raise TrackerError("there is no API key")
        self._held = [{"kind": "open", "id": info.id, "name": info.name}]
        self.url = f"ledger://{info.id}"

    def write(self, records):
        self._faults()
        if any(isinstance(record, Point) and record.key == "refused" for record in records):
            raise ValueError("bad key")
        for record in records:
            entry = {"kind": type(record).__name__, **dataclasses.asdict(record)}
            if isinstance(record, Artifact) and record.path.is_file():
                entry["content"] = record.path.read_text()
            self._held.append(entry)

    def flush(self):
        self._faults()
        with (self._folder / "records.jsonl").open("a") as file:
            file.write("".join(json.dumps(entry, default=str) + "\n" for entry in self._held))
        self._held = []

    def close(self, status):
        self._faults()
        self._held.append({"kind": "close", "status": status})
        self.flush()

    def _faults(self):
        while (self._folder / "hang").exists():
            time.sleep(0.05)
        if (self._folder / "down").exists():
            raise ConnectionError("https://user:hunter2hunter2@server refused")


class Ledger:
    """The test's side of the ledger, which reads what has arrived and switches the faults."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def switch(self, fault, on=True):
        if on:
            (self.folder / fault).touch()
        else:
            (self.folder / fault).unlink()

    def records(self, kind):
        """Returns as dicts the records of one class, such as "Point", or the calls "open" or "close"."""
        path = self.folder / "records.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]

    def points(self, key):
        return [(point["step"], point["value"]) for point in self.records("Point") if point["key"] == key]

    @property
    def statuses(self):
        return [entry["status"] for entry in self.records("close")]

    @property
    def console(self):
        return "".join(entry["text"] for entry in self.records("Console"))

    @property
    def pid(self):
        """The process id of the uploader that opened the ledger last, or 0 if none has."""
        path = self.folder / "pid"
        return int(path.read_text() or 0) if path.exists() else 0
