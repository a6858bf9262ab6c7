"""Intercepts what the process writes to stdout and stderr. The terminal still gets all of it.

There is a class for each mode of `console`, and `console.py` turns their text into entries:

- `StreamCapture`, for "python", patches the stream objects. It misses C code, subprocesses, `os.write`,
  binary data, and what a later `redirect_stdout` diverts.
- `DescriptorCapture`, for "native", leads descriptors 1 and 2 through the helper process in `tee.py`. It
  misses nothing. The sentinel uses it too, for a rank's last words.
"""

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
import sys
import threading
import tty
from collections.abc import Callable
from typing import Any

from ranktrack._capture import detached, tee
from ranktrack._capture.exits import ipython_shell
from ranktrack._model.entries import Stream
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import start_thread
from ranktrack._runtime.warnings import output

_Publish = Callable[[Stream, str], None]
_NAMES: tuple[Stream, Stream] = "stdout", "stderr"
_FILE_LAYERS = (io.TextIOWrapper, io.BufferedWriter, io.FileIO)
"""The layers of a file, from the top. Each holds back what it is given, until it hands that to the next."""
_DESCRIPTORS: dict[int, Stream] = {1: "stdout", 2: "stderr"}
_RECEIVE_BYTES = 1 << 20  # Large reads let the reader keep up with a flood of output.


class _ThreadState(threading.local):
    writes = 0
    """Counts the writes to any patched stream. If it grows during one, that stream has passed its text on."""


_this_thread = _ThreadState()


class StreamCapture:
    """Patches the stream objects themselves: the interpreter's own, and those that stand in for them.

    Replacing `sys.stdout` would miss `logging` handlers that already hold a stream, and would cost `input`
    and pdb their line editing. A stream that the program builds later writes into a patched buffer: either
    the old one, or one that `open` has made for the same file.

    The program's threads call `publish` as they write. The worker's thread calls the public methods.
    """

    def __init__(self, publish: _Publish) -> None:
        self._publish: _Publish | None = publish
        self._patches: dict[int, _StreamPatch] = {}
        self._patch_current()
        self._opens = {module: _OpenWrapper(module.open, self._patch_opened) for module in (builtins, io)}
        if builtins.open is io.open:
            self._opens[io] = self._opens[builtins]
        for module, ours in self._opens.items():
            vars(module)["open"] = ours
        # IPython sets `write` for the length of each cell, and then puts back what it found.
        self._shell = ipython_shell()
        if self._shell:
            self._shell.events.register("pre_run_cell", self._patch_current)

    def follow_reopened_streams(self) -> None:
        """Patch the top layer of a new standard stream too, so that its lines need not wait for a flush."""
        self._flush_backlogs()
        for key, patch in list(self._patches.items()):
            if patch.is_closed:
                self._patches.pop(key, None)
        for name in _NAMES:
            stream = getattr(sys, name)
            with contextlib.suppress(OSError, ValueError):  # The stream is closed, or has no descriptor.
                is_new = type(stream) is io.TextIOWrapper and id(stream) not in self._patches
                if is_new and _standard_stream(stream):
                    self._patch_file(name, stream, has_backlog=True)

    def close(self) -> None:
        """Publish what the streams still hold, and remove the patches."""
        self.follow_reopened_streams()
        self._flush_backlogs()
        self.forget()

    def forget(self) -> None:
        """Remove the patches without flushing anything, as a forked child must."""
        for patch in reversed(list(self._patches.values())):
            patch.remove()
        self._publish = None
        for module, ours in self._opens.items():
            if module.open is ours:
                vars(module)["open"] = ours.original
        if self._shell:
            self._shell.events.unregister("pre_run_cell", self._patch_current)

    def _flush_backlogs(self) -> None:
        """Flush the newly patched streams that nobody has written to since."""
        for patch in list(self._patches.values()):
            if patch.has_backlog:
                _flush_with_timeout(patch.flush_backlog)

    def _patch_current(self, cell: object = None) -> None:
        """Patch the present standard streams. IPython calls it before each cell, and passes `cell`."""
        for name in _NAMES:
            self._patch_file(name, getattr(sys, f"__{name}__"))
        for name in _NAMES:
            current = getattr(sys, name)
            if cell and isinstance(current, io.StringIO):  # %%capture is hiding this cell's output.
                continue
            # Under a wrapper in a notebook lies the notebook's stream, which earlier handlers hold.
            for held in list(getattr(current, "__dict__", {}).values()):
                if isinstance(held, io.TextIOBase) and not isinstance(held, io.TextIOWrapper | io.StringIO):
                    self._patch(name, held)
            self._patch_file(name, current)

    def _patch_opened(self, file: Any) -> None:
        """Patch a file that has just been opened, if it leads to stdout or stderr.

        Its top layer is left alone, since our reference would keep it from closing when it is dropped.
        """
        with contextlib.suppress(OSError, ValueError):
            name = _standard_stream(file) if type(file) in _FILE_LAYERS and file.writable() else None
            if name:
                self._patch(name, getattr(file, "buffer", None) or getattr(file, "raw", file))

    def _patch_file(self, name: Stream, stream: Any, *, has_backlog: bool = False) -> None:
        """Patch a stream, and also its `buffer` if it is an ordinary text file."""
        if type(stream) is io.TextIOWrapper and type(stream.buffer) in _FILE_LAYERS:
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
            with contextlib.suppress(
                AttributeError, TypeError
            ):  # The stream is None, or takes no attributes.
                self._patches[id(stream)] = _StreamPatch(stream, publish, has_backlog=has_backlog)


