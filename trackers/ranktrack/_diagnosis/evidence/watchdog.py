"""Lets rank 1 report a stall while rank 0 is frozen."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from pathlib import Path

from msgspec.structs import replace

from ranktrack._diagnosis.evidence.beacons import inspect
from ranktrack._diagnosis.evidence.locations import Locator
from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._diagnosis.rules.stalls import StallRule
from ranktrack._journal import diagnosis_files
from ranktrack._journal.layout import SUMMARY
from ranktrack._model.entries import FindingEntry
from ranktrack._model.evidence import Heartbeat, Inspection, RankState, WatchdogRequest
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import say
from ranktrack._transport import wire
from ranktrack._transport.outbox import Outbox


class Watchdog:
    """Rank 1's watch over rank 0, which cannot report its own stall while it is frozen.

    It runs the stall rule on a job of those two ranks. It prints the finding, and leaves it in the run folder
    if it can, where the uploaders and `ranktrack why` find it. Only the observer's thread calls it.
    """

    def __init__(self, request: WatchdogRequest, world_size: int, outbox: Outbox, locator: Locator) -> None:
        self._request = request
        self._outbox = outbox
        self._locator = locator
        self._folder = Path(os.fsdecode(request.folder))
        self._silent_after = wire.silent_after(world_size)
        self._stalls = StallRule()
        self._registry = FindingRegistry()
        self._confirmed = outbox.confirmed
        self._heard_at = time.monotonic()
        self._updated_at = self._heard_at
        self._inspection: Inspection | None = None

    def update(self, heartbeat: Heartbeat) -> list[FindingEntry]:
        """Checks on rank 0, given rank 1's own heartbeat.

        It returns the findings to send to rank 0, which stores them as resolved if it ever comes back.
        """
        silence = self._silence_of_rank_zero()
        if not self._is_frozen(silence):
            self._stalls.resolve(time.time())
            return []
        # Rank 0 is taken to have had the same pace as this rank, and to have worked until it fell silent.
        assumed = replace(heartbeat, idle=0, is_waiting=False)
        states = [
            RankState(0, self._request.host, assumed, silence, is_silent=True, inspection=self._inspection),
            RankState(1, socket.gethostname(), heartbeat),
        ]
        entries = []
        for update in self._stalls.check(JobState(world_size=2, wall_time=time.time(), states=states)):
            if update.finding.ranks == (0,) and not update.finding.resolved:
                entries.append(self._report(update))
        is_dead = self._inspection is not None and self._inspection.state == "dead"
        if self._stalls.current and not is_dead:
            diagnosis_files.confirm_alive(
                self._folder
            )  # Otherwise readers on other hosts would presume rank 0 dead.
        return entries

    def _silence_of_rank_zero(self) -> float:
        """Returns how long ago rank 0 last acknowledged a message. A freeze of this rank does not count."""
        now = time.monotonic()
        was_frozen_too = now - self._updated_at > self._silent_after
        self._updated_at = now
        if self._outbox.confirmed != self._confirmed or was_frozen_too:
            self._confirmed = self._outbox.confirmed
            self._heard_at = now
            self._inspection = None
        return now - self._heard_at

    def _is_frozen(self, silence: float) -> bool:
        """Returns whether rank 0 is frozen. Silence alone may mean that this rank or the store is cut off."""
        if silence <= self._silent_after:
            return False
        if not (self._inspection and self._inspection.location):
            self._inspection = inspect(0, self._request.beacon, self._locator)
        if self._inspection:
            return self._inspection.state != "well"
        with contextlib.suppress(OSError):  # From another node, only the run folder can show signs of life.
            written = (self._folder / SUMMARY).stat().st_mtime
            return time.time() - written > 2 * timeouts.COORDINATOR_SAVE_SUMMARY
        return True

    def _report(self, update: FindingUpdate) -> FindingEntry:
        entry, is_to_print = self._registry.enter(update, time.time())
        if is_to_print:
            say(entry.text)
        with contextlib.suppress(OSError):  # The folder may be on another node's disk.
            diagnosis_files.append_stall(self._folder, entry)
        return entry
