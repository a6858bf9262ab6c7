"""What torch privately knows of this rank's collectives. Reading it makes no CUDA call, and never blocks.

There are three sources:

- Each backend of a process group counts what it has queued. Only gloo counts sends and receives too.
- The *flight recorder* has a *status* for each backend: the numbers of the operations that were last queued,
  started and completed. NCCL numbers sends apart from collectives, but writes both into these fields. It
  notes starts only while its timing is on, which `CollectiveWatch` sees to.
- The recorder's *entries* describe the latest collectives. Only gloo's are read, since torch asks CUDA about
  each of NCCL's, which could break the capture of a graph.

Collectives that a CUDA graph replays are in none of them, so the replays are counted here. torch is never
imported if the program has not done so.
"""

from __future__ import annotations

import dis
import functools
import math
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from ranktrack._model.evidence import CollectiveCounts, GroupCounts, Members, pack_ranks

_GLOO_RECORDER = "_dump_fr_trace_json"
_NCCL_RECORDER = "_dump_nccl_trace_json"
_LONGEST_SIZES = 200
"""The shapes of a collective's inputs are cut to this many characters, since there may be thousands."""
_MOST_AT_ONCE = 8
"""No group runs this many operations at once. If its status says so, it is mixing two kinds of numbers."""


class Status(msgspec.Struct, frozen=True):
    """The numbers of a backend's operations that were last queued, started and completed, or -1."""

    queued: int = msgspec.field(default=-1, name="last_enqueued_collective")
    started: int = msgspec.field(default=-1, name="last_started_collective")
    completed: int = msgspec.field(default=-1, name="last_completed_collective")


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    collective_seq_id: int
    op_id: int
    profiling_name: str
    input_sizes: list[list[int]]
    retired: bool
    input_dtypes: list[str] = []


class _Dump(msgspec.Struct):
    pg_status: dict[int, Status] = {}
    entries: list[_Entry] = []


_DUMP_DECODER = msgspec.json.Decoder(_Dump, strict=False)  # The recorder writes its numbers as strings.


class _Backend(NamedTuple):
    """One backend of a process group. It holds neither, or the group could not be destroyed."""

    name: str
    members: Members
    device: Any
    """The group has the backend for this device. It is None if the group has no other backend."""
    on_gpu: bool
    number: int
    """The recorder has NCCL's status under this number. Any other backend's number is negative."""

    def of(self, group: Any) -> Any:
        """Returns torch's object that counts for the backend."""
        return group if self.device is None else _unwrapped(group._get_backend(self.device))


class Counters(msgspec.Struct, frozen=True):
    """The state of a rank's collectives over all its groups, at one sample."""

    queued: int = 0
    completed: int = 0
    """These two sums mean only that something has been queued, or completed on the GPU, when they change."""
    has_gpu_group: bool = False
    gpu_is_pending: bool = False
    gpu_is_in_collective: bool | None = False
    """Whether the GPU has started a collective or a send, and not completed it. None means unknown."""
    cpu_is_pending: bool | None = None
    """Whether gloo has a collective under way, or None if that is not known. It may err towards yes."""
    replays: int = 0
    """This many replays of CUDA graphs have been queued."""


class GroupPosition(msgspec.Struct, frozen=True):
    """Where a rank is in one group, at one sample."""

    number: int
    """Ranks that wait in the same collective have the same number. Sends raise it too."""
    is_under_way: bool
    """Whether the rank may be in one of the group's operations. gloo does not say which group's it is in."""


