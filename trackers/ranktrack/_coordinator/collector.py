"""Rank 0's loop: takes batches from all ranks, and journals what they come to."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from ranktrack._capture.liveness import is_alive
from ranktrack._coordinator.console import ConsoleMerger, folded_whole
from ranktrack._coordinator.reducer import Reducer
from ranktrack._coordinator.roll import Roll
from ranktrack._coordinator.storage import Storage
from ranktrack._coordinator.system import SystemSeries, lag
from ranktrack._model.blocks import Block
from ranktrack._model.entries import Cause, ConsoleEntry, Logged, ProvenanceEntry
from ranktrack._model.tables import Batch, Event
from ranktrack._model.text import rank_ranges
from ranktrack._runtime import Deadline, Wakeup, wait_until
from ranktrack._transport.mail import EAGER, Inbound
from ranktrack._transport.slots import Phase
from ranktrack._worker.outbox import Outbox

_HOLD = 0.15  # most points are whole one tick later, and so are written only once
_IDLE = 0.25
_OWN_BATCH = 256 << 10  # keeps a turn short, even if each row is a table of its own
_URGENT = ("flush", "hurry", "cause", "done")
_SHARE_FOR_RANKS = 0.75  # of the time limit; the rest is for uploads


class Collector:
    def __init__(
        self,
        outbox: Outbox,
        world_size: Callable[[], int | None],
        deadline: Deadline,
        warn: Callable[..., None],
    ) -> None:
        self.wakeup = Wakeup()
        self.inbound = Inbound(self.wakeup.wake)
        self.logged: deque[Event] = deque()
        """Params, artifacts, media and provenance, from any thread of rank 0."""
        self.keeps_copies = False
        """Whether superseded artifacts wait for backends that only a later `sync` reaches."""
        self._outbox, self._world_size, self._deadline, self._warn = outbox, world_size, deadline, warn
        self._reducer, self._roll = Reducer(warn), Roll(is_alive)
        self._console, self._system = ConsoleMerger(), SystemSeries()
        self._hosts_counted = 0, 0
        self.notes: deque[str] = deque()
        """Rank 0's own warnings, for the log."""

    def is_due(self) -> bool:
        """Whether rank 0's own values should start a turn. With other ranks, their mail does."""
        return self.inbound.world_size == 1

    def run(self, recorder: Storage) -> None:
        """Until rank 0's outbox says "done"; then it closes the run."""
        self._recorder = recorder
        try:
            while 0 not in self._roll.done:
                taken = self._outbox.taken_bytes
                self._turn(_IDLE)
                if self._outbox.taken_bytes > taken:  # the limit is for waiting, not for writing what is here
                    self._deadline.not_before_now()
            self._wait_for_ranks()
            self._end()
            wait_until(lambda: recorder.poll_end(self._deadline.left))
        finally:
            self.inbound.phase = Phase.CLOSED
            recorder.close()

    def _turn(self, sleep: float, *, final: bool = False) -> None:
        outbox, rounds = self._outbox, self.inbound.rounds
        if not rounds and outbox.taken_bytes == outbox.put_bytes:
            self.wakeup.sleep(sleep)
        own = Batch(0, *outbox.take(_OWN_BATCH))
        batches, now = [own, *(rounds.popleft() if rounds else ())], time.monotonic()
        for _ in range(len(self.logged)):
            entry = self.logged.popleft()
            if entry["kind"] == "warning":
                self._warn(entry["text"])
            else:
                self._recorder.add(msgspec.convert(entry, Logged))
        self._reducer.world_size = self._world_size()
        self._reducer.add(batches, now)
        urgent = self._events(batches, now)
        self._system_metrics(now, final)
        for block in self._reducer.collect(now, hold=0 if urgent else _HOLD, final=final):
            self._recorder.add_points(
                Block(*block.where, block.keys, block.steps, block.times, block.values, block.whole)
            )
        self._record_hosts(final)
        for _ in range(len(self.notes)):
            self._recorder.add(ConsoleEntry("stderr", self.notes.popleft() + "\n", time.time()))
        self._commit()
        outbox.confirmed_bytes = outbox.taken_bytes

    def _commit(self) -> None:
        self._recorder.commit()
        wait_until(lambda: self._recorder.is_written)

    def _events(self, batches: Sequence[Batch], now: float) -> bool:
        """Returns whether anything asks to be on disk at once."""
        texts, last_words, urgent = [], [], False
        for batch in batches:
            self._roll.note(batch, now)
            for event in batch.events:
                kind = event.pop("kind")
                urgent |= kind in _URGENT
                if kind == "console":
                    texts.append((batch.rank, event["stream"], event["text"]))
                elif kind == "system":
                    self._system.add(batch.rank, event["values"], now)
                elif kind == "cause":
                    self._recorder.add(msgspec.convert({**event, "rank": batch.rank}, Cause))
                if kind in ("cause", "present") and event["text"]:
                    last_words.append((batch.rank, event["text"]))
        for stream, text in self._console.merge(texts, now):
            self._recorder.add(ConsoleEntry("stdout" if stream == "stdout" else "stderr", text, time.time()))
        self._say_for(last_words)
        return urgent

    def _say_for(self, last_words: Sequence[tuple[int, str]]) -> None:
        for text in folded_whole(last_words):
            self._recorder.add(ConsoleEntry("stderr", text, time.time()))

    def _system_metrics(self, now: float, final: bool) -> None:
        if values := self._system.take(len(self._roll.nodes), now, final=final):
            values |= lag(self._reducer, time.time())
            self._recorder.add_system(values)

    def _record_hosts(self, final: bool) -> None:
        size, hosts = self._world_size() or 1, self._roll.hosts
        self._recorder.set_world_size(size)
        # Once for rank 0 alone, and again when all have joined: not for each of thousands.
        if self._hosts_counted != (len(hosts), size) and (len(hosts) in (1, size) or final):
            self._hosts_counted = len(hosts), size
            names = ", ".join(dict.fromkeys(hosts[rank] for rank in sorted(hosts)))
            self._recorder.add(ProvenanceEntry({"hosts": names, "world_size": str(size)}, time.time()))

    def _wait_for_ranks(self) -> None:
        inbound, roll, verdict = self.inbound, self._roll, self._recorder.verdict
        kept_back = self._deadline.left * (1 - _SHARE_FOR_RANKS)
        roll.call(time.monotonic())
        while self._deadline.left > min(kept_back, 5) and not inbound.is_silent:
            inbound.phase = Phase.KILLED if verdict.status == "killed" else Phase.CLOSING
            inbound.wakeup.wake()
            if roll.is_over(inbound.world_size, verdict.status, inbound.phase, time.monotonic()):
                break
            self._turn(EAGER)
        was_cut_off, inbound.phase = inbound.is_silent, Phase.CLOSED
        inbound.wakeup.wake()
        wait_until(lambda: inbound.is_silent or inbound.world_size == 1, 1)
        while inbound.rounds:
            self._turn(0)
        now = time.monotonic()
        vanished = [] if was_cut_off else roll.vanished(now)
        causes = [verdict.vanished(rank, time.time() - now + roll.last_seen(rank)) for rank in vanished]
        for cause in causes:
            self._recorder.add(cause)
        self._say_for([(cause.rank, cause.text) for cause in causes])
        late = set(range(inbound.world_size)) - roll.done - set(vanished)
        if late and verdict.status == "finished":
            self._warn(
                f"the run is closed, but {rank_ranges(late)} did not finish: later values are not in it"
            )

    def _end(self) -> None:
        if self._reducer.dropped:
            self._warn(f"{self._reducer.dropped} late values were dropped in all")
        self._turn(0, final=True)
        self._recorder.end()
