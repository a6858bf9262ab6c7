"""Captures what Python code writes to the standard streams, whatever wraps or replaces them."""

from __future__ import annotations

import builtins
import codecs
import contextlib
import ctypes
import functools
import io
import os
import pkgutil
import socket
import subprocess
import sys
import threading
import tty
from collections.abc import Callable
from typing import Any

from ranktrack._capture import tee
from ranktrack._capture.exits import ipython_shell
from ranktrack._model.entries import Stream
from ranktrack._runtime.threads import start_thread, wait_until
from ranktrack._runtime.warnings import output

_Publish = Callable[[Stream, str], None]
_NAMES: tuple[Stream, Stream] = "stdout", "stderr"
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.FileIO)
"""The layers of a file, from the top. Each holds back what it is given, until it hands that to the next."""
_FLUSH_TIME = 1.0


class _Thread(threading.local):
    writes = 0
    """To any patched stream. If it grows during a write, that stream has passed its text on."""


_thread = _Thread()


class StreamCapture:
    """Patches the stream objects themselves: the interpreter's own, and those that stand in for them.

    So `logging` handlers that already hold a stream are caught, as is all that a later wrapper passes
    on, and `input` and pdb keep line editing. A stream that the program builds later writes into a patched
    buffer: either the old one, or one that `open` has made for the same file.

    The user's threads write; a worker's follows and closes.
    """

    def __init__(self, publish: _Publish) -> None:
        self._publish: _Publish | None = publish
        self._patches: dict[int, _Patch] = {}
        self._patch_current()
        self._opens = {module: _Open(module.open, self._patch_opened) for module in (builtins, io)}
        if builtins.open is io.open:
            self._opens[io] = self._opens[builtins]
        for module, ours in self._opens.items():
            vars(module)["open"] = ours
        # IPython sets `write` for the length of each cell, and then puts back what it found.
        self._shell = ipython_shell()
        if self._shell:
            self._shell.events.register("pre_run_cell", self._patch_current)

    def follow_reopened_streams(self) -> None:
        """Patches the top of a new standard stream too, so that its lines need not wait for a flush."""
        self._flush_backlogs()
        for key, patch in list(self._patches.items()):
            if patch.is_closed:
                self._patches.pop(key, None)
        for name in _NAMES:
            stream = getattr(sys, name)
            with contextlib.suppress(OSError, ValueError):  # it is closed, or has no descriptor
                is_new = type(stream) is io.TextIOWrapper and id(stream) not in self._patches
                if is_new and _standard_stream(stream):
                    self._patch_file(name, stream, has_backlog=True)

    def close(self) -> None:
        self.follow_reopened_streams()
        self._flush_backlogs()
        self.forget()

    def forget(self) -> None:
        for patch in reversed(list(self._patches.values())):
            patch.remove()
        self._publish = None
        for module, ours in self._opens.items():
            if module.open is ours:
                vars(module)["open"] = ours.original
        if self._shell:
            self._shell.events.unregister("pre_run_cell", self._patch_current)

    def _flush_backlogs(self) -> None:
        """Of the streams that nobody has written to since. A flush may block, so it gets a thread."""
        for patch in list(self._patches.values()):
            if patch.has_backlog:
                flushing = start_thread("flush", patch.flush_backlog)
                if flushing.ident:
                    flushing.join(_FLUSH_TIME)
                else:
                    patch.flush_backlog()

    def _patch_current(self, cell: object = None) -> None:
        for name in _NAMES:
            self._patch_file(name, getattr(sys, f"__{name}__"))
        for name in _NAMES:
            current = getattr(sys, name)
            if cell and isinstance(current, io.StringIO):  # %%capture keeps this cell's output from view
                continue
            # Under a wrapper in a notebook lies the notebook's stream, which earlier handlers hold.
            for held in list(getattr(current, "__dict__", {}).values()):
                if isinstance(held, io.TextIOBase) and not isinstance(held, io.TextIOWrapper | io.StringIO):
                    self._patch(name, held)
            self._patch_file(name, current)

    def _patch_opened(self, file: Any) -> None:
        """The top layer is left alone, since a reference to it would keep it from closing when dropped."""
        with contextlib.suppress(OSError, ValueError):
            name = _standard_stream(file) if type(file) in _FILES and file.writable() else None
            if name:
                self._patch(name, getattr(file, "buffer", None) or getattr(file, "raw", file))

    def _patch_file(self, name: Stream, stream: Any, *, has_backlog: bool = False) -> None:
        if type(stream) is io.TextIOWrapper and type(stream.buffer) in _FILES:
            self._patch(name, stream.buffer, has_backlog=has_backlog)
        self._patch(name, stream, has_backlog=has_backlog)

    def _patch(self, name: Stream, stream: Any, *, has_backlog: bool = False) -> None:
        def publish(text: str) -> None:
            receiver = self._publish
            if receiver:
                receiver(name, text)

        earlier = self._patches.get(id(stream))
        if self._publish and not (earlier and earlier.is_in_place):
            if earlier:
                earlier.remove()
            with contextlib.suppress(AttributeError, TypeError):  # no stream, or one that takes no attributes
                self._patches[id(stream)] = _Patch(stream, publish, has_backlog=has_backlog)