class CollectiveWatch:
    """Follows this rank's process groups, and remembers those that are destroyed. One thread calls it."""

    def __init__(self) -> None:
        self.has_sends = False
        """This turns true once the rank is known to have made sends or receives."""
        self._has_counted_sends = False
        """This turns true once the counters have shown them, and so their group."""
        self._send_calls = _SendFinder()
        self._backends = weakref.WeakKeyDictionary[Any, list[_Backend]]()
        """Each group is described once, since every call into torch takes microseconds."""
        self._nccl: dict[int, _NcclGroup] = {}
        """NCCL's groups, by the number under which the recorder has their status."""
        self._gloo: dict[str, Members] = {}
        self._gloo_queued: dict[str, int] = {}
        self._gloo_statuses: dict[int, Status] = {}
        self._gloo_counts: tuple[object, list[GroupCounts]] = None, []

    def read(self, *, is_working: bool = False) -> Counters:
        """Brings the counters up to date. It is called at every sample.

        A thread that `is_working` waits for nobody. Without a GPU, gloo's statuses then add nothing, and are
        not read.
        """
        gloo_queued = {}
        on_gpus = []
        for group, ranks in _groups().items():
            try:
                backends = self._backends.get(group)
                if backends is None:
                    backends = self._backends[group] = _backends_of(group, ranks)
                for each in backends:
                    if each.on_gpu:
                        on_gpus.append((each, group))
                    else:
                        gloo_queued[each.name] = each.of(group)._get_sequence_number_for_group()
                        self._gloo[each.name] = each.members
            except (AttributeError, TypeError, RuntimeError):
                continue  # The backend has been shut down, or a number stands for a group of other ranks.
        queued = sum(gloo_queued.values())
        if is_working and self._gloo_statuses and not (on_gpus or self._nccl):
            self._gloo_queued = gloo_queued
            return Counters(queued, replays=_replays.count)

        cpu_is_pending = self._read_gloo(gloo_queued)
        nccl = self._read_nccl(on_gpus) if on_gpus or self._nccl else []
        self.has_sends = self.has_sends or self._has_counted_sends or self._send_calls.has_any()
        completed = 0
        starts = set()
        is_pending = False
        for live in nccl:
            # Sends do not show in the counters if their numbers keep step with those of the collectives.
            live.may_hide_sends = self.has_sends and not self._has_counted_sends
            queued += live.queued + live.status.queued
            completed += live.status.completed
            if live.is_pending is not False:
                starts.add(live.has_started)
                is_pending |= bool(live.is_pending)
        return Counters(
            queued=queued,
            completed=completed,
            has_gpu_group=bool(nccl),
            gpu_is_pending=is_pending,
            gpu_is_in_collective=True in starts or (None if None in starts else False),
            cpu_is_pending=cpu_is_pending,
            replays=_replays.count,
        )

    def positions(self) -> dict[str, GroupPosition]:
        """Returns where the rank is in each live group, as of the last `read`."""
        statuses = self._gloo_statuses.values()
        is_under_way = not statuses or any(each.completed < each.queued for each in statuses)
        positions = {
            _shared_name(name, self._gloo[name], on_gpu=False): GroupPosition(queued, is_under_way)
            for name, queued in self._gloo_queued.items()
        }
        for group in self._nccl.values():
            if group.is_live:
                number = group.status.completed
                if group.has_sends:
                    number = max(number, group.status.started, group.queued)
                is_under_way = bool(group.is_pending) and group.has_started is not False
                positions[_shared_name(group.name, group.members, on_gpu=True)] = GroupPosition(
                    number, is_under_way
                )
        return positions

    def sending_groups(self) -> dict[str, int]:
        """Returns the groups that have had sends, each with its count of collectives. On gloo it is slow."""
        sending = {
            _shared_name(group.name, group.members, on_gpu=True): group.queued
            for group in self._nccl.values()
            if group.has_sends
        }
        if self.has_sends and any(self._gloo_queued.values()):
            collectives = {group.name: group.queued for group in self._count_gloo()}
            for name, queued in self._gloo_queued.items():
                if queued > collectives.get(name, 0):
                    sending[_shared_name(name, self._gloo[name], on_gpu=False)] = collectives.get(name, 0)
        return sending

    def counts(self, *, has_left: bool) -> CollectiveCounts:
        """Returns how far the rank has come in each group, as of the last `read`.

        It can hold the GIL for a tenth of a second, but not again while nothing changes.
        """
        state = self._gloo_queued, self._gloo_statuses
        if state != self._gloo_counts[0]:
            self._gloo_counts = state, self._count_gloo()
        # A new default group takes the names of the destroyed ones, and then replaces them here.
        nccl = {group.name: group for group in self._nccl.values()}
        groups = [group.counts() for group in nccl.values() if group.is_live or not group.has_sends]
        return CollectiveCounts(
            groups=(*groups, *self._gloo_counts[1]),
            has_left=has_left or (has_no_group() and bool(self._gloo or self._nccl)),
            uses_graphs=_replays.count > 0,
        )

    def _read_nccl(self, backends: list[tuple[_Backend, Any]]) -> list[_NcclGroup]:
        """Updates all of NCCL's groups, and returns the live ones. Each backend comes with its group."""
        _replays.install()
        statuses = _dump(_NCCL_RECORDER).pg_status
        live = []
        for each, process_group in backends:
            try:
                # The count is read after the status, so that it is never behind that.
                queued = each.of(process_group)._get_sequence_number_for_group()
            except RuntimeError:  # The backend has been shut down.
                continue
            if each.number not in self._nccl:
                self._nccl[each.number] = _NcclGroup(each, process_group)
            group = self._nccl[each.number]
            group.update(queued, statuses.get(each.number, Status()))
            self._has_counted_sends |= group.shows_sends
            live.append(group)
        if len(live) < len(self._nccl):
            for number, group in self._nccl.items():
                if group not in live:
                    group.note_destroyed(statuses.get(number, Status()))
        return live

    def _read_gloo(self, queued: dict[str, int]) -> bool | None:
        """Updates gloo's groups, and returns whether one has a collective under way, if that is recorded."""
        if not self._gloo:
            return None
        self._gloo_statuses = _dump(_GLOO_RECORDER).pg_status
        recorded = 0
        is_pending = False
        for status in self._gloo_statuses.values():
            recorded += status.queued
            is_pending |= status.completed < status.queued
        # What was counted a whole sample ago, and is still not recorded, was a send.
        is_unrecorded = sum(self._gloo_queued.values()) > recorded
        self._has_counted_sends |= is_unrecorded and _has_recorder(_GLOO_RECORDER)
        self._gloo_queued = queued
        return is_pending if self._gloo_statuses else None

    def _count_gloo(self) -> list[GroupCounts]:
        """Describes gloo's groups, the one with the latest collective last. Without a recorder it cannot."""
        if not self._gloo_statuses and (any(self._gloo_queued.values()) or not _has_recorder(_GLOO_RECORDER)):
            return []
        latest: dict[str, _Entry] = {}
        oldest_pending: dict[str, _Entry] = {}
        for entry in _dump(_GLOO_RECORDER, with_entries=True).entries:
            name = entry.process_group[0]
            if name in self._gloo and self._gloo_queued.get(name) != 0:  # Else it is a destroyed namesake's.
                latest.pop(name, None)
                latest[name] = entry
                if not entry.retired:
                    oldest_pending.setdefault(name, entry)

        groups = [GroupCounts(name, members) for name, members in self._gloo.items() if name not in latest]
        for name, entry in latest.items():
            pending = oldest_pending.get(name)
            described = pending or entry
            self._has_counted_sends |= entry.op_id > entry.collective_seq_id
            counts = GroupCounts(
                name,
                self._gloo[name],
                queued=entry.collective_seq_id,
                completed=pending.collective_seq_id - 1 if pending else entry.collective_seq_id,
                is_pending=pending is not None,
                has_started=pending is not None,
                operation=described.profiling_name.partition(":")[2].split(" ")[0],  # As "gloo:all_reduce".
                sizes=str(described.input_sizes)[:_LONGEST_SIZES],
            )
            groups.append(counts)
        return groups


