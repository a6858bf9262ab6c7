"""The helper process of native capture: `python tee.py COPY SOURCE:TARGET:STREAM...`, all descriptors.

It imports nothing of ranktrack. A thread could not do its job: C code that writes while holding the
GIL would deadlock with it, and a segfault's trace would die in the pipe.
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

FRAME = struct.Struct("<BI")  # the stream's number, and how many bytes follow
_MAX_BACKLOG = 32 << 20


def match_size(terminal: int, pty: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(pty, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))


class _Tee:
    def __init__(self, copy: int, routes: list[list[int]]) -> None:
        self._copy: socket.socket | None = socket.socket(fileno=copy)
        self._copy.setblocking(False)
        self._routes = {source: (target, stream) for source, target, stream in routes}
        self._backlog = bytearray()

    def run(self) -> None:
        """Until every writer has closed its end; the copy stops earlier, when the tracker asks."""
        while self._routes:
            copy = [self._copy.fileno()] if self._copy else []
            readable, writable, _ = select.select(
                [*self._routes, *copy], copy if self._backlog else [], [], 0.5
            )
            for source, (target, _) in list(self._routes.items()):
                match_size(target, source)
                if source in readable:
                    self._forward(source)
            if self._copy and writable:
                with contextlib.suppress(OSError):
                    del self._backlog[: self._copy.send(self._backlog)]
            if copy and copy[0] in readable:
                self._end_copy()
        self._end_copy()

    def _forward(self, source: int) -> None:
        target, stream = self._routes[source]
        try:
            data = rest = os.read(source, 1 << 16)
            while rest:
                select.select([], [target], [])
                with contextlib.suppress(BlockingIOError):
                    rest = rest[os.write(target, rest) :]
        except OSError:  # a pty's way to say EOF, or nobody reads any more
            data = b""
        if not data:
            os.close(source)
            del self._routes[source]
        elif self._copy and len(self._backlog) < _MAX_BACKLOG:
            self._backlog += FRAME.pack(stream, len(data)) + data

    def _end_copy(self) -> None:
        for _ in range(64):  # what is in the pipes now, and no more
            for source in select.select(list(self._routes), [], [], 0)[0]:
                self._forward(source)
        if self._copy:
            with contextlib.suppress(OSError), self._copy:
                self._copy.settimeout(2)
                self._copy.sendall(self._backlog)
            self._copy = None


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # the last words of a signalled job pass through here
    _Tee(int(sys.argv[1]), [[int(part) for part in route.split(":")] for route in sys.argv[2:]]).run()
