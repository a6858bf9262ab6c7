"""The sentinel's process, which watches one rank from outside.

It is run as `python process.py PID STAT PIDFD ORDERS BELL WORDS STDERR SIZE`. PID is the rank's, and SIZE is
how much its stderr held before. The others are descriptors or -1, as `link.py` makes them.

It begins with the standard library alone, so that a short job pays little for it, and imports `report.py`
once that is needed or the job has lasted.
"""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
import select
import sys
import time
import zlib
from collections import deque
from types import ModuleType
from typing import NamedTuple

_TICK = 2.0
_RECENT_TICKS = 2
"""Output and kills for lack of memory are about a death if they came within this many ticks before it."""
_PREPARE_AFTER = 0.0 if "SLURM_JOB_ID" in os.environ else 4.0
"""`report.py` is imported after these seconds. Slurm kills a sentinel right after its node's last rank."""
_LONGEST_REPORT = 15
_MOST_BYTES = 1 << 18
_EXITING = 0x4 | 0x8 | 0x400
"""These flags of a task say that it exits, waits for a core dump, or has got a fatal signal."""
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8


class Watch(NamedTuple):
    """What the sentinel is to do for one tracker."""

    rank: int
    has_peers: bool
    is_open: bool
    """Once the tracker has finished, a death is no longer its concern."""
    folder: bytes
    """This is empty until the run is known."""
    attempt: float
    store: tuple[str, int, str] | None
    """These are the host, the port and the key at which rank 0 takes a dead rank's cause."""
    join: bytes
    causes: tuple[bytes, ...]
    """The rank itself has given these. They are encoded, as its `Join` is."""
    thread: int
    main_thread: int
    """These are Python's ids of the training thread, and of the thread that every dump has."""
    freeze: tuple[float, int, int, int] | None
    """With `abort_on`: the seconds allowed, the beacon's descriptor, its thread, and the canary's pid."""


class Orders(NamedTuple):
    """All that a rank tells its sentinel."""

    watches: list[Watch]
    secrets: tuple[str, ...]
    path: list[str]
    kill_counter: str
    """This file counts the kills for lack of memory. `kills` is its count when the last tracker was made."""
    kills: int
    is_relayed: bool
    """Whether descriptor 2 leads through `tee.py`, which copies it to WORDS."""

    def write(self, descriptor: int) -> None:
        data = marshal.dumps(([tuple(watch) for watch in self.watches], *self[1:]))
        os.pwrite(descriptor, zlib.compress(data, 0), 0)  # The checksum shows a read that met a write.

    @classmethod
    def read(cls, descriptor: int) -> Orders:
        while True:
            with contextlib.suppress(zlib.error):
                data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
                watches, *rest = marshal.loads(zlib.decompress(data))
                return cls([Watch(*watch) for watch in watches], *rest)
            time.sleep(0.01)


class Death(NamedTuple):
    """What was seen of a rank's end."""

    time: float
    status: int | None
    """This is the status as `wait` gives it, if it could be seen."""
    dump: str
    """This is what `faulthandler` wrote for the sentinel."""
    words: str
    is_out_of_memory: bool


def count_memory_kills(counter: str) -> int:
    """Returns the number after "oom_kill" in a cgroup's file or /proc/vmstat, or -1 if there is none."""
    words = _read(counter).split()
    return int(words[words.index(b"oom_kill") + 1]) if b"oom_kill" in words else -1


def _read(path: str, offset: int = 0, size: int = _MOST_BYTES) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 (It loads slowly.)
        return os.pread(file.fileno(), size, offset)
    return b""


def _fields(stat: bytes) -> list[bytes]:
    """Returns the fields of a process's `stat` from the third on, which is its state."""
    return stat.rpartition(b")")[2].split()


def _is_stopped(pid: int) -> bool:
    return _fields(_read(f"/proc/{pid}/stat"))[:1] == [b"T"]