class _NcclGroup:
    """Interprets the counters of one of NCCL's groups. It holds none of torch's objects."""

    def __init__(self, found: _Backend, group: Any) -> None:
        self.name = found.name
        self.members = found.members
        self.queued = 0
        self.status = Status()
        self.shows_sends = False
        self.may_hide_sends = False
        self.is_live = True
        self._queued_when_drained: int | None = None
        self._untimed: int | None = None
        """This many collectives were queued before the timing was turned on. It is None if that is off."""
        # Without timing, a hung GPU looks like one that waits. It costs one more CUDA event a collective.
        if found.number >= 0 and not is_timing_refused():
            backend = found.of(group)
            backend._enable_collectives_timing()
            self._untimed = backend._get_sequence_number_for_group()

    @property
    def has_sends(self) -> bool:
        return self.shows_sends or self.may_hide_sends

    @property
    def is_pending(self) -> bool | None:
        """Returns whether an operation has been queued and has not completed, or None without a recorder."""
        if self.status.queued < 0:
            return None if self.queued else False
        return self.status.queued != self.status.completed  # A send's number may be below a collective's.

    @property
    def has_started(self) -> bool | None:
        """Returns whether the GPU has reached the oldest pending operation, or None if that is not known."""
        completed = max(self.status.completed, 0)
        if self.is_pending is None or self._untimed is None or completed < self._untimed:
            return None
        # `started` only rises, so it follows the sends once those outnumber the collectives.
        has_only_sends = self.queued == self._queued_when_drained and completed > self.queued
        if self.has_sends and not (has_only_sends and self.status.started >= completed):
            return None
        return self.status.started > completed

    def update(self, queued: int, status: Status) -> None:
        self.queued = queued
        self.status = status
        is_above = max(status.queued, status.completed) > queued
        is_below = status.started - min(status.queued, status.completed) > _MOST_AT_ONCE
        self.shows_sends |= is_above or is_below
        if not self.is_pending:
            self._queued_when_drained = queued

    def note_destroyed(self, status: Status) -> None:
        """Takes the last count from the status, which outlives the group."""
        self.is_live = False
        self.queued = max(self.queued, status.queued)
        self.status = Status(status.queued, status.started, completed=status.queued)

    def counts(self) -> GroupCounts:
        is_known = self.is_pending is not None and not self.has_sends
        return GroupCounts(
            self.name,
            self.members,
            on_gpu=True,
            queued=self.queued,
            completed=max(self.status.completed, 0) if is_known else None,
            is_pending=self.is_pending,
            has_started=self.has_started,
            has_sends=self.has_sends,
        )


