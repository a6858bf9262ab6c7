"""A worker's link to a coordinator: the one in its own process, or rank 0's through the store.

Rank 0 fills a *local* channel, which its coordinator reads directly. The other ranks of a group fill a
*remote* one, which a sender carries to rank 0. A process that has no group yet, and is not known to be
rank 0, fills both, and its local run stays pending:

- If a group makes it rank 0, the local run becomes the job's, and the remote channel is dropped.
- If a group makes it another rank, the local run is removed, and the remote channel opens.
- If no group comes, the process is *alone*, and keeps the local run as its own.
"""

from __future__ import annotations

import enum
import os
import time
from collections.abc import Callable
from pathlib import Path

from ranktrack._capture.environment import SecretWatch
from ranktrack._capture.exits import is_child
from ranktrack._capture.hardware import node_name
from ranktrack._capture.liveness import is_alive
from ranktrack._coordinator.coordinator import Coordinator
from ranktrack._coordinator.runs.plan import Planner
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._model.entries import CauseEntry, ResultRecord
from ranktrack._model.evidence import Beacon, EvidenceRequest, ProcessId, WatchdogRequest
from ranktrack._model.messages import (
    LookUpAnswer,
    Message,
    NextSteps,
    Poll,
    Request,
    Secrets,
    Welcome,
    encode,
)
from ranktrack._runtime import timeouts
from ranktrack._transport.cards import Cards
from ranktrack._transport.placement import Placement
from ranktrack._transport.sender import Sender
from ranktrack._transport.store import StoreLoop
from ranktrack._worker.channel import Channel, is_record
from ranktrack._worker.session import Session
from ranktrack._worker.settings import Settings

_rank_zero_has_answered = False
"""Whether rank 0 has answered any tracker of this process. If so, it may be slow to answer the next one only
because it is still delivering the earlier run."""


class RankZero(enum.Enum):
    """What a worker knows of the coordinator. It decides how long the worker waits for it."""

    LOCAL = enum.auto()
    """It is in this process."""
    CONNECTED = enum.auto()
    """It has acknowledged this rank's first frame."""
    EXPECTED = enum.auto()
    """It has not answered yet, but something shows that it is there, or the store is out of reach."""
    UNSEEN = enum.auto()
    """Nothing shows that rank 0 has a tracker at all."""
    GONE = enum.auto()
    """It has closed the run, or there is no store through which to reach it."""

    @property
    def is_reachable(self) -> bool:
        return self in (RankZero.LOCAL, RankZero.CONNECTED)


