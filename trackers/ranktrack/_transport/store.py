"""What is known of the process groups, without importing torch when nobody else has."""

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

from ranktrack._runtime.threads import Loop, wait_until
from ranktrack._runtime.warnings import Warnings

Store = Any  # torch.distributed.Store, whose stubs lack half of its methods


@dataclass(frozen=True)
class ProcessGroup:
    rank: int
    size: int
    store: Store
    """Holding it keeps the server alive on rank 0 after `destroy_process_group`."""


def default_group() -> ProcessGroup | None:
    dist: Any = sys.modules.get("torch.distributed")
    try:
        if dist is not None and dist.is_initialized():
            return ProcessGroup(dist.get_rank(), dist.get_world_size(), default_store(dist))
    except (AttributeError, KeyError, ValueError, RuntimeError):
        pass  # another thread is importing torch, or destroying the group
    return None


def default_store(dist: Any) -> Store:
    """Private to torch, which has no public way to the store."""
    return dist.distributed_c10d._get_default_store()


# MERGED from connection: A connection to the store that is replaced when it breaks or goes silent.


Address = tuple[str, int]
StoreSource = Store | Address
"""A store to clone, or where its server listens."""

SILENCE = 10.0
"""A call that takes this long is given up. It doubles while that keeps happening."""
_SLOW_CALL = 2.0
_PART_BYTES = 2 << 20  # a `set` of 8 MiB kills the connection
_FIRST_RETRY = 0.02
_LAST_RETRY = 1.0


class _Abandoned(Exception):
    """Ends a thread whose call came back after another thread had taken its place."""


class _Client:
    """A store for one thread. It is our own, since a blocking call holds up all who share one."""

    def __init__(self, source: StoreSource, prefix: str, *, probe: bool) -> None:
        self._source = source
        self._prefix = prefix
        self._probe = probe
        self._store: Store = None
        self._calls: dict[str, float] = {}  # when the call in progress began; a dict, since `pop` is atomic

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._calls["began"] = time.monotonic()
            try:
                self._store = self._store or _connect(self._source, self._prefix, probe=self._probe)
                return getattr(self._store, method)(*arguments)
            except (RuntimeError, OSError):
                self._store = None
                self._probe = True
                raise
            finally:
                if self._calls.pop("began", None) is None:
                    raise _Abandoned

        return call

    @property
    def waited(self) -> float:
        """How long the call in progress has taken so far."""
        return time.monotonic() - self._calls.get("began", math.inf)

    def abandon_after(self, seconds: float) -> bool:
        """Returns whether a call had taken that long. Only one of the two threads can pop its entry."""
        return self.waited > seconds and self._calls.pop("began", None) is not None


