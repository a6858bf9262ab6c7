"""Torch's key-value store: finding it, and calling it from a thread that cannot hang the job.

`default_group` finds the store of the default process group. `StoreLoop` runs a sender, a receiver or the
agreement of `all_reduce` against it, on a connection that is replaced when it breaks or goes silent.
Nothing here imports torch before the program has.
"""

from __future__ import annotations

import math
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import Loop, wait_until
from ranktrack._runtime.warnings import Warnings

Store = Any
"""It stands for `torch.distributed.Store`, whose stubs lack half of its methods."""
Address = tuple[str, int]
StoreSource = Store | Address
"""A connection is made from a store that can be cloned, or from the address at which its server listens."""
StoreTick = Callable[[Store], float | None]
"""It visits the store once, and returns the seconds until the next visit, or None after the last."""

_PART_BYTES = 2 << 20  # A `set` of 8 MiB kills the connection.
_IDLE_SLEEP = 60.0  # A loop without work sleeps for these seconds, unless it is woken.
_RETRY_GROWTH = 3
_TORCH_DEFAULT_TIMEOUT = timedelta(minutes=5)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's part in a process group."""

    rank: int
    size: int
    store: Store
    """Holding it keeps the server alive on rank 0 after `destroy_process_group`."""


def default_group() -> ProcessGroup | None:
    """Returns torch's default process group, if there is one now. Any thread may ask."""
    dist: Any = sys.modules.get("torch.distributed")
    try:
        if dist is not None and dist.is_initialized():
            return ProcessGroup(dist.get_rank(), dist.get_world_size(), default_store(dist))
    except (AttributeError, KeyError, ValueError, RuntimeError):
        pass  # Another thread is importing torch, or destroying the group.
    return None


def default_store(dist: Any) -> Store:
    """Returns the default group's store. Torch has only a private function for that."""
    return dist.distributed_c10d._get_default_store()


class StoreLoop:
    """A `Loop` whose ticks get a store. A tick that a broken connection cuts short must be safe to repeat.

    It owns one thread and that thread's connection. Nothing bounds a call to a frozen server, or over a link
    that has lost the reply. So whoever depends on the loop calls `supervise` now and then, which leaves such
    a thread behind and starts another. Any thread may read the properties.
    """

    def __init__(self, name: str, prefix: str, warn: Warnings) -> None:
        """`name` is the thread's, and `prefix` goes before every key."""
        self.breaks = 0
        """This many connections were lost. A write just before a break may never have arrived."""
        self.error: str | None = None
        """It says why the last tick failed, if it did."""
        self.server_has_ended = False
        """Whether nobody listens any more, as opposed to a link that is down."""
        self._name = name
        self._prefix = prefix
        self._warn = warn
        # `run` sets the first of these and the thread the second, so neither can undo the other's change.
        self._work: tuple[StoreSource, StoreTick] | None = None
        self._finished_work: object = None
        self._client: _Client | None = None
        self._retry_after = timeouts.STORE_FIRST_RETRY
        self._longest_call = timeouts.STORE_SILENCE
        self._is_stopped = False
        self._supervising = threading.Lock()
        self._started_at = time.monotonic()
        self._loop = Loop(name, self._tick, warn)

    @property
    def is_running(self) -> bool:
        """Whether the last `run` may still succeed. A broken link may come back, but an ended server not."""
        return (
            self._work is not None
            and self._work is not self._finished_work
            and self.has_thread
            and not self.server_has_ended
        )

    @property
    def is_healthy(self) -> bool:
        """Whether the store answers, so that silence means that the other end has sent nothing."""
        client = self._client
        is_slow = client is not None and client.call_seconds > timeouts.STORE_SLOW_CALL
        return self.is_running and not self.error and not is_slow

    @property
    def has_thread(self) -> bool:
        return self._loop.has_thread

    def start_thread(self) -> None:
        """Starts the thread, which idles until `run`. Do so early, since Python 3.12 starts none at exit."""
        self._started_at = time.monotonic()
        self._loop.start()

    def run(self, source: StoreSource, tick: StoreTick) -> None:
        """Has the thread call `tick` until that returns None, in place of any earlier work."""
        self._work = (source, tick)
        self.server_has_ended = False
        self._loop.wake()

    def move_to(self, source: StoreSource) -> None:
        """Goes on at another address, as when `init_process_group` is tried again on another port."""
        work = self._work
        if work and work is not self._finished_work and isinstance(work[0], tuple) and work[0] != source:
            self.run(source, work[1])

    def wake(self) -> None:
        self._loop.wake()

    def run_tick_if_no_thread(self) -> None:
        self._loop.run_tick_if_no_thread()

    def stop(self) -> None:
        """Ends the thread and its connection, and lets go of the source."""
        self._is_stopped = True
        self._work = None
        self._finished_work = None
        self._loop.wake()
        wait_until(lambda: not self.has_thread, timeouts.STORE_THREAD_STOP)

    def supervise(self, *, at_once: bool = False) -> None:
        """Replaces a thread that is stuck in a call, and tries again to start one that could not be started.

        With `at_once`, the call in progress is abandoned however short it has been.
        """
        if self._is_stopped or not self._supervising.acquire(blocking=False):
            return
        try:
            if self._client and self._client.abandon_after(0 if at_once else self._longest_call):
                self._note_break("the store does not answer")
                self._client = None
                self._longest_call *= 2
                successor = Loop(self._name, self._tick, self._warn)
                successor.start()  # It starts first, or another thread could find none running and give up.
                self._loop = successor
            elif not self.has_thread and time.monotonic() - self._started_at > timeouts.STORE_LAST_RETRY:
                self.start_thread()
        finally:
            self._supervising.release()

    def _tick(self) -> float | None:
        work = self._work
        if self._is_stopped:
            self._client = None
            return None
        if work is None or work is self._finished_work:
            return _IDLE_SLEEP

        source, tick = work
        if self._client and isinstance(self._client.source, tuple) and self._client.source != source:
            self._note_break("the store has moved")
            self._client = None
        self._client = self._client or _Client(source, self._prefix, probe=self.breaks > 0)
        try:
            pause = tick(self._client)
        except _Abandoned:
            return None
        except (RuntimeError, OSError) as error:
            self._note_break(str(error).partition("\n")[0])
            has_retried = self._retry_after >= timeouts.STORE_LAST_RETRY
            self.server_has_ended = has_retried and isinstance(error, ConnectionRefusedError)
            self._retry_after = min(_RETRY_GROWTH * self._retry_after, timeouts.STORE_LAST_RETRY)
            return self._retry_after

        self.error = None
        self.server_has_ended = False
        self._retry_after = timeouts.STORE_FIRST_RETRY
        self._longest_call = timeouts.STORE_SILENCE
        if pause is None:
            self._finished_work = work
        return pause or 0

    def _note_break(self, error: str) -> None:
        self.breaks += 1
        self.error = error