class _SendFinder:
    """Finds out whether the program makes sends or receives, without wrapping any function of torch's.

    From Python 3.11 on, the interpreter specialises a function's bytecode once that has run a few times.
    """

    def __init__(self) -> None:
        self._bytecodes: dict[str, bytes] = {}

    def has_any(self) -> bool:
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        for name in ("isend", "irecv"):  # All other sends and receives call these.
            code = getattr(getattr(c10d, name, None), "__code__", None)
            bytecode = getattr(code, "_co_code_adaptive", b"")
            if code and bytecode != self._bytecodes.get(name, b""):  # Disassembling takes a millisecond.
                self._bytecodes[name] = bytecode
                instructions = dis.get_instructions(code, adaptive=True)  # type: ignore[call-arg,unused-ignore]
                if any(each.opname == "LOAD_GLOBAL_MODULE" for each in instructions):
                    return True
        return False


class _ReplayCounter:
    """Counts the process's replays of CUDA graphs, of which torch keeps no trace.

    They are the only sign of progress on a rank that logs nothing and has its collectives in a graph.
    """

    def __init__(self) -> None:
        self.count = 0
        self._is_installed = False

    def install(self) -> None:
        """Wraps `CUDAGraph.replay` for good. Call it only once torch has a group for GPUs."""
        graph_class = getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)
        if self._is_installed or graph_class is None:
            return
        self._is_installed = True
        replay = graph_class.replay

        @functools.wraps(replay)
        def counted_replay(*arguments: Any, **keywords: Any) -> Any:
            self.count += 1
            return replay(*arguments, **keywords)

        graph_class.replay = counted_replay


_replays = _ReplayCounter()


def is_timing_refused() -> bool:
    """Returns whether the user has turned NCCL's timing off by torch's own variable."""
    return os.environ.get("TORCH_NCCL_ENABLE_TIMING", "").lower() in ("0", "n", "no", "f", "false")


