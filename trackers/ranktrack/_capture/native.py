"""Captures descriptors 1 and 2, and so C code and subprocesses too."""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import tty
from collections.abc import Callable

from ranktrack._capture import tee
from ranktrack._model.entries import Stream
from ranktrack._runtime import start_thread, wait_until

_STREAMS: dict[int, Stream] = {1: "stdout", 2: "stderr"}


class NativeTap:
    """Owns the helper process that the descriptors lead to, and a thread that publishes its copy."""

    def __init__(self, publish: Callable[[Stream, str], None]) -> None:
        _flush()
        self._saved = {number: os.dup(number) for number in _STREAMS}
        # One channel for both if they lead to one place, or their order would be lost.
        shared = os.path.sameopenfile(1, 2)
        channels = {number: _channel(number) for number in ([1] if shared else _STREAMS)}
        self._copy, theirs = socket.socketpair()
        routes = [(source, self._saved[number], number) for number, (source, _) in channels.items()]
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-I", "-S", tee.__file__, str(theirs.fileno())]
                + [":".join(map(str, route)) for route in routes],
                pass_fds=[theirs.fileno(), *(fd for route in routes for fd in route[:2])],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        for number in _STREAMS:
            os.dup2(channels[1 if shared else number][1], number)
        for ends in channels.values():
            for end in ends:
                os.close(end)
        self._reader = start_thread("console", lambda: self._read(publish))

    def _read(self, publish: Callable[[Stream, str], None]) -> None:
        decoders = {number: codecs.getincrementaldecoder("utf-8")("replace") for number in _STREAMS}
        data = bytearray()
        while more := self._copy.recv(1 << 20):
            data += more
            while len(data) >= tee.FRAME.size:
                number, size = tee.FRAME.unpack_from(data)
                if len(data) < tee.FRAME.size + size:
                    break
                publish(
                    _STREAMS[number], decoders[number].decode(data[tee.FRAME.size : tee.FRAME.size + size])
                )
                del data[: tee.FRAME.size + size]

    def close(self) -> None:
        """Does not wait for EOF: DataLoader workers may keep the pipes open, and the helper then stays."""
        flushing = start_thread("flush", _flush)  # the main thread may have been stopped inside a print
        if flushing.ident:
            flushing.join(1)
        else:
            _flush()
        for number, saved in self._saved.items():
            os.dup2(saved, number)
            os.close(saved)
        with contextlib.suppress(OSError):
            self._copy.shutdown(socket.SHUT_WR)
        self._reader.join(2)
        self._copy.close()
        wait_until(lambda: self._helper.poll() is not None, 0.2)

    def forget(self) -> None:
        """In a forked child, whose output still goes through the helper."""
        self._copy.close()


def _channel(number: int) -> tuple[int, int]:
    """The ends to read and to write; a pty if the program now writes to a terminal."""
    if not os.isatty(number):
        return os.pipe()
    source, sink = os.openpty()
    tty.setraw(sink)
    tee.match_size(number, source)
    return source, sink


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
