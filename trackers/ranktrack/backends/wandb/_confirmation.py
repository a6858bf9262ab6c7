"""W&B's SDK confirms nothing before `finish`, so we send a mark and look for it where the data goes."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ranktrack.backends.wandb._private_api import busy, disk_size, on_disk, stored_run

EVERY = 120.0
ASK_EVERY = 4.0
"""Seconds between confirmations online, and between the requests of one."""
FIRST_WAIT = 32.0
LONGEST_WAIT = 128.0
"""Seconds. The SDK uploads every 15, and the server shows it later still. A miss doubles the wait."""
_DISK_WAIT = 1.0


class Confirmation:
    """Knows whether all that was written to one run is safe. `writing` may be used by two threads."""

    def __init__(self, run: Any, server: Any, warn: Callable[[str], None]) -> None:
        """`server` is the settings with its address and key, or None offline."""
        self._run = run
        self._server = server
        self._warn = warn
        self._api: Any = None
        self._config: dict[str, Any] = {}
        self._writes: set[object] = set()  # those under way
        self._latest = self._marked = self._confirmed = ""  # each write has a mark of its own
        self._size_before_mark = 0
        self._wait = FIRST_WAIT
        self._next_try = time.monotonic() + EVERY

    @property
    def is_complete(self) -> bool:
        return self._confirmed == self._latest

    @property
    def is_due(self) -> bool:
        """Never during a file's upload, which would keep the metrics waiting for it."""
        too_soon = self._server is not None and time.monotonic() < self._next_try
        return not (self.is_complete or self._writes or too_soon)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        self._writes.add(mark := uuid.uuid4().hex)
        try:
            yield
        finally:
            self._latest = mark
            self._writes.remove(mark)

    def expect_config(self, values: Mapping[str, Any]) -> None:
        self._config.update(values)

    def forget_config(self, names: Iterable[str]) -> None:
        for name in names:
            self._config.pop(name, None)

    def wait(self) -> None:
        mark = self._send_mark()
        if self._wait_for_server(mark) if self._server is not None else self._wait_for_disk(mark, _DISK_WAIT):
            self._confirmed = mark
        self._next_try = time.monotonic() + EVERY

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Offline, `finish` in wandb 0.28.0 returns before the run's file is written."""
        is_checked = self._server is None and not self.is_complete
        mark = self._send_mark() if is_checked else ""
        yield
        if is_checked and not self._wait_for_disk(mark, FIRST_WAIT):
            raise BrokenPipeError("W&B did not write its offline run. Is the disk full?")

    def _send_mark(self) -> str:
        mark = self._latest
        if mark != self._marked:  # else the mark of the last try may have arrived by now
            self._size_before_mark = disk_size(self._run) if self._server is None else 0
            self._run.summary["_ranktrack"] = self._marked = mark
        return mark

    def _wait_for_disk(self, mark: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (found := on_disk(self._run, mark, self._size_before_mark)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return found

    def _wait_for_server(self, mark: str) -> bool:
        import wandb

        deadline = time.monotonic() + self._wait
        try:
            last_row = self._run.step - 1
            self._api = self._api or wandb.Api({"base_url": self._server.base_url}, 5, self._server.api_key)
            while time.monotonic() < deadline and not self._writes:
                time.sleep(ASK_EVERY)
                summary, config, row = stored_run(self._api, self._run)
                has_config = all(config.get(key) == value for key, value in self._config.items())
                if (
                    summary.get("_ranktrack") == mark
                    and row >= last_row
                    and has_config
                    and not busy(self._run)
                ):
                    return True
            self._wait = min(2 * self._wait, LONGEST_WAIT)
        except Exception:  # uploads may well work, and the SDK queues them on disk if they do not
            self._warn(f"W&B at {self._server.base_url} does not confirm what it has received; still trying")
        return False