def has_no_group() -> bool:
    """Returns whether the default process group has yet to be made, or has been destroyed."""
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return not (is_initialized and is_initialized())


def has_pending_collective() -> bool:
    """Returns whether the recorder shows an operation that has not completed. Any thread may ask."""
    if any(each.queued != each.completed for each in _dump(_NCCL_RECORDER).pg_status.values()):
        return True
    # gloo may complete collectives out of order, and then only the entries are right.
    may_have = any(each.completed < each.queued for each in _dump(_GLOO_RECORDER).pg_status.values())
    return may_have and not all(entry.retired for entry in _dump(_GLOO_RECORDER, with_entries=True).entries)


def recorded_operations() -> int:
    """Returns a number that changes when this process queues a collective, in any group that it has had."""
    statuses = [*_dump(_GLOO_RECORDER).pg_status.values(), *_dump(_NCCL_RECORDER).pg_status.values()]
    return sum(max(status.queued, 0) for status in statuses)


def last_gloo_collective() -> tuple[str, str] | None:
    """Returns which collective this rank has last made on gloo, and with what. Any thread may ask."""
    entries = _dump(_GLOO_RECORDER, with_entries=True).entries
    if not entries:
        return None
    last = entries[-1]
    passed = f"{last.input_sizes} of {', '.join(dict.fromkeys(last.input_dtypes))}"
    operation = last.profiling_name.partition(":")[2].split(" ")[0]
    return f"{operation} #{last.collective_seq_id} of group {last.process_group[0]}", passed[:_LONGEST_SIZES]


def queued_in_default_group() -> float:
    """Returns how many collectives the default group has queued, or NaN if it does not count them."""
    try:
        group = sys.modules["torch.distributed.distributed_c10d"]._world._default_pg
        return group._get_sequence_number_for_group()  # type: ignore[no-any-return]
    except (KeyError, AttributeError, RuntimeError):
        return math.nan


def _groups() -> dict[Any, Iterable[int]]:
    """Returns the live process groups, each with its global ranks."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        return dict.copy(c10d._world.pg_group_ranks)  # No other thread can run during the copy.
    except AttributeError:  # torch is not loaded, or another thread is importing it.
        return {}


def _backends_of(group: Any, ranks: Iterable[int]) -> list[_Backend]:
    """Describes a group's backends that count. A group such as "cpu:gloo,cuda:nccl" has two."""
    backends = {group._get_backend(device): device for device in group._device_types}
    found = []
    for outer, device in backends.items():
        backend = _unwrapped(outer)
        try:
            backend._get_sequence_number_for_group()
        except (AttributeError, RuntimeError):
            continue
        # Asking the group itself saves a call, but it answers only for the backends that are torch's own.
        is_only = len(backends) == 1 and group.name() == backend.name() in ("gloo", "nccl")
        on_gpu = backend.name() not in ("gloo", "mpi")
        number = getattr(backend, "uid", -id(group))
        found.append(
            _Backend(group.group_name, pack_ranks(ranks), None if is_only else device, on_gpu, number)
        )
    return found


def _unwrapped(backend: Any) -> Any:
    """Looks inside the wrapper that `TORCH_DISTRIBUTED_DEBUG=DETAIL` puts around a backend."""
    return getattr(backend, "wrapped_pg", backend)


def _shared_name(name: str, members: Members, *, on_gpu: bool) -> str:
    """Names a group's backend. Groups that have no rank in common may have the same name in torch."""
    return f"{name} {members[0][0]} {'gpu' if on_gpu else 'cpu'}"


def _has_recorder(name: str) -> bool:
    return hasattr(sys.modules.get("torch._C._distributed_c10d"), name)


def _dump(recorder: str, *, with_entries: bool = False) -> _Dump:
    """Reads a flight recorder. It holds the GIL for about 10 microseconds, or up to 70 ms with entries."""
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), recorder, None)
    if dump is None:  # torch 2.6 has no recorder for gloo, and its CPU builds have none for NCCL.
        return _Dump()
    return _DUMP_DECODER.decode(dump(includeCollectives=with_entries, onlyActive=False))