class _Output:
    """Knows which part of a growing file is recent. It goes by the writer's offset, which costs no I/O."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._marks = deque([size], _RECENT_TICKS)

    def end(self) -> int:
        return os.lseek(self._descriptor, 0, os.SEEK_CUR) if self._descriptor >= 0 else 0

    def mark(self) -> None:
        self._marks.append(self.end() or self._marks[-1])  # An appender's offset is 0 until it writes.

    def recent(self) -> str:
        end = self.end()
        start = self._marks[0] if self._marks[0] <= end else 0  # The file may have been emptied.
        is_cut = end - start >= _MOST_BYTES
        start = max(start, end - _MOST_BYTES)
        text = _read(f"/proc/self/fd/{self._descriptor}", start, end - start).decode(errors="replace")
        return text.partition("\n")[2] if is_cut else text  # Half a secret could not be masked.


class _Sentinel:
    """Owns what is known of the rank, which it renews once a tick and whenever the bell rings."""

    def __init__(
        self, pid: int, stat: int, pidfd: int, orders: int, bell: int, words: int, stderr: int, size: int
    ) -> None:
        self._pid = pid
        self._stat = stat
        self._pidfd = pidfd
        self._orders_file = orders
        self._bell = bell
        self._poll = select.poll()
        self._poll.register(bell, select.POLLIN)
        self._relayed = _Output(words, 0)
        self._stderr = _Output(stderr, size)
        self._orders = Orders.read(orders)
        self._kills = deque([self._orders.kills], _RECENT_TICKS)
        self._dump = b""
        self._dumped_at = 0.0
        self._left: set[tuple[bytes, bytes]] = set()
        self._sign_of_life = b""
        self._frozen_for = 0.0

    def run(self) -> None:
        ticked = time.monotonic()
        prepare_at = ticked + _PREPARE_AFTER
        while True:
            # A dump means that the rank is about to die, and its launcher may then be quick.
            if self._poll.poll(1 if self._dump else 1000 * _TICK):
                self._listen()
            fields = self._state()
            if not fields or int(fields[6]) & _EXITING:
                self._report_death(fields)
                return
            self._leave_own_causes()
            now = time.monotonic()
            if now - ticked >= _TICK:
                self._tick(fields, min(now - ticked, 2 * _TICK))  # The rest was a suspension of this process.
                ticked = now
            if now >= prepare_at:
                prepare_at = float("inf")
                self._report()

    def _listen(self) -> None:
        """Takes in the bell, on which a zero means new orders, and all else is a dump."""
        data = os.read(self._bell, _MOST_BYTES)
        if not data:
            self._poll.unregister(self._bell)
        if data.strip(b"\0"):
            self._dump += data.replace(b"\0", b"")
            self._dumped_at = time.time()
        if b"\0" in data or not data:
            before = self._orders
            self._orders = Orders.read(self._orders_file)
            if self._orders.kill_counter != before.kill_counter:
                self._kills = deque([self._orders.kills], _RECENT_TICKS)

    def _state(self) -> list[bytes]:
        try:
            return _fields(os.pread(self._stat, 4096, 0))
        except OSError:  # The parent has taken the rank's status.
            return []

    def _tick(self, fields: list[bytes], seconds: float) -> None:
        self._relayed.mark()
        self._stderr.mark()
        self._kills.append(count_memory_kills(self._orders.kill_counter))
        if time.time() - self._dumped_at > _RECENT_TICKS * _TICK:  # A handler has saved the rank.
            self._dump = b""
        watch = next((watch for watch in self._orders.watches if watch.freeze), None)
        if not (watch and watch.freeze):
            self._frozen_for = 0
            return
        _, beacon, _, canary = watch.freeze
        sign = _read(f"/proc/{self._pid}/fd/{beacon}", size=8)
        is_suspended = fields[0] == b"t" or _is_stopped(canary) or _is_stopped(int(fields[1]))
        is_frozen = sign and sign == self._sign_of_life and not is_suspended
        self._sign_of_life = sign
        self._frozen_for = self._frozen_for + seconds if is_frozen else 0
        is_stopped = fields[0] == b"T"
        is_stale = self._frozen_for >= _RECENT_TICKS * _TICK
        if is_stale and self._report().should_abort(watch, self._frozen_for, is_stopped=is_stopped):
            cause = self._report().abort(self._pid, watch, self._frozen_for, is_stopped=is_stopped)
            self._orders = self._orders._replace(watches=[watch._replace(causes=(cause,), freeze=None)])
            self._orders.write(self._orders_file)

    def _leave_own_causes(self) -> None:
        """Leaves the errors of a rank other than 0, since rank 0 may be killed before it has stored them."""
        for watch in self._orders.watches:
            for cause in watch.causes:
                if watch.rank and (watch.folder, cause) not in self._left:
                    self._left.add((watch.folder, cause))
                    self._report().leave(watch, cause)

    def _report_death(self, fields: list[bytes]) -> None:
        died_at = time.time()
        words = self._stderr.recent()  # Other ranks may share the file, and are about to complain.
        while self._poll.poll(0):
            self._listen()
        self._leave_own_causes()
        watches = [watch for watch in self._orders.watches if watch.is_open]
        status = self._status(fields)
        if not watches or status == 0:
            return
        if self._orders.is_relayed:
            words = self._await_relayed_words()
        kills = count_memory_kills(self._orders.kill_counter)
        dump = self._dump.decode(errors="replace")
        death = Death(self._dumped_at if dump else died_at, status, dump, words, kills > self._kills[0])
        self._report().report_death(watches, death)

    def _status(self, fields: list[bytes]) -> int | None:
        """Returns the exit status. Once the parent has taken it, only Linux 6.15 and later still have it."""
        fields = self._state() or fields
        if fields and (int(fields[49]) or fields[0] == b"Z"):
            return int(fields[49])
        info = bytearray(_PIDFD_INFO_EXIT.to_bytes(8, sys.byteorder).ljust(64, b"\0"))
        with contextlib.suppress(OSError, ValueError):
            fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, info)
            if int.from_bytes(info[:8], sys.byteorder) & _PIDFD_INFO_EXIT:
                return int.from_bytes(info[60:], sys.byteorder)
        return None

    def _await_relayed_words(self) -> str:
        """Returns the words once no more come. After a dump, it gives the first of them time to arrive."""
        for _ in range(50):
            end = self._relayed.end()
            time.sleep(0.01)
            words = self._relayed.recent()
            if self._relayed.end() == end and (words or b"Aborted" not in self._dump):
                break
        return words

    def _report(self) -> ModuleType:
        # The standard library stays first, since the script's folder may have a `secrets.py`.
        sys.path += [folder for folder in self._orders.path if folder not in sys.path]
        from ranktrack._model.secrets import process_masker
        from ranktrack._worker.sentinel import report

        process_masker.remember(self._orders.secrets)
        return report


if __name__ == "__main__":
    sentinel = _Sentinel(*map(int, sys.argv[1:]))
    try:
        sentinel.run()
    finally:
        import signal

        signal.alarm(_LONGEST_REPORT)  # Python now waits for the reports, and a file system may be frozen.
