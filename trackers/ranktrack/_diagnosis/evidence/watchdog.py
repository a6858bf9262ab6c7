"""Reports a stall while rank 0, which would do so, is frozen.

A frozen rank 0 is not always at fault: it may hold the GIL while it waits for its GPU. So while it does not
answer, every rank *posts* its heartbeats in the store, whose server needs no GIL. The lowest rank that posts,
usually rank 1, is the *judge*: it reads all posts, and runs the usual stall rule. It prints the finding, and
leaves it in the run folder if it can, where the uploaders and `ranktrack why` find it.

Under `abort_on`, the judge also decides when the job ends, and posts that for the others. If the store has
frozen with rank 0, each rank decides for itself.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ranktrack._diagnosis import aborts
from ranktrack._diagnosis.evidence.beacons import MOST_INSPECTIONS, inspect
from ranktrack._diagnosis.evidence.locations import Locator
from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._diagnosis.rules.stalls import SHORTEST_STALL, StallRule
from ranktrack._journal import diagnosis_files
from ranktrack._journal.layout import SUMMARY
from ranktrack._model.entries import FindingEntry
from ranktrack._model.evidence import (
    AbortRequest,
    Beacon,
    CollectiveCounts,
    GroupCounts,
    Heartbeat,
    Inspection,
    RankState,
    WatchdogRequest,
    pack_ranks,
)
from ranktrack._model.messages import Join, decode_messages
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import wait_until
from ranktrack._runtime.warnings import Warnings, say
from ranktrack._transport import wire
from ranktrack._transport.cards import Cards
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.placement import Placement
from ranktrack._transport.store import Store, StoreLoop

_MISSED_POSTS = 3
"""A rank counts as unheard once it has missed this many posts."""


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
        self._inspections: dict[int, Inspection | None] = {}
        self._board: _Board | None = None
        self._judged: JobState | None = None
        """This is the job as the latest `update` saw it, if this rank was the judge then."""
        self._stalls = StallRule()
        self._registry = FindingRegistry()

    def update(self, heartbeat: Heartbeat, counts: CollectiveCounts | None) -> list[FindingEntry]:
        """Checks on rank 0, given this rank's own heartbeat.

        The judge returns its findings for rank 0, which stores them as resolved if it comes back.
        """
        now = time.monotonic()
        self._judged = None
        silence = self._silence_of_rank_zero(heartbeat, now)
        if silence <= self._silent_after:
            self.close()
            self._stalls.resolve(now)
            return []
        post = _Post(socket.gethostname(), replace(heartbeat, profile=None), counts)
        self._board = self._board or _Board(self._placement, self._store_prefix, self._warn)
        self._board.own = post
        if not self._board.is_judge:
            return []
        seen = self._inspect(0, self._request.beacon)
        if not self._is_frozen(seen):
            return []

        is_dead = seen is not None and seen.state == "dead"
        if not is_dead and (seen or self._stalls.current):
            diagnosis_files.confirm_alive(self._folder)  # Or readers on other hosts presume it dead.
        if is_dead and self._idle_when_heard:  # It may be a victim that has timed out.
            return []
        if not seen and self._idle_when_heard >= SHORTEST_STALL:  # It has reported this stall.
            return []
        if silence < 2 * self._silent_after and self._world_size > 2:  # The posts are yet to come.
            return []
        job = self._job(post, self._board, silence, now)
        self._judged = job
        return [self._report(update) for update in self._stalls.check(job) if not update.finding.resolved]

    def decide(self, limit: float, heartbeat: Heartbeat) -> AbortRequest | None:
        """Returns the request that ends the job, once a stall has lasted `limit`. Call it after `update`."""
        board = self._board
        if board is None:
            return None
        if board.abort:
            return board.abort
        job = self._judged
        if job and self._stalls.current:
            found = aborts.AbortPolicy({"stall": limit}).decide(job, self._stalls.current, self._heard_at)
            return board.announce(self._abort_for(*found, job, board)) if found else None
        if board.has_answers and (job or not board.is_judge):
            return None
        silence = self._updated_at - self._heard_at
        if silence < 2 * self._silent_after:  # The judge has yet to look at the posts.
            return None
        own = replace(heartbeat, idle=min(heartbeat.idle, silence))
        request = aborts.after_waiting_for_rank_zero(own, limit, time.time(), self._request.beacon)
        if request and self._is_frozen(self._inspect(0, self._request.beacon)):
            return board.announce(request)
        return None

    def _abort_for(self, stall: FindingUpdate, seconds: float, job: JobState, board: _Board) -> AbortRequest:
        for update in self._stalls.alert_now():
            self._report(update)
        beacons = {rank: beacon for rank, (_, beacon) in board.unheard.items() if beacon}
        request = aborts.request_for(stall.finding, seconds, job, beacons | {0: self._request.beacon})
        return replace(request, speaker=board.rank)

    def close(self) -> None:
        """Stops posting."""
        board = self._board
        self._board = None
        if board:
            board.close()

    def _job(self, own: _Post, board: _Board, silence: float, now: float) -> JobState:
        """Describes the job. If rank 0 has taken the store with it, the job is only ranks 0 and 1."""
        world_size = self._world_size
        if not board.has_store and world_size > 2:
            world_size = 2
            own = replace(own, counts=own.counts and replace(own.counts, groups=_without_members(own.counts)))
        posts = board.fresh_posts() | {board.rank: own}
        states = []
        for rank in range(world_size):
            if rank in posts:
                states.append(RankState(rank, posts[rank].host, posts[rank].heartbeat))
                continue
            # Of a rank that is not heard, only the silence is known, and what can be seen of its process.
            host, beacon = board.unheard.get(rank, ("", None))
            if rank == 0:
                host = self._request.host
                beacon = self._request.beacon
            seen = self._inspect(rank, beacon) if beacon else None
            states.append(RankState(rank, host, None, silence, is_silent=True, inspection=seen))
        counts = {rank: post.counts for rank, post in posts.items() if post.counts}
        return JobState(world_size=world_size, states=states, counts=counts, now=now, wall_time=time.time())

    def _inspect(self, rank: int, beacon: Beacon) -> Inspection | None:
        """Looks into a rank's process, unless its stack is known already."""
        seen = self._inspections.get(rank)
        if not (seen and seen.location):
            self._inspections[rank] = inspect(rank, beacon, self._locator)
        return self._inspections[rank]

    def _silence_of_rank_zero(self, heartbeat: Heartbeat, now: float) -> float:
        """Returns how long ago rank 0 last acknowledged a message. A freeze of this rank does not count."""
        was_frozen_too = now - self._updated_at > self._silent_after
        self._updated_at = now
        if self._outbox.confirmed != self._confirmed or was_frozen_too:
            self._confirmed = self._outbox.confirmed
            self._heard_at = now
            self._idle_when_heard = heartbeat.idle if heartbeat.is_idle else 0.0
            self._inspections.clear()
        return now - self._heard_at

    def _is_frozen(self, seen: Inspection | None) -> bool:
        """Returns whether rank 0 is frozen. Silence alone may mean that this rank or the store is cut off."""
        if seen:
            return seen.state != "well"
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
    """Owns a thread that posts this rank's heartbeats in the store, and reads those of other ranks."""

    def __init__(self, placement: Placement, store_prefix: str, warn: Warnings) -> None:
        self.rank = placement.rank or 1
        self.own: _Post | None = None
        self.is_judge = self.rank == 1
        self.has_store = False
        self.abort: AbortRequest | None = None
        """This is the request to end the job, once it has been read from the store."""
        self._abort_to_post: AbortRequest | None = None
        self._earlier_abort: bytes | None = None
        self.unheard: dict[int, tuple[str, Beacon | None]] = {}
        """On the judge, this has the hosts and beacons of some ranks that post nothing."""
        self._world_size = placement.world_size or 2
        self._cards = Cards(self.rank)
        self._seen: dict[int, tuple[bytes | None, float]] = {}
        """For each rank that has been read, this has its post, and when that was first seen."""
        self._posts: dict[int, _Post] = {}
        self._loop = StoreLoop("watchdog", store_prefix, warn)
        source = placement.store_source()
        if source:
            self._loop.start_thread()
            self._loop.run(source, self._tick)

    @property
    def has_answers(self) -> bool:
        """Whether the store answers, so that the judge can be heard."""
        return self._loop.is_healthy

    def announce(self, request: AbortRequest) -> AbortRequest:
        """Posts the request that ends the job, waits briefly for that, and returns it."""
        self._abort_to_post = request
        self._loop.wake()
        wait_until(lambda: self.abort or not self.has_answers, timeouts.STORE_SLOW_CALL)
        return request

    def fresh_posts(self) -> dict[int, _Post]:
        return self._posts.copy()

    def close(self) -> None:
        self._loop.stop()

    def _tick(self, store: Store) -> float:
        if self.own:
            store.set(f"post/{self.rank}", msgspec.msgpack.encode(self.own))
        self._exchange_abort(store)
        # Each rank looks down only as far as the first rank that may be posting.
        self.is_judge = all(self._is_unheard(store, rank) for rank in range(self.rank - 1, 0, -1))
        if self.is_judge:
            others = (rank for rank in range(1, self._world_size) if rank != self.rank)
            unheard = [rank for rank in others if self._is_unheard(store, rank)]
            if len(unheard) <= MOST_INSPECTIONS:
                self.unheard = {rank: self._card_of(store, rank) for rank in unheard}
            self.has_store = bool(self._seen)
        return wire.heartbeat_interval(self._world_size) / 2

    def _exchange_abort(self, store: Store) -> None:
        """What is there at first has ended an earlier attempt, since torchrun's store outlives a restart."""
        if self._abort_to_post:
            store.set("abort", msgspec.msgpack.encode(self._abort_to_post))
        posted = wire.peek(store, "abort") or b""
        if self._earlier_abort is None:
            self._earlier_abort = posted
        if posted != self._earlier_abort:
            self.abort = msgspec.msgpack.decode(posted, type=AbortRequest)

    def _is_unheard(self, store: Store, rank: int) -> bool:
        """Reads a rank's post, and returns whether that has not changed for several heartbeats.

        What is there at first may be from an earlier freeze, so only a change makes a post count.
        """
        posted = wire.peek(store, f"post/{rank}")
        now = time.monotonic()
        before, since = self._seen.setdefault(rank, (posted, now))
        if posted and posted != before:
            self._seen[rank] = posted, now
            self._posts[rank] = msgspec.msgpack.decode(posted, type=_Post)
            return False
        if now - since < _MISSED_POSTS * wire.heartbeat_interval(self._world_size):
            return False
        self._posts.pop(rank, None)
        return True

    def _card_of(self, store: Store, rank: int) -> tuple[str, Beacon | None]:
        card = self._cards.of(store, rank)
        messages = decode_messages(card) if card else []
        host = next((each.host for each in messages if isinstance(each, Join)), "")
        return host, next((each for each in messages if isinstance(each, Beacon)), None)