class Connection:
    """Owns a rank's channels, and the coordinator or the sender that empties each.

    The worker's thread calls the methods. Any thread may read the properties, and call the `note_` methods.
    """

    def __init__(
        self, session: Session, settings: Settings, planner: Planner, taken_over: RunWriter | None
    ) -> None:
        """On a known rank 0 it opens the run, and raises `TrackerError` if that cannot be written."""
        self.has_run = False
        """Whether the local run is for good, because this process is rank 0 or alone."""
        self.is_alone = False
        """Whether this is a rank other than 0 that has stopped waiting for its group."""
        self.has_finished = False
        self.on_cause: Callable[[CauseEntry], object] = lambda cause: None
        """It is called with each cause that is put."""
        self._session = session
        self._placement = session.placement
        self._settings = settings
        self._planner = planner
        self._taken_over = taken_over
        self._secrets = SecretWatch()
        self._wants_flush = False
        self._warnings_for_rank_zero: list[str] = []

        # A helper process, such as a pool's worker, that never learns its rank and logs nothing gets no run.
        may_be_helper = is_child() or os.environ.get("LOCAL_RANK", "0") != "0"
        self._needs_run_only_if_used = settings.defer and may_be_helper
        self._needs_no_run = False
        self._is_used = False
        self._is_replaced = False
        self._first_record_at: float | None = None

        self._store_loop = StoreLoop("transport", session.store_prefix, session.warn)
        self._local: Channel | None = None
        self._local_link: _LocalLink | None = None
        self._remote: Channel | None = None
        self._remote_link: _RemoteLink | None = None
        keys = session.intake.buffer.keys
        if not (self._placement.rank and self._placement.group):
            self._local = Channel(keys, session.warn)
            self._local.open()
        if self._placement.rank != 0:
            self._remote = Channel(keys, self._warn_unless_alone)
        self._channel = self._remote or self._local
        self._choose_link(may_raise=True)
        self._store_loop.start_thread()

    @property
    def channel(self) -> Channel:
        """The channel that leads to the run, as far as is known yet."""
        assert self._channel
        return self._channel

    @property
    def channels(self) -> list[Channel]:
        """The channels that get this rank's metrics. After `finish` there are none."""
        if self.has_finished:
            return []
        return [channel for channel in (self._remote, self._local) if channel]

    @property
    def coordinator(self) -> Coordinator | None:
        """The coordinator that has this process's run, if that is here."""
        link = self._local_link
        return link.coordinator if link and self.has_run else None

    @property
    def may_have_run(self) -> bool:
        """Whether what counts only on rank 0 counts here, or may turn out to."""
        return self._local is not None

    @property
    def rank_zero(self) -> RankZero:
        link = self._link
        if link:
            return link.rank_zero
        return RankZero.GONE if self._needs_no_run else RankZero.UNSEEN

    @property
    def rank_zero_has_died(self) -> bool:
        """Whether rank 0 ran on this node and is gone, which torchrun's store does not tell."""
        return self._remote_link is not None and self._remote_link.rank_zero_has_died

    @property
    def leads_node(self) -> bool:
        """Whether this is the one rank of its node that samples the hardware."""
        link = self._link
        return link is not None and link.leads_node

    @property
    def cards(self) -> Cards | None:
        """Where this rank's card goes. It is None until there is a store."""
        link = self._link
        return link.cards if link else None

    @property
    def knows_rank_zero(self) -> bool:
        """Whether rank 0 is there, by its answers or, if it has frozen before the first, by its card."""
        cards = self.cards
        has_card = cards is not None and cards.of_rank_zero is not None
        return self.rank_zero.is_reachable or (has_card and self.rank_zero is RankZero.EXPECTED)

    @property
    def is_looking_for_group(self) -> bool:
        placement = self._placement
        if placement.rank is None:
            return True
        return placement.expects_others and not (self.is_alone or placement.group)

    @property
    def is_used(self) -> bool:
        """Whether the program has logged anything on this rank."""
        return self._is_used or self._session.intake.first_logged is not None

    def note_use(self) -> None:
        self._is_used = True

    def note_result(self) -> None:
        """Notes a table, a file or the like. It shows, as a metric does, that the work has begun."""
        self._first_record_at = self._first_record_at or time.time()

    def note_replacement(self) -> None:
        """Notes that another tracker takes this one's place, so that an unused run is handed over."""
        self._needs_run_only_if_used = True
        self._is_replaced = True

    def put(self, message: Message, *, any_rank: bool = True) -> None:
        """Puts a message into each channel that it concerns. Without `any_rank`, that is the local one."""
        if any_rank:
            self.send_new_secrets()  # They go first, since the message may quote one.
        elif not self._local:
            return
        if isinstance(message, CauseEntry):
            self.on_cause(message)
        if isinstance(message, ResultRecord):
            self.note_result()
        if self._local:
            self._local.put(message)
        # A rank that is alone keeps its records. Should a group still form, only its metrics are reduced.
        if any_rank and self._remote and not (self.is_alone and is_record(message)):
            self._remote.put(message)

    def send_new_secrets(self) -> None:
        """Tells rank 0 of the secrets that this process has learnt since the last call."""
        secrets = self._secrets.take()
        if secrets:
            for channel in self.channels:
                channel.outbox.put(Secrets(secrets))

    def write_card(self, beacon: Beacon | None, folder: Path | None) -> None:
        """Writes this rank's card, if there is a store for it. On rank 0, `folder` is the run's."""
        cards = self.cards
        if cards is None or cards.is_written:
            return
        join = self.channel.join
        if not self.has_run:
            cards.write(encode([join, beacon] if beacon else [join]))
        elif beacon and folder:
            cards.write(encode(WatchdogRequest(os.fsencode(folder), join.host, beacon)))
        else:
            cards.write(b"")
        self._store_loop.wake()

    def flush_soon(self) -> None:
        """Has the next `notify` wake the coordinator or the sender at once, since somebody waits."""
        self._wants_flush = True

    def notify(self) -> None:
        """Tells the coordinator and the sender that their outboxes may have news. It ends each tick."""
        flush = self._wants_flush
        self._wants_flush = False
        if self._local_link:
            self._tell_world_size()  # A group may have formed during this tick.
            self._local_link.coordinator.notify(flush=flush)
        if self._remote_link:
            self._remote_link.notify(flush=flush)

    def update(self) -> list[tuple[int, Poll | EvidenceRequest]]:
        """Looks for the process group, connects, and takes in rank 0's answers. It begins each tick.

        Returns the new requests that the worker must answer, with their numbers.
        """
        first_result_at = self._first_result_at
        self._placement.update(first_result_at)
        if self._needs_no_run:
            return []
        self._choose_link()
        self._tell_world_size()
        source = self._placement.store_source()
        if source is not None:
            self._store_loop.move_to(source)
        if self._is_replaced and self.coordinator:
            self.coordinator.hand_over_if_unused()

        for_worker: list[tuple[int, Poll | EvidenceRequest]] = []
        links = [link for link in (self._remote_link, self._local_link) if link]
        for link in links:
            for number, request in link.update():
                if isinstance(request, Welcome | NextSteps | LookUpAnswer):
                    link.channel.take_answer(request)
                else:
                    for_worker.append((number, request))

        has_lost_rank_zero = self._placement.group and self.rank_zero is RankZero.GONE
        if first_result_at and (has_lost_rank_zero or time.time() - first_result_at > timeouts.WORKER_GROUP):
            self.warn_if_not_reduced()
        return for_worker

    def stop_waiting_for_group(self, *, has_failed: bool) -> None:
        """Decides now, at the shutdown, whether a process without a group keeps a run of its own."""
        placement = self._placement
        placement.update(self._first_result_at)
        if placement.rank is None and self._needs_run_only_if_used and not self.is_used:
            self._needs_no_run = True
            return
        placement.stop_waiting_for_group()
        if has_failed and placement.rank and placement.has_store_without_group and not self.is_alone:
            # For all we know, the rank was on its way into its group. The job's run gets its error.
            self._give_up_local_run()
        self._choose_link(is_last_chance=True)

    def finish(self) -> None:
        """Ends each channel with `Finished`. After that, only a cause or a warning is still put."""
        channels = self.channels
        self.has_finished = True
        for channel in channels:
            channel.finish(is_awaited=channel is self.channel and self.rank_zero.is_reachable)

    def close(self, timeout: float) -> None:
        """Says goodbye to rank 0, for which it waits up to `timeout` seconds, and leaves the store."""
        if self._remote_link:
            self._remote_link.say_goodbye(timeout)
        self._store_loop.stop()

    def warn_if_rank_zero(self, text: str) -> None:
        """Warns now if this process has the run, or else once it turns out to."""
        if self.has_run:
            self._session.warn(text)
        elif self._local:
            self._warnings_for_rank_zero.append(text)

    def warn_if_not_reduced(self) -> None:
        """Warns, with the reason, if this rank's values do not meet those of the other ranks."""
        link = self._link
        has_nothing_to_reduce = self._settings.defer and self._session.intake.first_logged is None
        if link and not has_nothing_to_reduce:
            reason = link.why_not_reduced()
            if reason:
                self._session.warn(reason, "not reduced")

    @property
    def _link(self) -> _LocalLink | _RemoteLink | None:
        return self._local_link if self.has_run else self._remote_link

    @property
    def _first_result_at(self) -> float | None:
        return self._session.intake.first_logged or self._first_record_at

    @property
    def _world_size(self) -> int | None:
        """How many ranks log into the local run. It is None until that is known."""
        if self._placement.rank == 0:
            return self._placement.world_size
        return 1 if self.is_alone else None

    def _tell_world_size(self) -> None:
        if self._local_link:
            self._local_link.coordinator.world_size = self._world_size

    def _choose_link(self, *, may_raise: bool = False, is_last_chance: bool = False) -> None:
        """Acts on what is known of the rank by now, as the module's docstring describes.

        With `may_raise`, a run that cannot be written is an error, and otherwise a warning.
        """
        placement = self._placement
        # Given a store, the remote link carries a rank's output and its error even before there is a group.
        if placement.rank and self._remote and not self._remote_link:
            self._remote_link = _RemoteLink(self._session, self._remote, self._store_loop)

        if placement.rank and placement.group and self._remote:
            self._give_up_local_run()
            self._remote.open()
        elif self.has_run or not self._local:
            return
        elif placement.rank == 0:
            self._remote = None
            self._keep_local_run(self._local, may_raise=may_raise)
        elif placement.rank and self._cannot_wait_for_group(self._local, is_last_chance=is_last_chance):
            self.is_alone = True
            self._keep_local_run(self._local, may_raise=False)
            self._session.warn(
                f"rank {placement.rank} has joined no process group, so what it logs is a run of its own",
                "not reduced",
            )
        elif not self._local_link and self._has_had_results_for(timeouts.WORKER_PENDING_RUN):
            self._start_coordinator(self._local, waits_for_group=True)  # A kill must not lose the results.

    def _cannot_wait_for_group(self, local: Channel, *, is_last_chance: bool) -> bool:
        """Returns whether a rank without a group has something to keep, and can wait no longer."""
        has_left_first_run = local.starts > 1
        if is_last_chance or has_left_first_run:
            has_named_run = local.starts > 0 and not self._is_replaced
            return self._first_result_at is not None or has_named_run
        return self._has_had_results_for(timeouts.WORKER_GROUP)

    def _has_had_results_for(self, seconds: float) -> bool:
        first_result_at = self._first_result_at
        return first_result_at is not None and time.time() - first_result_at > seconds

    def _start_coordinator(self, local: Channel, *, waits_for_group: bool, may_raise: bool = False) -> None:
        coordinator = Coordinator(
            self._planner,
            local.outbox,
            self._session.names,
            self._session.warn,
            world_size=self._world_size,
            is_deferred=self._settings.defer,
            waits_for_group=waits_for_group,
            diagnose=self._settings.diagnose,
            wake_worker=self._session.intake.wake,
            taken_over=self._taken_over,
        )
        if may_raise:
            coordinator.open()
        self._local_link = _LocalLink(self._placement, local, coordinator, self._store_loop)
        coordinator.start()

    def _keep_local_run(self, local: Channel, *, may_raise: bool) -> None:
        if self._local_link:
            self._tell_world_size()
            self._local_link.coordinator.stop_waiting_for_group()
        else:
            self._start_coordinator(local, waits_for_group=False, may_raise=may_raise)
        self._channel = local
        self.has_run = True
        while self._warnings_for_rank_zero:
            self._session.warn(self._warnings_for_rank_zero.pop(0))

    def _give_up_local_run(self) -> None:
        """Removes a pending local run. One that was kept, and so is on its backends, is finished instead."""
        link = self._local_link
        self._channel = self._remote
        self._local = None
        self._local_link = None
        if link and self.has_run:
            link.coordinator.limit_shutdown(self._settings.finish_timeout, self._settings.finish_timeout)
            link.channel.finish()
            link.coordinator.notify(flush=True)
        elif link:
            link.coordinator.discard()
        self.has_run = False
        self.is_alone = False

    def _warn_unless_alone(self, text: str, topic: str) -> None:
        """Passes on the remote channel's warnings, unless the local run has what that channel drops."""
        if not self.is_alone:
            self._session.warn(text, topic)


