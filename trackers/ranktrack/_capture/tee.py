"""The helper process of native console capture. It passes the output on, and sends the tracker a copy.

It is run as `python tee.py COPY SOURCE:TARGET:STREAM...`, where COPY, SOURCE and TARGET are descriptors.
What arrives on SOURCE is written to TARGET, and sent on the socket COPY in frames with the number STREAM.

It imports nothing of ranktrack. A thread could not do its job: C code that writes while it holds the GIL
would deadlock with the thread, and the trace of a segfault would die in the pipe.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import socket
import struct
import sys
import termios

FRAME = struct.Struct("<BI")
"""The head of a frame: the stream's number, and how many bytes follow."""
_MAX_BACKLOG = 32 << 20  # Beyond this many unsent bytes the copy loses output, so that the program goes on.
_READ_BYTES = 1 << 16  # One read of this size empties a pipe.
_MAX_LAST_READS = 64  # This bounds the last reads, since a child process may write for ever.
_RESIZE_INTERVAL = 0.5  # A change of the terminal's size is noticed within this many seconds.
_LAST_SEND_TIMEOUT = 2.0  # The tracker gets this many seconds to take the end of the copy.


def match_size(terminal: int, pty: int) -> None:
    """Give `pty` the window size of `terminal`. It does nothing if either is no terminal."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(pty, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))


class _Tee:
    """Owns the pipes, the socket, and the part of the copy that has not been sent."""

    def __init__(self, copy: int, forwards: list[list[int]]) -> None:
        self._copy: socket.socket | None = socket.socket(fileno=copy)
        self._copy.setblocking(False)
        self._forwards = {source: (target, stream) for source, target, stream in forwards}
        self._backlog = bytearray()

    def run(self) -> None:
        """Pass output on until every writer has closed its end. The copy ends when the tracker asks."""
        while self._forwards:
            copy = [self._copy.fileno()] if self._copy else []
            readable, writable, _ = select.select(
                [*self._forwards, *copy], copy if self._backlog else [], [], _RESIZE_INTERVAL
            )
            for source, (target, _) in list(self._forwards.items()):
                match_size(target, source)
                if source in readable:
                    self._forward(source)
            if self._copy and writable:
                with contextlib.suppress(OSError):
                    del self._backlog[: self._copy.send(self._backlog)]
            if copy and copy[0] in readable:  # The tracker has shut its side, to ask for the end.
                self._end_copy()
        self._end_copy()

    def _forward(self, source: int) -> None:
        target, stream = self._forwards[source]
        try:
            data = os.read(source, _READ_BYTES)
            rest = data
            while rest:
                select.select([], [target], [])
                with contextlib.suppress(BlockingIOError):
                    rest = rest[os.write(target, rest) :]
        except OSError:  # A pty reports its end this way, or else nobody reads the target any more.
            data = b""
        if not data:
            os.close(source)
            del self._forwards[source]
        elif self._copy and len(self._backlog) < _MAX_BACKLOG:
            self._backlog += FRAME.pack(stream, len(data)) + data

    def _end_copy(self) -> None:
        """Send what is in the pipes now and all the backlog, and close the socket."""
        for _ in range(_MAX_LAST_READS):
            for source in select.select(list(self._forwards), [], [], 0)[0]:
                self._forward(source)
        if self._copy:
            with contextlib.suppress(OSError), self._copy:
                self._copy.settimeout(_LAST_SEND_TIMEOUT)
                self._copy.sendall(self._backlog)
            self._copy = None


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # The last output of a signalled job must pass through.
    _Tee(int(sys.argv[1]), [[int(part) for part in forward.split(":")] for forward in sys.argv[2:]]).run()