def _standard_stream(file: Any) -> Stream | None:
    """Return which standard stream `file` leads to, if either."""
    number = file.fileno()
    is_stdout = os.path.sameopenfile(number, 1)
    is_stderr = os.path.sameopenfile(number, 2)
    if is_stdout and is_stderr:
        return "stderr" if file.name in (2, "/dev/stderr") else "stdout"
    if is_stdout:
        return "stdout"
    return "stderr" if is_stderr else None


class _OpenWrapper:
    """Stands in for `open`, and reports each file that is opened by a descriptor or as a device.

    Nothing else reveals `sys.stdout = open(1, "w")` before its first line. It is an object and not a
    function, so that like the original it does not become a method when a class holds it.
    """

    def __init__(self, original: Callable[..., Any], on_opened: Callable[[Any], None]) -> None:
        functools.update_wrapper(self, original)
        self.__module__ = "io"
        self.original = original
        self._on_opened = on_opened
        # Pickle must still find the original. It is in `_io` too, and says so itself from Python 3.12 on.
        if original.__module__ == "io":
            original.__module__ = "_io"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            file = self.original(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # This hides our frame.
            raise
        name = args[0] if args else kwargs.get("file")
        if isinstance(name, int) or (isinstance(name, str) and name.startswith(("/dev/", "/proc/self/fd/"))):
            self._on_opened(file)
        return file

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "open" if vars(io)["open"] is self else (pkgutil.resolve_name, ("io:open",))


class _StreamPatch:
    """Stands in for one stream's `write` and `flush`.

    Streams wrap each other, as with tees, tqdm, colorama and rich, and only one of them may publish a line.
    That is the innermost, which sees what the terminal will. An ordinary file is known to be innermost. Any
    other stream counts as such once it has taken a whole line without passing it to another patched stream.
    """

    def __init__(self, stream: Any, publish: Callable[[str], None], *, has_backlog: bool) -> None:
        self.has_backlog = has_backlog
        """Whether it may hold text from before the patch, which the layer under it has to publish."""
        self._stream = stream
        self._publish = publish
        self._is_innermost = type(stream) in _FILE_LAYERS
        self._is_binary = type(stream) in (io.BufferedWriter, io.FileIO)
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self._is_removed = False
        self._kept: list[str] = []  # A wrapper may yet pass this text on, with the rest of its line.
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
        except ValueError:  # The buffer has been detached.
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
            # If someone has patched on top of ours, theirs stays, and ours just passes the calls on.
            if vars(self._stream).get(name) is method:
                delattr(self._stream, name)
                if name in self._before:
                    setattr(self._stream, name, self._before[name])

    def _text_of(self, data: Any) -> str:
        """Return the text to publish for an argument of `write`, which is empty if there is none."""
        if not self._is_binary:
            return data if isinstance(data, str) else ""
        if output.is_uncaptured or not isinstance(data, bytes | bytearray | memoryview):
            return ""
        data = bytes(data)
        if b"\0" in data:  # The program is piping out a binary file.
            return ""
        encoding = "utf-8"
        for above in (sys.stdout, sys.stderr):
            if type(above) is io.TextIOWrapper and above.buffer is self._stream:
                encoding = above.encoding
                break
        if encoding not in self._decoders:
            self._decoders[encoding] = codecs.getincrementaldecoder(encoding)("replace")
        return self._decoders[encoding].decode(data)

    def _call(self, original: Callable[[], Any], text: str | None) -> Any:
        """Call the stream's own method, and publish `text` if this is the innermost. A flush has None."""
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
            _this_thread.writes += 1
        if self._is_innermost:
            if text:
                self._publish(text)
            try:
                output.is_uncaptured = True  # The layers below must not publish this text again.
                return original()
            finally:
                output.is_uncaptured = False
        writes = _this_thread.writes
        result = original()
        if _this_thread.writes > writes:  # Another patched stream has got the text.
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


@functools.cache
def words_file() -> int:
    """Return the file in memory to which `tee.py` copies this process's descriptor 2."""
    return os.memfd_create("ranktrack-words")


class DescriptorCapture:
    """Leads descriptors 1 and 2 through a helper process, and so captures C code and subprocesses too.

    It owns a thread that reads the helper's copy of the output and calls `publish`. Without `publish`, only
    `words_file` gets a copy, and descriptor 1 is left alone unless it leads to the same place as 2.

    This process keeps the pipes' read ends too. So if the helper is killed, nothing gets SIGPIPE: the thread
    passes on what is left, and restores the descriptors.
    """

    def __init__(self, publish: _Publish | None) -> None:
        if publish:
            _flush_standard_streams()
        self._publish = publish
        self._is_closing = False
        # Both streams get one pipe if they lead to one place, or the order of their lines would be lost.
        is_shared = os.path.sameopenfile(1, 2)
        numbers = [1, 2] if publish or is_shared else [2]
        self._pipes: dict[int, os.stat_result] = {}  # This says where each descriptor has been led.
        self._forwards: dict[io.FileIO, io.FileIO] = {}
        with contextlib.ExitStack() as stack:
            self._saved = {number: io.FileIO(os.dup(number), "w") for number in numbers}
            self._link, helpers_end = socket.socketpair()
            stack.enter_context(helpers_end)
            arguments: list[object] = [helpers_end.fileno(), int(publish is not None), words_file()]
            inherited = [helpers_end.fileno(), words_file()]
            write_ends = {}
            for number in numbers[:1] if is_shared else numbers:
                read_end, write_ends[number] = _open_pipe(number)
                stack.callback(os.close, write_ends[number])
                saved = self._saved[number]
                self._forwards[io.FileIO(read_end)] = saved
                arguments.append(f"{read_end}:{saved.fileno()}:{number}")
                inherited += [read_end, saved.fileno()]
            detached.start(tee.__file__, arguments, inherited)
            for number in numbers:
                os.dup2(write_ends[1 if is_shared else number], number)
                self._pipes[number] = os.fstat(number)
        self._reader = start_thread("console", self._read)
        if not self._reader.ident:  # Nobody would take over from the helper.
            self._restore()

    def _read(self) -> None:
        """Publish each frame that the helper sends, until it closes the socket."""
        decoders = {number: codecs.getincrementaldecoder("utf-8")("replace") for number in _DESCRIPTORS}
        data = bytearray()
        for received in iter(lambda: self._link.recv(_RECEIVE_BYTES), b""):
            data += received
            while self._publish and len(data) >= tee.FRAME.size:
                number, size = tee.FRAME.unpack_from(data)
                end = tee.FRAME.size + size
                if len(data) < end:
                    break
                self._publish(_DESCRIPTORS[number], decoders[number].decode(data[tee.FRAME.size : end]))
                del data[:end]
        if not self._is_closing:
            self._forward(0)
            self._restore()
            while self._forwards:  # Child processes may still write to the pipes.
                self._forward(None)
        self.forget()

    def _forward(self, timeout: float | None) -> None:
        """Pass on what is in the pipes, in place of the helper."""
        events = tee.ready([source.fileno() for source in self._forwards], [], timeout)
        for source, target in list(self._forwards.items()):
            if source.fileno() in events:
                data = tee.read(source.fileno())
                if not (data and tee.write(target.fileno(), data)):
                    del self._forwards[source]
                    self._restore()
                    source.close()

    def _restore(self) -> None:
        """Restore the descriptors, except one that the program has led elsewhere meanwhile."""
        for number, pipe in self._pipes.items():
            with contextlib.suppress(OSError, ValueError):
                if os.path.samestat(os.fstat(number), pipe):
                    os.dup2(self._saved[number].fileno(), number)

    def close(self) -> None:
        """Restore the descriptors, and wait until what was written before has been passed on and published.

        It does not wait for the pipes to close. DataLoader workers may keep them open, and the helper stays.
        """
        if self._publish:
            _flush_with_timeout(_flush_standard_streams)
        self._restore()
        self._is_closing = True
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)
        if self._reader.ident:
            self._reader.join(timeouts.CONSOLE_LAST_OUTPUT)

    def forget(self) -> None:
        """Close all that leads to the helper, as a forked child must. Its output still goes through that."""
        self._link.close()
        for file in [*self._forwards, *self._saved.values()]:
            file.close()


def _open_pipe(number: int) -> tuple[int, int]:
    """Return the read end and the write end for a descriptor. A terminal gets a pty, so that it stays one."""
    if not os.isatty(number):
        return os.pipe()
    source, sink = os.openpty()
    tty.setraw(sink)
    tee.match_size(number, source)
    return source, sink


def _flush_standard_streams() -> None:
    """Flush Python's streams, and those of the C library."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def _flush_with_timeout(flush: Callable[[], None]) -> None:
    """Flush on another thread. The main thread may have been stopped in a print, with the stream's lock."""
    thread = start_thread("flush", flush)
    if thread.ident:
        thread.join(timeouts.CONSOLE_FLUSH)
    else:  # No thread could be started.
        flush()