def _standard_stream(file: Any) -> Stream | None:
    """Which of the two the file leads to, if either."""
    number = file.fileno()
    is_stdout = os.path.sameopenfile(number, 1)
    is_stderr = os.path.sameopenfile(number, 2)
    if is_stdout and is_stderr:
        return "stderr" if file.name in (2, "/dev/stderr") else "stdout"
    return "stdout" if is_stdout else "stderr" if is_stderr else None


class _Open:
    """Stands in for `open`, and tells of each file opened by a descriptor or as a device.

    Nothing else reveals `sys.stdout = open(1, "w")` before its first line. Like the original, and unlike a
    function, it does not become a method when a class holds it.
    """

    def __init__(self, original: Callable[..., Any], on_opened: Callable[[Any], None]) -> None:
        functools.update_wrapper(self, original)
        self.__module__ = "io"
        self.original = original
        self._on_opened = on_opened
        if original.__module__ == "io":  # pickle must still find it, and from Python 3.12 on it says this
            original.__module__ = "_io"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            file = self.original(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # hides this frame
            raise
        name = args[0] if args else kwargs.get("file")
        if isinstance(name, int) or (isinstance(name, str) and name.startswith(("/dev/", "/proc/self/fd/"))):
            self._on_opened(file)
        return file

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "open" if vars(io)["open"] is self else (pkgutil.resolve_name, ("io:open",))


class _Patch:
    """Stands in for one stream's `write` and `flush`.

    Streams wrap each other, and a line must be published by just one. That is the innermost, which sees
    what the terminal will. So a stream publishes only once it has kept a line from the other streams.
    """

    def __init__(self, stream: Any, publish: Callable[[str], None], *, has_backlog: bool) -> None:
        self.has_backlog = has_backlog
        """Whether it may hold text from before the patch, which the layer under it has to publish."""
        self._stream = stream
        self._publish = publish
        self._is_innermost = type(stream) in _FILES
        self._is_binary = type(stream) in (io.BufferedWriter, io.FileIO)
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self._is_removed = False
        self._kept: list[str] = []  # a wrapper may yet pass this on, with the rest of its line
        self._before = dict(vars(stream))
        self._write = stream.write
        self._flush = getattr(stream, "flush", lambda: None)
        self._methods = {"write": self.write, "flush": self.flush}
        for name, method in self._methods.items():
            setattr(stream, name, method)

    @property
    def is_in_place(self) -> bool:
        return vars(self._stream).get("write") is self._methods["write"]

    @property
    def is_closed(self) -> bool:
        try:
            return self._is_binary and self._stream.closed
        except ValueError:  # it has been detached
            return True

    def flush_backlog(self) -> None:
        self.has_backlog = False
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            self._flush()

    def write(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(lambda: self._write(data, *args, **kwargs), self._text_of(data))

    def flush(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(lambda: self._flush(*args, **kwargs), None)

    def remove(self) -> None:
        self._is_removed = True
        self._publish_kept()
        for name, method in self._methods.items():
            if vars(self._stream).get(name) is method:  # else someone has patched on top, and still calls it
                delattr(self._stream, name)
                if name in self._before:
                    setattr(self._stream, name, self._before[name])

    def _text_of(self, data: Any) -> str:
        if not self._is_binary:
            return data if isinstance(data, str) else ""
        if output.is_uncaptured or not isinstance(data, bytes | bytearray | memoryview):
            return ""
        data = bytes(data)
        if b"\0" in data:  # the program pipes out a file
            return ""
        above = (
            s for s in (sys.stdout, sys.stderr) if type(s) is io.TextIOWrapper and s.buffer is self._stream
        )
        encoding = next((stream.encoding for stream in above), "utf-8")
        if encoding not in self._decoders:
            self._decoders[encoding] = codecs.getincrementaldecoder(encoding)("replace")
        return self._decoders[encoding].decode(data)

    def _call(self, original: Callable[[], Any], text: str | None) -> Any:
        """`text` is None for a flush."""
        # A backend instance that prints its records would be fed its own output.
        if (
            self._is_removed
            or output.is_uncaptured
            or threading.current_thread().name == "ranktrack-uploader"
        ):
            return original()
        if self.has_backlog:
            self.flush_backlog()
        if text:
            _thread.writes += 1
        if self._is_innermost:
            if text:
                self._publish(text)
            try:
                output.is_uncaptured = True  # a wrapper that buffers passes on what is published already
                return original()
            finally:
                output.is_uncaptured = False
        writes = _thread.writes
        result = original()
        if _thread.writes > writes:
            self._kept.clear()
            return result
        if text:
            self._kept.append(text)
        if (text is None or "\n" in text) and "".join(self._kept).strip():
            self._is_innermost = True
            self._publish_kept()
        return result

    def _publish_kept(self) -> None:
        kept = self._kept
        self._kept = []
        if kept:
            self._publish("".join(kept))


# MERGED from native: Captures descriptors 1 and 2, and so C code and subprocesses too.


_STREAMS: dict[int, Stream] = {1: "stdout", 2: "stderr"}


class DescriptorCapture:
    """Owns the helper process that the descriptors lead to, and a thread that publishes its copy."""

    def __init__(self, publish: Callable[[Stream, str], None]) -> None:
        _flush_standard_streams()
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
        flushing = start_thread(
            "flush", _flush_standard_streams
        )  # the main thread may have been stopped inside a print
        if flushing.ident:
            flushing.join(1)
        else:
            _flush_standard_streams()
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


def _flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
