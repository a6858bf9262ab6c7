"""A tracker that stores nothing. It is all there is in disabled mode, and the base of one that records."""

from __future__ import annotations

import json
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ranktrack._api.placement import Placement
from ranktrack._model.records import Status, TrackerError
from ranktrack._model.secrets import Masker
from ranktrack._model.tables import Event
from ranktrack._runtime import Warnings, wait_until
from ranktrack._transport.exchange import Exchange
from ranktrack._transport.group import live_group
from ranktrack._worker.pump import Pump
from ranktrack._worker.totals import Total, Totals

WAIT_FOR_GROUP = 30.0
"""Seconds after the first metric."""
_INERT = "this tracker is a forked or unpickled copy, and logs nothing: call make_tracker in this process"


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


class Session:
    def __init__(
        self, place: Placement, prefix: str, run_id: str | None, masker: Masker, *, threaded: bool = False
    ) -> None:
        self.place, self.run_id = place, run_id
        self.run_dir: Path | None = None
        self.is_inert = False
        self.masker = masker
        self.warn = Warnings()
        self.pump = Pump(self.warn)
        self._exchange = Exchange(prefix, threaded=threaded)
        self._reducing = threading.Lock()

    def make_inert(self) -> None:
        """For a forked or unpickled copy."""
        self.is_inert = True
        self.warn.reset()
        self.pump.forget()
        self.pump.complain(_INERT)

    def locate(self) -> None:
        """Bring `place` up to date."""
        self.place.look()
        if self.place.rank is None:
            first = self.pump.first_logged or self.pump.buffer.oldest_time()
            if first and time.time() - first > WAIT_FOR_GROUP:
                self.place.settle()

    def identify(self) -> None:
        """Bring `run_id` and `run_dir` up to date."""
        self.locate()
        if self.run_id is None and self.place.rank == 0:
            self.run_id = new_run_id()

    def wants_files(self) -> bool:
        """Whether this rank keeps params, artifacts and media, or may turn out to."""
        if self.is_inert:
            self.warn(_INERT)
        return False

    def keep(self, entry: Event, write: Callable[[Path], object] | None = None, name: str = "") -> None:
        """Journal `entry`, with the file that `write` makes, if `wants_files`."""

    def flush(self) -> None:
        self.place.settle()

    def finish(self, status: Status | None, error: BaseException | None) -> None:
        self.place.settle()
        self.place.release()
        self._exchange.close()

    def all_reduce(self, timeout: float) -> dict[str, float]:
        if self.is_inert:
            self.warn(_INERT)
            return {}
        self.place.settle()
        self.identify()
        pump = self.pump
        with self._reducing:
            asked = time.time()
            if not wait_until(lambda: pump.call(lambda: pump.buffer.has_given_all_before(asked)), timeout):
                self._exchange.skip()
                raise TrackerError(
                    f"all_reduce waited {timeout} s for the GPU to compute the logged values: "
                    "pass a longer timeout. The values are kept for the next call"
                )
            mine = pump.call(pump.totals.take)
            try:
                everyone = self._gather(mine, timeout)
            except BaseException:
                pump.call(lambda: pump.totals.merge(mine))
                raise
            pump.call(pump.next_epoch)
        merged = Totals()
        for totals in everyone:
            merged.merge(totals)
        return merged.results(self.warn)

    def _gather(self, mine: list[Total], timeout: float) -> list[list[Total]]:
        group = live_group()
        if group is None and self.place.expects_others:
            raise TrackerError(
                "all_reduce needs a process group, since there are several ranks: "
                "call it between init_process_group and destroy_process_group. The values are kept"
            )
        if group is None or group.size == 1:
            return [mine]
        payload = json.dumps([self.run_id if self.place.rank == 0 else None, mine]).encode()
        parts = [
            json.loads(part)
            for part in self._exchange.gather(group, payload, timeout, self.pump.buffer.device)
        ]
        if self.place.rank:
            self.run_id = next((run_id for run_id, _ in parts if run_id), self.run_id)
        return [totals for _, totals in parts]