class StoreLoop:
    """A `Loop` whose turns get a store. A turn that is cut short by a broken connection must be repeatable.

    Nothing bounds a call to a frozen server, or over a link that has lost the reply. So whoever waits
    for the loop calls `supervise`, which leaves such a thread behind and starts another.
    """

    def __init__(self, name: str, prefix: str, warn: Warnings) -> None:
        self.breaks = 0
        """How many connections were lost. A write just before that may never have arrived."""
        self.error: str | None = None
        """Why the last turn failed, if it did."""
        self.server_has_ended = False
        """Whether nobody listens any more, as opposed to a link that is down."""
        self._name = name
        self._prefix = prefix
        self._warn = warn
        self._work: tuple[StoreSource, Callable[[Store], float | None]] | None = None
        self._finished: object = None
        self._client: _Client | None = None
        self._retry_after = _FIRST_RETRY
        self._silence = SILENCE
        self._is_stopped = False
        self._supervising = threading.Lock()
        self._started = time.monotonic()
        self._loop = Loop(name, self._turn, warn)

    @property
    def is_running(self) -> bool:
        """Whether the last `run` may still succeed. A broken link may come back, an ended server not."""
        return (
            self._work is not None
            and self._work is not self._finished
            and self.has_thread
            and not self.server_has_ended
        )

    @property
    def is_healthy(self) -> bool:
        """Whether the store answers, so that silence means that the other end has nothing to say."""
        client = self._client
        return self.is_running and not self.error and not (client and client.waited > _SLOW_CALL)

    @property
    def has_thread(self) -> bool:
        return self._loop.has_thread

    def start_thread(self) -> None:
        """It waits for `run`. Starting it early matters because Python 3.12 starts none at exit."""
        self._started = time.monotonic()
        self._loop.start()

    def run(self, source: StoreSource, turn: Callable[[Store], float | None]) -> None:
        """`turn` returns the seconds until the next one, or None after the last."""
        self._work = (source, turn)
        self.server_has_ended = False
        self._loop.wake()

    def wake(self) -> None:
        self._loop.wake()

    def run_tick_if_no_thread(self) -> None:
        self._loop.run_tick_if_no_thread()

    def stop(self, *, wait: float) -> None:
        """End the thread and the connection, and let go of the source."""
        self._is_stopped = True
        self._work = None
        self._finished = None
        self._loop.wake()
        wait_until(lambda: not self.has_thread, wait)

    def supervise(self, *, at_once: bool = False) -> None:
        """With `at_once`, the call in progress is given up however short it has been."""
        if self._is_stopped or not self._supervising.acquire(blocking=False):
            return
        try:
            if self._client and self._client.abandon_after(0 if at_once else self._silence):
                self._note_break("the store does not answer")
                self._client, self._silence = None, 2 * self._silence
                successor = Loop(self._name, self._turn, self._warn)
                successor.start()  # first, or another thread could find none running and give up
                self._loop = successor
            elif not self.has_thread and time.monotonic() - self._started > _LAST_RETRY:
                self.start_thread()
        finally:
            self._supervising.release()

    def _turn(self) -> float | None:
        work = self._work
        if self._is_stopped:
            self._client = None
            return None
        if work is None or work is self._finished:
            return 60
        source, turn = work
        self._client = self._client or _Client(source, self._prefix, probe=self.breaks > 0)
        try:
            pause = turn(self._client)
        except _Abandoned:
            return None
        except (RuntimeError, OSError) as error:
            self._note_break(str(error).partition("\n")[0])
            self.server_has_ended = (
                isinstance(error, ConnectionRefusedError) and self._retry_after >= _LAST_RETRY
            )
            self._retry_after = min(3 * self._retry_after, _LAST_RETRY)
            return self._retry_after
        self.error = None
        self.server_has_ended = False
        self._retry_after = _FIRST_RETRY
        self._silence = SILENCE
        if pause is None:
            self._finished = work
        return pause or 0

    def _note_break(self, error: str) -> None:
        self.breaks += 1
        self.error = error


def set_large(store: Store, key: str, value: bytes) -> None:
    starts = range(0, len(value), _PART_BYTES)
    for index, start in enumerate(starts):
        store.set(f"{key}/{index}", value[start : start + _PART_BYTES])
    store.set(key, str(len(starts)))


def get_large(store: Store, key: str) -> bytes:
    return b"".join(store.get(f"{key}/{index}") for index in range(int(store.get(key))))


def server_address(source: StoreSource) -> Address | None:
    """None for a store that is not torch's TCP server, such as a file."""
    if isinstance(source, tuple):
        return source
    dist = sys.modules["torch.distributed"]  # a store exists, so it has been imported
    while isinstance(source, dist.PrefixStore):
        source = source.underlying_store
    return (source.host, source.port) if isinstance(source, dist.TCPStore) else None


def _connect(source: StoreSource, prefix: str, *, probe: bool) -> Store:
    import torch  # first: this waits if the main thread is still importing it

    dist: Any = torch.distributed
    address = server_address(source)
    if probe and address:  # torch would try for minutes, and print each failure
        socket.create_connection(address, timeout=2).close()
    clone = getattr(source, "clone", None)
    if clone:
        return dist.PrefixStore(prefix, clone())
    # torch 2.6 cannot clone. A new connection lacks the group's prefix, which is the same on every rank.
    if address:
        source = dist.TCPStore(*address, is_master=False, timeout=timedelta(minutes=5))
    return dist.PrefixStore(prefix, source)