class _LocalLink:
    """Joins the local channel to the coordinator in this process, and that coordinator to the store."""

    leads_node = True

    def __init__(
        self, placement: Placement, channel: Channel, coordinator: Coordinator, store_loop: StoreLoop
    ) -> None:
        self.channel = channel
        self.coordinator = coordinator
        self._placement = placement
        self._store_loop = store_loop
        self.cards: Cards | None = None
        """It is None until the coordinator is connected to the store."""
        self._requests_taken = 0

    @property
    def rank_zero(self) -> RankZero:
        return RankZero.GONE if self.coordinator.has_ended else RankZero.LOCAL

    def update(self) -> list[tuple[int, Request]]:
        """Connects the coordinator once there is a store. Returns its new requests, with their numbers."""
        # They are read first, so that the coordinator is connected by the time the worker gets a `Welcome`.
        requests = self.coordinator.requests[self._requests_taken :]
        if self.cards:
            self._store_loop.supervise()
        elif self._placement.rank == 0 and self.coordinator.runs is not None:
            source = self._placement.store_source()
            if source is not None:
                self.coordinator.world_size = self._placement.world_size
                self.cards = self.coordinator.connect(
                    self._store_loop, source, self._placement.world_size or 1
                )
        numbered = list(enumerate(requests, self._requests_taken + 1))
        self._requests_taken += len(requests)
        return numbered

    def why_not_reduced(self) -> str | None:
        placement = self._placement
        if placement.group and placement.wrongly_assumed_rank_zero:
            return (
                f"this process is rank {placement.group.rank}, but nothing said so when its tracker was "
                "made, and it has a run of its own: pass rank=, or call make_tracker after init_process_group"
            )
        if placement.rank == 0 and placement.expects_others and not placement.group:
            return "there are several ranks but no process group: rank 0's values are not reduced"
        if self._store_loop.server_has_ended:
            return f"lost the other ranks, so values are not reduced for now: {self._store_loop.error}"
        return None


