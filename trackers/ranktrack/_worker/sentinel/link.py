"""The rank's side of its sentinel: starts that process, and tells it what it needs to know.

The orders lie in a file in memory, and a pipe that never blocks is the *bell*, so nothing here waits for the
sentinel. `faulthandler` writes to the bell too, which tells of a crash before any other rank can notice it.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import os
import stat
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from ranktrack._capture import cgroups, detached, streams
from ranktrack._model.entries import CauseEntry
from ranktrack._model.evidence import Beacon
from ranktrack._model.messages import Join, encode
from ranktrack._model.secrets import process_masker
from ranktrack._runtime.threads import users_thread
from ranktrack._worker.sentinel import process
from ranktrack._worker.sentinel.process import Orders, Watch, count_memory_kills
from ranktrack._worker.settings import Settings

_LEEWAY_FOR_OTHERS = 15.0
"""A sentinel waits this much longer than `abort_on` says, since living ranks know better who is at fault."""
_COUNT_INTERVAL = 9.0
_MOST_CAUSES = 4
_MOST_URGENT_SECRETS = 100
"""Each publication costs as much as all secrets so far, so further ones wait for the worker."""

_lock = threading.RLock()
_sentinel: _Sentinel | None = None
_kill_counts: deque[tuple[float, int]] = deque(maxlen=3)
"""These are the latest counts of kills for lack of memory, each after the time at which it was read."""
_python_says_enabled = faulthandler.is_enabled


def has_counted_memory_kill() -> bool:
    """Returns whether the kernel has killed a process of this cgroup for memory in about the last 25 s."""
    sentinel = _sentinel
    return bool(sentinel and _kill_counts and count_memory_kills(sentinel.kill_counter) > _kill_counts[0][1])


class Link:
    """One tracker's part in the sentinel's orders. Any thread may call it, even in a signal handler."""

    def __init__(self, settings: Settings, join: Join, *, has_peers: bool) -> None:
        """Call it on the training thread. Raises `OSError` if the process's sentinel cannot be started."""
        global _sentinel
        threads = users_thread(), threading.main_thread().ident or 0
        self.watch = Watch(0, has_peers, True, b"", 0.0, None, encode(join), (), *threads, None)
        self._stall_limit = settings.abort_on.get("stall")
        self._canary: subprocess.Popen[bytes] | None = None
        with _lock:
            _sentinel = _sentinel or _Sentinel()
            self._sentinel = _sentinel
            self._sentinel.add(self, settings.console, has_peers=has_peers)
        if self._stall_limit is not None:
            # Whatever suspends a whole job, be it by process group, by descent or by cgroup, stops this
            # child too. That is how the sentinel tells a suspension from a rank that is stopped alone.
            self._canary = subprocess.Popen(
                ["/bin/sh", "-c", f"{detached.IGNORE_SIGNALS}; read line"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def update(
        self,
        rank: int,
        folder: bytes,
        attempt: float,
        store: tuple[str, int, str] | None,
        beacon: Beacon | None,
    ) -> None:
        """Passes on what is known by now. There must be a `beacon` only while it is being refreshed."""
        freeze = None
        if beacon and beacon.descriptor is not None and self._canary and self._stall_limit is not None:
            limit = self._stall_limit + _LEEWAY_FOR_OTHERS
            freeze = limit, beacon.descriptor, beacon.observer_thread, self._canary.pid
        with _lock:
            self.watch = self.watch._replace(
                rank=rank, folder=folder, attempt=attempt, store=store, freeze=freeze
            )
            self._sentinel.publish()

    def note_cause(self, cause: CauseEntry) -> None:
        """Hands over a cause that the rank has given, which rank 0 may never get to store."""
        data = encode(cause)
        with _lock:
            if not (cause.handled or data in self.watch.causes):
                self.watch = self.watch._replace(causes=(*self.watch.causes, data)[:_MOST_CAUSES])
                self._sentinel.publish()

    def close(self) -> None:
        with _lock:
            self.watch = self.watch._replace(is_open=False, freeze=None)
            self._sentinel.publish()
            canary = self._canary
            self._canary = None
        self._sentinel.end_relay_if_unused()
        if canary:
            with canary:
                canary.kill()


class _Sentinel:
    """Owns the descriptors that lead to this process's sentinel, and the relay of descriptor 2."""

    def __init__(self) -> None:
        self.kill_counter = ""
        self._pid = os.getpid()
        self._links: list[Link] = []
        self._kills = 0
        self._is_relayed = False
        self._relay: streams.DescriptorCapture | None = None
        self._published: Orders | None = None
        self._path = [str(Path(__file__).parents[3])]
        self._path += [folder for folder in map(str, sys.path) if folder.startswith("/")]
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as passed_on:

            def own(descriptor: int, stack: contextlib.ExitStack) -> int:
                stack.callback(os.close, descriptor)
                return descriptor

            self._orders = own(os.memfd_create("ranktrack-orders"), on_failure)
            # This process keeps the read end too, so that it gets no SIGPIPE if the sentinel is killed.
            self._listener, self._bell = (own(end, on_failure) for end in os.pipe())
            os.set_blocking(self._bell, False)
            self.publish()
            state = own(os.open(f"/proc/{self._pid}/stat", os.O_RDONLY), passed_on)
            pidfd = -1
            with contextlib.suppress(OSError, AttributeError):  # Older kernels and some Pythons have none.
                pidfd = own(os.pidfd_open(self._pid), passed_on)
            stderr = own(os.dup(2), passed_on) if stat.S_ISREG(_mode_of_stderr()) else -1
            descriptors = [state, pidfd, self._orders, self._listener, streams.words_file(), stderr]
            arguments = [self._pid, *descriptors, os.fstat(stderr).st_size if stderr >= 0 else 0]
            detached.start(process.__file__, arguments, [n for n in descriptors if n >= 0])
            on_failure.pop_all()
        _enable_faulthandler(self._bell)
        process_masker.listeners.add(self._publish_secret)

    def add(self, link: Link, console: str, *, has_peers: bool) -> None:
        self._links = [*(each for each in self._links if each.watch.is_open), link]
        self.kill_counter = _find_kill_counter()
        self._kills = count_memory_kills(self.kill_counter)
        _kill_counts.clear()
        # The end of a file can simply be read. A process that is alone at a terminal is left alone too,
        # since a debugger or a pager needs the real one, and its user sees the words.
        mode = _mode_of_stderr()
        needs_relay = mode and not stat.S_ISREG(mode) and (has_peers or not os.isatty(2))
        if console == "python" and needs_relay and not self._relay:
            with contextlib.suppress(OSError):
                self._relay = streams.DescriptorCapture(None)
        self._is_relayed = console == "native" or self._relay is not None
        self.publish()

    def publish(self) -> None:
        """Gives the sentinel the present orders, if they have changed."""
        now = time.monotonic()
        if self.kill_counter and (not _kill_counts or now - _kill_counts[-1][0] > _COUNT_INTERVAL):
            _kill_counts.append((now, count_memory_kills(self.kill_counter)))
        watches = [link.watch for link in self._links]
        secrets = process_masker.known.secrets
        orders = Orders(watches, secrets, self._path, self.kill_counter, self._kills, self._is_relayed)
        if orders != self._published and self._pid == os.getpid():
            self._published = orders
            with contextlib.suppress(OSError):
                orders.write(self._orders)
                os.write(self._bell, b"\0")

    def _publish_secret(self) -> None:
        """Passes on a new secret at once, since the very next line may crash and quote it."""
        if self._published and len(self._published.secrets) < _MOST_URGENT_SECRETS:
            with _lock:
                self.publish()

    def end_relay_if_unused(self) -> None:
        relay = self._relay
        if relay and not any(link.watch.is_open for link in self._links):
            self._relay = None
            relay.close()

    def forget(self) -> None:
        """Lets go in a forked child, whose crash is not the rank's. `faulthandler` keeps its number."""
        process_masker.listeners.discard(self._publish_secret)
        if self._relay:
            self._relay.forget()
            self._relay = None
        with contextlib.suppress(OSError):
            os.close(self._orders)
            os.close(self._listener)
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._bell, inheritable=False)


def _mode_of_stderr() -> int:
    try:
        return os.fstat(2).st_mode
    except OSError:
        return 0


def _find_kill_counter() -> str:
    """Returns the file that counts the kills for memory in the innermost cgroup, or else on the node."""
    for group in reversed(cgroups.groups("memory").values()):
        for name in "memory.events", "memory.oom_control":
            if count_memory_kills(str(group / name)) >= 0:
                return str(group / name)
    return "/proc/vmstat"


def _enable_faulthandler(descriptor: int) -> None:
    """Has a crash dump the stacks, unless the program does so itself. To the program, it still seems off."""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libjvm.so", os.RTLD_NOLOAD)
        return  # Java handles segfaults in its normal work, and would die of the one that is raised again.
    if faulthandler.is_enabled():
        return
    enable = getattr(faulthandler.enable, "__wrapped__", faulthandler.enable)
    enable(descriptor, all_threads=True)

    @functools.wraps(enable)
    def enable_for_program(*args: Any, **kwargs: Any) -> None:
        enable(*args, **kwargs)
        vars(faulthandler).update(enable=enable, is_enabled=_python_says_enabled)

    vars(faulthandler).update(enable=enable_for_program, is_enabled=lambda: False)


def _forget_in_child() -> None:
    global _lock, _sentinel
    _lock = threading.RLock()
    if _sentinel:
        _sentinel.forget()
    _sentinel = None
    streams.words_file.cache_clear()


os.register_at_fork(after_in_child=_forget_in_child)
