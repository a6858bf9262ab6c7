"""The helper process that descriptors are led through. It passes the output on, and keeps copies of it.

It is run as `python tee.py LINK IS_COPIED WORDS SOURCE:TARGET:STREAM...`. What arrives on the descriptor
SOURCE is written to TARGET. If IS_COPIED is 1, it is also sent on the socket LINK, in frames with the number
STREAM. The last SOURCE has stderr, which is appended to the file WORDS, where the sentinel finds it.

It imports nothing of ranktrack. A thread could not do its job: C code that writes while it holds the GIL
would deadlock with the thread, and the trace of a segfault would die in the pipe.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import socket
import struct
import sys
import termios

FRAME = struct.Struct("<BI")
"""The head of a frame: the stream's number, and how many bytes follow."""
_MAX_BACKLOG = 32 << 20  # Beyond this many unsent bytes the copy loses output, so that the program goes on.
_READ_BYTES = 1 << 16  # One read of this size empties a pipe.
_MAX_LAST_READS = 64  # This bounds the last reads, since a child process may write for ever.
_MAX_WORDS = 1 << 20  # The file of last words is emptied when it has this many bytes.
_RESIZE_INTERVAL = 0.5  # A change of the terminal's size is noticed within this many seconds.
_LAST_SEND_TIMEOUT = 2.0  # The tracker gets this many seconds to take the end of the copy.


def match_size(terminal: int, pty: int) -> None:
    """Give `pty` the window size of `terminal`. It does nothing if either is no terminal."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(pty, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))


def ready(reading: list[int], writing: list[int], timeout: float | None) -> dict[int, int]:
    """Wait for descriptors, and return their events. `select` would refuse numbers from 1,024 on."""
    poll = select.poll()
    for each in {*reading, *writing}:
        poll.register(each, select.POLLIN * (each in reading) | select.POLLOUT * (each in writing))
    return dict(poll.poll(None if timeout is None else 1000 * timeout))


def read(source: int) -> bytes:
    try:
        return os.read(source, _READ_BYTES)
    except OSError:  # A pty reports its end this way.
        return b""


def write(target: int, data: bytes) -> bool:
    """Write all of `data`. It returns False if nobody reads the target any more."""
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            ready([], [target], None)
        except OSError:
            return False
    return True


class _Tee:
    """Owns the pipes, the socket, and the part of the copy that has not been sent."""

    def __init__(self, link: int, is_copied: bool, words: int, forwards: list[list[int]]) -> None:
        self._link: socket.socket | None = socket.socket(fileno=link)
        self._link.setblocking(False)
        self._is_copied = is_copied
        self._words = words
        self._stderr = forwards[-1][0]
        self._forwards = {source: (target, stream) for source, target, stream in forwards}
        self._backlog = bytearray()
        self._has_lost_target = False

    def run(self) -> None:
        """Pass output on until every writer has closed its end. The copy ends when the tracker asks.

        If a target breaks, the tracker takes over, so that the program meets that error itself.
        """
        has_terminal = any(os.isatty(target) for target, _ in self._forwards.values())
        while self._forwards and not self._has_lost_target:
            link = [self._link.fileno()] if self._link else []
            timeout = _RESIZE_INTERVAL if has_terminal else None
            events = ready([*self._forwards, *link], link if self._backlog else [], timeout)
            for source, (target, _) in list(self._forwards.items()):
                if has_terminal:
                    match_size(target, source)
                if source in events:
                    self._forward(source)
            on_link = events.get(link[0], 0) if link else 0
            if on_link & ~select.POLLOUT:  # The tracker has shut its side, to ask for the end.
                self._end_copy()
            elif self._link and on_link:
                with contextlib.suppress(OSError):
                    del self._backlog[: self._link.send(self._backlog)]
        self._end_copy()

    def _forward(self, source: int) -> None:
        target, stream = self._forwards[source]
        data = read(source)
        if not data:
            os.close(source)
            del self._forwards[source]
            return
        if source == self._stderr:
            if os.lseek(self._words, 0, os.SEEK_CUR) > _MAX_WORDS:
                os.ftruncate(self._words, os.lseek(self._words, 0, os.SEEK_SET))
            write(self._words, data)
        self._has_lost_target |= not write(target, data)
        if self._is_copied and self._link and len(self._backlog) < _MAX_BACKLOG:
            self._backlog += FRAME.pack(stream, len(data)) + data

    def _end_copy(self) -> None:
        """Send what is in the pipes now and all the backlog, and close the socket."""
        for _ in range(_MAX_LAST_READS):
            for source in ready(list(self._forwards), [], 0):
                self._forward(source)
        if self._link:
            with contextlib.suppress(OSError), self._link:
                self._link.settimeout(_LAST_SEND_TIMEOUT)
                self._link.sendall(self._backlog)
            self._link = None


if __name__ == "__main__":
    forwards = [[int(part) for part in forward.split(":")] for forward in sys.argv[4:]]
    _Tee(int(sys.argv[1]), sys.argv[2] == "1", int(sys.argv[3]), forwards).run()