class _RemoteLink:
    """Joins the remote channel to rank 0, by a sender that it starts once there is a store."""

    def __init__(self, session: Session, channel: Channel, store_loop: StoreLoop) -> None:
        self.channel = channel
        self._session = session
        self._store_loop = store_loop
        self._sender: Sender | None = None
        self._rank_zeros_process: ProcessId | None = None

    @property
    def rank_zero_has_died(self) -> bool:
        return self._rank_zeros_process is not None and is_alive(self._rank_zeros_process) is False

    @property
    def leads_node(self) -> bool:
        return self._sender is not None and self._sender.leads_node

    @property
    def cards(self) -> Cards | None:
        return self._sender.cards if self._sender else None

    @property
    def rank_zero(self) -> RankZero:
        sender = self._sender
        if not (sender and self._store_loop.is_running):
            return RankZero.GONE
        if sender.has_joined:
            return RankZero.CONNECTED
        has_card = sender.cards.of_rank_zero is not None
        has_met = has_card or _rank_zero_has_answered or self._session.all_reduce.run_id is not None
        is_expected = sender.has_seen_open_board or (has_met and not sender.board_is_closed)
        return RankZero.EXPECTED if is_expected or not self._store_loop.is_healthy else RankZero.UNSEEN

    def update(self) -> list[tuple[int, Request]]:
        """Starts the sender once there is a store. Returns rank 0's new requests, with their numbers."""
        global _rank_zero_has_answered
        if self._sender is None:
            placement = self._session.placement
            source = placement.store_source()
            if source is None:
                return []
            sender = Sender(placement.rank or 0, placement.world_size or 1, node_name(), self.channel.outbox)
            sender.start(self._store_loop, source, self._session.intake.wake)
            self._sender = sender
        self._store_loop.supervise()
        _rank_zero_has_answered |= self._sender.has_joined
        requests = self._sender.take_requests()
        for _, request in requests:
            if isinstance(request, WatchdogRequest):
                self._rank_zeros_process = request.beacon.process
        return requests

    def notify(self, *, flush: bool) -> None:
        if self._sender:
            self._sender.notify(flush=flush)

    def say_goodbye(self, timeout: float) -> None:
        if self._sender:
            self._sender.close(timeout)

    def why_not_reduced(self) -> str | None:
        placement = self._session.placement
        is_connected = placement.group and self.rank_zero is RankZero.CONNECTED
        if is_connected or not self.channel.has_unconfirmed_values:
            return None
        if not placement.group:
            reason = "there is no process group"
        elif self._store_loop.error:
            reason = self._store_loop.error
        elif self._sender and self._sender.has_joined:
            reason = "rank 0 has finished or does not answer"
        else:
            reason = "rank 0 has no such tracker open"
        return f"nobody collects the values of rank {placement.rank}: {reason}"
