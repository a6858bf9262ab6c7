"""Rank 1's watch over rank 0, which cannot report its own stall while it is stopped or holds the GIL."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from ranktrack._capture import beacon
from ranktrack._capture.frames import Frame
from ranktrack._diagnosis.book import Book
from ranktrack._diagnosis.stalls import Stalls
from ranktrack._journal import deputy_file, summary
from ranktrack._model.entries import FindingEntry
from ranktrack._model.evidence import Inspection, Location, Pulse, RankState, StandBy
from ranktrack._runtime import say
from ranktrack._transport import wire
from ranktrack._transport.outbox import Outbox


class Deputy:
    """Prints the finding, and leaves it in the run folder if it can. Only the observer calls it."""

    def __init__(
        self, order: StandBy, world_size: int, outbox: Outbox, locate: Callable[[Sequence[Frame]], Location]
    ) -> None:
        self._order, self._outbox, self._locate = order, outbox, locate
        self._folder, self._silent_after = Path(os.fsdecode(order.folder)), wire.silent_after(world_size)
        self._stalls, self._book = Stalls(), Book()
        self._confirmed, self._heard = outbox.confirmed, time.monotonic()
        self._updated = self._heard
        self._inspection: Inspection | None = None

    def update(self, pulse: Pulse) -> list[FindingEntry]:
        """Returns what to send rank 0, which resolves it if it ever comes back."""
        now, before = time.monotonic(), self._updated
        self._updated = now
        if self._outbox.confirmed != self._confirmed or now - before > self._silent_after:
            self._confirmed, self._heard, self._inspection = self._outbox.confirmed, now, None
        if not self._is_frozen(now - self._heard):
            self._stalls.resolve(time.time())
            return []
        last = replace(pulse, idle=0, is_waiting=False)
        frozen = RankState(0, self._order.host, last, now - self._heard, True, self._inspection)
        entries = []
        for report in self._stalls.update(
            [frozen, RankState(1, socket.gethostname(), pulse)], 2, time.time()
        ):
            if report.finding.ranks == (0,) and not report.finding.resolved:
                entry, is_to_print = self._book.enter(report, time.time())
                if is_to_print:
                    say(entry.text)
                with contextlib.suppress(OSError):  # the folder may be on another node's disk
                    deputy_file.write(self._folder, entry)
                entries.append(entry)
        if self._stalls.current and not (self._inspection and self._inspection.state == "dead"):
            deputy_file.vouch(self._folder)
        return entries

    def _is_frozen(self, silence: float) -> bool:
        """Silence alone may mean that this rank, or the store, is cut off."""
        if silence <= self._silent_after:
            return False
        if not (self._inspection and self._inspection.location):
            self._inspection = beacon.inspect(0, self._order.beacon, self._locate)
        if self._inspection:
            return self._inspection.state != "well"
        with contextlib.suppress(OSError):
            return time.time() - (self._folder / summary.SUMMARY).stat().st_mtime > 2 * summary.HEARTBEAT
        return True
