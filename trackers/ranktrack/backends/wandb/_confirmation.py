"""Finds out whether what was written to a W&B run is safe.

The SDK confirms nothing before `finish`. So we put a random *mark* into the run's summary, behind all that
was written, and look for it where the data goes: on the server, or offline in the run's file.
"""

from __future__ import annotations

import contextlib
import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ranktrack.backends.wandb._private_api import (
    API_TIMEOUT,
    disk_size,
    is_busy,
    is_exit_on_disk,
    is_on_disk,
    stored_run,
)

CONFIRM_EVERY = 120.0
"""The seconds between two confirmations online. Each holds up the points for a while."""
ASK_EVERY = 4.0
"""The seconds between the requests of one confirmation."""
FIRST_WAIT = 32.0
"""The seconds that a mark may take to appear. The SDK uploads every 15, and the server shows it later."""
LONGEST_WAIT = 128.0
"""Each miss doubles the wait, up to this many seconds."""
_DISK_WAIT = 1.0
"""The seconds that a flush waits for a mark offline. A mark that comes later counts at the next flush."""
_DISK_POLL = 0.05
"""The seconds between two looks at an offline run's file."""


class Confirmation:
    """Knows whether all that was written to one run is safe. `writing` may be used by two threads."""

    def __init__(self, run: Any, server: Any, warn: Callable[[str], None]) -> None:
        """Takes as `server` the settings with its address and key, or None offline."""
        self._run = run
        self._server = server
        self._warn = warn
        self._api: Any = None
        self._config: dict[str, Any] = {}
        """The params that the server must show, since they travel apart from the summary."""
        self._writes: set[str] = set()
        """The marks of the writes that are under way. Each write has a mark of its own."""
        self._latest_mark = ""
        self._sent_mark = ""
        self._confirmed_mark = ""
        self._size_before_mark = 0
        self._wait = FIRST_WAIT
        self._tried_at = -math.inf
        self._next_try = time.monotonic() + CONFIRM_EVERY

    @property
    def is_confirmed(self) -> bool:
        """Whether the latest write is confirmed."""
        return self._confirmed_mark == self._latest_mark

    @property
    def is_due(self) -> bool:
        """Whether to call `wait` now.

        It is never due during a file's upload: the mark would queue behind the file, and hold up the metrics.
        """
        too_soon = self._server is not None and time.monotonic() < self._next_try
        return not (self.is_confirmed or self._writes or too_soon)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Wraps a write, and leaves the run unconfirmed until a later mark has arrived."""
        mark = uuid.uuid4().hex
        self._writes.add(mark)
        try:
            yield
        finally:
            self._latest_mark = mark
            self._writes.remove(mark)

    def hurry(self) -> None:
        """Brings the next confirmation forward, but leaves time for points between two of them."""
        self._next_try = min(self._next_try, self._tried_at + FIRST_WAIT)

    def expect_config(self, values: Mapping[str, Any]) -> None:
        self._config.update(values)

    def forget_config(self, names: Iterable[str]) -> None:
        for name in names:
            self._config.pop(name, None)

    def wait(self) -> None:
        """Sends the latest write's mark, and waits a while for it to arrive."""
        mark = self._send_mark()
        if self._server is None:
            has_arrived = _soon(lambda: is_on_disk(self._run, mark, self._size_before_mark), _DISK_WAIT)
        else:
            has_arrived = self._wait_for_server(mark)
        if has_arrived:
            self._confirmed_mark = mark
        self._tried_at = time.monotonic()
        self._next_try = self._tried_at + CONFIRM_EVERY

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Wraps `run.finish`, and offline waits until the run's file has the exit record.

        `finish` may return before the file is written, as in wandb 0.28.0, and the uploader ends the helper
        process right afterwards. A mark would not do here: it lies before the record that has the status.
        """
        if self._server is not None or self._run.disabled:
            yield
            return
        file = Path(self._run.settings.sync_file)
        size_before = disk_size(self._run)
        yield
        if not _soon(lambda: is_exit_on_disk(file, size_before), FIRST_WAIT):
            raise BrokenPipeError("W&B did not write its offline run. Is the disk full?")

    def _send_mark(self) -> str:
        """Returns the latest write's mark. It is sent only once, since an earlier try's may yet arrive."""
        mark = self._latest_mark
        if mark != self._sent_mark:
            self._size_before_mark = disk_size(self._run) if self._server is None else 0
            self._run.summary["_ranktrack"] = mark
            self._sent_mark = mark
        return mark

    def _wait_for_server(self, mark: str) -> bool:
        """Returns whether the server shows the mark, all rows and all params in time.

        A new write ends the wait.
        """
        import wandb

        deadline = time.monotonic() + self._wait
        try:
            last_row = self._run.step - 1
            self._api = self._api or wandb.Api(
                {"base_url": self._server.base_url}, API_TIMEOUT, self._server.api_key
            )
            while time.monotonic() < deadline and not self._writes:
                time.sleep(ASK_EVERY)
                summary, config, row = stored_run(self._api, self._run)
                has_config = all(config.get(key) == value for key, value in self._config.items())
                has_all = summary.get("_ranktrack") == mark and row >= last_row and has_config
                if has_all and not is_busy(self._run):
                    return True
            self._wait = min(2 * self._wait, LONGEST_WAIT)
        except Exception:  # Uploads may well work, and the SDK queues them on disk if they do not.
            self._warn(f"W&B at {self._server.base_url} does not confirm what it has received; still trying")
        return False


def _soon(condition: Callable[[], bool], seconds: float) -> bool:
    """Returns whether the condition becomes true within that many seconds."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_DISK_POLL)
    return True
