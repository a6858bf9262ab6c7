"""A third-party backend: the params and metrics of all runs in one SQLite file.

pip install ./examples/plugin
RANKTRACK_BACKEND=sqlite python train.py
"""

import json
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from ranktrack import Params, Point, Record, RunInfo, Status

TABLES = """
create table if not exists runs (id text primary key, name text, status text);
create table if not exists params (run text, key text, value text, primary key (run, key));
create table if not exists points (run text, key text, step integer, value real, time real,
                                   primary key (run, key, step, time));
"""


class SqliteBackend:
    def destination(self, info: RunInfo) -> str:
        return str(Path(info.options.get("path", "runs.sqlite")).absolute())

    def open(self, info: RunInfo) -> None:
        self.url = self.destination(info)
        self._run = info.id
        self._db = sqlite3.connect(self.url)
        self._db.executescript(TABLES)
        with self._db:
            self._db.execute("replace into runs values (?, ?, 'running')", (info.id, info.name))

    def write(self, records: Sequence[Record]) -> None:
        # Records may come again after a crash, which `replace` makes harmless.
        with self._db:
            for record in records:
                if isinstance(record, Point):
                    row = (self._run, record.key, record.step, record.value, record.time)
                    self._db.execute("replace into points values (?, ?, ?, ?, ?)", row)
                elif isinstance(record, Params):
                    rows = [(self._run, key, json.dumps(value)) for key, value in record.values.items()]
                    self._db.executemany("replace into params values (?, ?, ?)", rows)

    def flush(self) -> None:
        """Each `write` has committed already."""

    def close(self, status: Status) -> None:
        with self._db:
            self._db.execute("update runs set status = ? where id = ?", (status, self._run))
        self._db.close()
