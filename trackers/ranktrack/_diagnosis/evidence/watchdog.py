"""Lets rank 1 report a stall while rank 0, which would do so, is frozen.

A frozen rank 0 is not always at fault: it may hold the GIL while it waits for its GPU. So while it does not
answer, every rank *posts* its heartbeats in the store, whose server needs no GIL. Rank 1 reads them, and runs
the usual stall rule. It prints the finding, and leaves it in the run folder if it can, where the uploaders
and `ranktrack why` find it.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ranktrack._diagnosis.evidence.beacons import inspect
from ranktrack._diagnosis.evidence.locations import Locator
from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._diagnosis.rules.stalls import SHORTEST_STALL, StallRule
from ranktrack._journal import diagnosis_files
from ranktrack._journal.layout import SUMMARY
from ranktrack._model.entries import FindingEntry
from ranktrack._model.evidence import (
    CollectiveCounts,
    GroupCounts,
    Heartbeat,
    Inspection,
    RankState,
    WatchdogRequest,
    pack_ranks,
)
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import Warnings, say
from ranktrack._transport import wire
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.placement import Placement
from ranktrack._transport.store import Store, StoreLoop


class _Post(msgspec.Struct, frozen=True):
    host: str
    heartbeat: Heartbeat
    counts: CollectiveCounts | None


class Watchdog:
    """One rank's watch over rank 0. Only the observer's thread calls it."""

    def __init__(
        self,
        request: WatchdogRequest,
        placement: Placement,
        store_prefix: str,
        outbox: Outbox,
        locator: Locator,
        warn: Warnings,
    ) -> None:
        self._request = request
        self._placement = placement
        self._store_prefix = store_prefix
        self._outbox = outbox
        self._locator = locator
        self._warn = warn
        self._folder = Path(os.fsdecode(request.folder))
        self._world_size = placement.world_size or 2
        self._silent_after = wire.silent_after(self._world_size)

        self._confirmed = outbox.confirmed
        self._heard_at = time.monotonic()
        self._updated_at = self._heard_at
        self._idle_when_heard = 0.0
        self._inspection: Inspection | None = None
        self._board: _Board | None = None
        self._stalls = StallRule()
        self._registry = FindingRegistry()

    def update(self, heartbeat: Heartbeat, counts: CollectiveCounts | None) -> list[FindingEntry]:
        """Checks on rank 0, given this rank's own heartbeat.

        On rank 1 it returns the findings to send to rank 0, which stores them as resolved if it comes back.
        """
        now = time.monotonic()
        silence = self._silence_of_rank_zero(heartbeat, now)
        if silence <= self._silent_after:
            self.close()
            self._stalls.resolve(now)
            return []
        post = _Post(socket.gethostname(), replace(heartbeat, profile=None), counts)
        self._board = self._board or _Board(self._placement, self._store_prefix, self._warn)
        self._board.own = post
        if self._placement.rank != 1 or not self._is_frozen():
            return []

        is_dead = self._inspection is not None and self._inspection.state == "dead"
        if not is_dead and (self._inspection or self._stalls.current):
            diagnosis_files.confirm_alive(self._folder)  # Otherwise readers on other hosts presume it dead.
        if is_dead and self._idle_when_heard:  # It may be a victim that has timed out.
            return []
        if not self._inspection and self._idle_when_heard >= SHORTEST_STALL:  # It has reported this stall.
            return []
        if silence < 2 * self._silent_after and self._world_size > 2:  # The posts are yet to come.
            return []
        job = self._job(post, self._board.fresh_posts(self._silent_after), silence, now)
        return [self._report(update) for update in self._stalls.check(job) if not update.finding.resolved]

    def close(self) -> None:
        """Stops posting."""
        board = self._board
        self._board = None
        if board:
            board.close()

    def _job(self, own: _Post, others: dict[int, _Post], silence: float, now: float) -> JobState:
        """Describes the job. If rank 0 has taken the store with it, the job is only ranks 0 and 1."""
        world_size = self._world_size
        if not others and world_size > 2:
            world_size = 2
            own = replace(own, counts=own.counts and replace(own.counts, groups=_without_members(own.counts)))
        posts = others | {1: own}
        # Of a rank that is not heard, only the silence is known.
        states = [
            RankState(0, self._request.host, None, silence, is_silent=True, inspection=self._inspection)
        ]
        for rank in range(1, world_size):
            if rank in posts:
                states.append(RankState(rank, posts[rank].host, posts[rank].heartbeat))
            else:
                states.append(RankState(rank, "", None, silence, is_silent=True))
        counts = {rank: post.counts for rank, post in posts.items() if post.counts}
        return JobState(world_size=world_size, states=states, counts=counts, now=now, wall_time=time.time())

    def _silence_of_rank_zero(self, heartbeat: Heartbeat, now: float) -> float:
        """Returns how long ago rank 0 last acknowledged a message. A freeze of this rank does not count."""
        was_frozen_too = now - self._updated_at > self._silent_after
        self._updated_at = now
        if self._outbox.confirmed != self._confirmed or was_frozen_too:
            self._confirmed = self._outbox.confirmed
            self._heard_at = now
            self._idle_when_heard = heartbeat.idle if heartbeat.is_idle else 0.0
            self._inspection = None
        return now - self._heard_at

    def _is_frozen(self) -> bool:
        """Returns whether rank 0 is frozen. Silence alone may mean that this rank or the store is cut off."""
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


def _without_members(counts: CollectiveCounts) -> tuple[GroupCounts, ...]:
    """Returns a rank's groups as if each held only ranks 0 and 1, so that any wait of its is for rank 0."""
    return tuple(replace(group, members=pack_ranks([0, 1])) for group in counts.groups)


class _Board:
    """Owns a thread that posts this rank's heartbeats in the store, and on rank 1 reads the others'."""

    def __init__(self, placement: Placement, store_prefix: str, warn: Warnings) -> None:
        self.own: _Post | None = None
        self._rank = placement.rank
        self._world_size = placement.world_size or 2
        self._seen: dict[int, bytes | None] = {}
        self._posts: dict[int, tuple[_Post, float]] = {}
        """These posts have changed since they were first read, each with the time of its last change."""
        self._read_at = 0.0
        self._loop = StoreLoop("watchdog", store_prefix, warn)
        source = placement.store_source()
        if source:
            self._loop.start_thread()
            self._loop.run(source, self._tick)

    def fresh_posts(self, seconds: float) -> dict[int, _Post]:
        """Returns the other ranks' posts, without those that had not changed for `seconds` when last read."""
        posts = self._posts.copy()
        return {
            rank: post for rank, (post, changed_at) in posts.items() if self._read_at - changed_at < seconds
        }

    def close(self) -> None:
        self._loop.stop()

    def _tick(self, store: Store) -> float:
        began = time.monotonic()
        if self._rank == 1:
            for rank in range(2, self._world_size):
                self._read(store, rank)
            self._read_at = began
        elif self.own:
            store.set(f"post/{self._rank}", msgspec.msgpack.encode(self.own))
        return wire.heartbeat_interval(self._world_size) / 2

    def _read(self, store: Store, rank: int) -> None:
        """Reads one post. What is there at first may be from an earlier freeze, so only a change counts."""
        posted = wire.peek(store, f"post/{rank}")
        if posted and posted != self._seen.get(rank, posted):
            self._posts[rank] = msgspec.msgpack.decode(posted, type=_Post), time.monotonic()
        self._seen[rank] = posted