class _Abandoned(Exception):
    """Ends a thread whose call came back after another thread had taken its place."""


class _Client:
    """Stands in for a store on one thread: it connects on demand, and times each call.

    The connection is not the process group's, since a blocking call holds up all who share one.
    """

    def __init__(self, source: StoreSource, prefix: str, *, probe: bool) -> None:
        self.source = source
        self._prefix = prefix
        self._probe = probe
        self._store: Store = None
        # During a call, "began" holds its start. The calling thread and the supervising one both try to pop
        # it, and since `pop` is atomic, exactly one of them decides whether the call counts.
        self._call: dict[str, float] = {}

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._call["began"] = time.monotonic()
            try:
                self._store = self._store or _connect(self.source, self._prefix, probe=self._probe)
                return getattr(self._store, method)(*arguments)
            except (RuntimeError, OSError):
                self._store = None
                self._probe = True
                raise
            finally:
                if self._call.pop("began", None) is None:
                    raise _Abandoned

        return call

    @property
    def call_seconds(self) -> float:
        """How long the call in progress has taken so far. It is negative if there is none."""
        return time.monotonic() - self._call.get("began", math.inf)

    def abandon_after(self, seconds: float) -> bool:
        """Abandons the call in progress if it has taken over `seconds`, and returns whether it did."""
        return self.call_seconds > seconds and self._call.pop("began", None) is not None


def set_large(store: Store, key: str, value: bytes) -> None:
    """Stores a value of any size, in parts that the store accepts."""
    starts = range(0, len(value), _PART_BYTES)
    for index, start in enumerate(starts):
        store.set(f"{key}/{index}", value[start : start + _PART_BYTES])
    store.set(key, str(len(starts)))


def get_large(store: Store, key: str) -> bytes:
    """Reads a value that `set_large` has stored."""
    parts = int(store.get(key))
    return b"".join(store.get(f"{key}/{index}") for index in range(parts))


def server_address(source: StoreSource) -> Address | None:
    """Returns where the store's TCP server listens, or None for another kind of store, such as a file."""
    if isinstance(source, tuple):
        return source
    dist = sys.modules["torch.distributed"]  # A store exists, so this has been imported.
    while isinstance(source, dist.PrefixStore):
        source = source.underlying_store
    return (source.host, source.port) if isinstance(source, dist.TCPStore) else None


def _connect(source: StoreSource, prefix: str, *, probe: bool) -> Store:
    """Opens a connection of our own. With `probe`, it first checks that the server is there."""
    import torch  # This comes first, since it waits if the main thread is still importing torch.

    dist: Any = torch.distributed
    address = server_address(source)
    if probe and address:  # Torch would try for minutes, and print each failure.
        socket.create_connection(address, timeout=timeouts.STORE_CONNECT).close()
    if hasattr(source, "clone"):
        return dist.PrefixStore(prefix, source.clone())
    # Torch 2.6 cannot clone. A new connection lacks the group's prefix, but does so on every rank alike.
    # It is given no world size, so a rendezvous does not count it as a rank.
    if address:
        source = dist.TCPStore(*address, is_master=False, timeout=_TORCH_DEFAULT_TIMEOUT)
    return dist.PrefixStore(prefix, source)
