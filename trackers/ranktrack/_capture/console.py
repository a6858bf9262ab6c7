"""Copies what the process prints, for each tracker that listens."""

from __future__ import annotations

import contextlib
import itertools
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ranktrack._capture.exits import ipython_shell
from ranktrack._capture.native import NativeTap
from ranktrack._model.entries import ConsoleEntry, Stream
from ranktrack._model.screen import Allowance, Screen
from ranktrack._model.text import encodable

_ENTRY_CHARACTERS = 64_000


class PythonTap:
    """Replaces `write` on the stream objects themselves.

    So `logging` handlers that already hold a stream are caught, and `input` and pdb keep line editing.
    """

    def __init__(self, publish: Callable[[Stream, str], None]) -> None:
        self._publish: Callable[[Stream, str], None] | None = publish
        self._streams: dict[Stream, Any] = {"stderr": sys.stderr, "stdout": sys.stdout}
        self._patches: dict[Stream, tuple[Any, Any]] = {}
        self._writing: set[int] = set()
        self._patch_all()
        # IPython sets `write` for the length of each cell, and then puts back what it found.
        self._shell = ipython_shell()
        if self._shell:
            self._shell.events.register("pre_run_cell", self._patch_all)

    def _patch_all(self, *_: object) -> None:
        for name, stream in self._streams.items():
            with contextlib.suppress(AttributeError, TypeError):  # no stream, or one that takes no attributes
                if name not in self._patches or stream.write is not self._patches[name][0]:
                    self._patch(name, stream, stream.write, vars(stream).get("write"))

    def _patch(self, name: Stream, stream: Any, original: Any, own: Any) -> None:
        def write(text: str) -> Any:
            publish, thread = self._publish, threading.get_ident()
            if not publish or thread in self._writing:  # one stream may write to the other
                return original(text)
            # A backend instance that prints its records would be fed its own output.
            if isinstance(text, str) and threading.current_thread().name != "ranktrack-uploader":
                publish(name, text)
            try:
                self._writing.add(thread)
                return original(text)
            finally:
                self._writing.discard(thread)

        write.uncaptured = getattr(original, "uncaptured", original)  # type: ignore[attr-defined]
        stream.write = write
        self._patches[name] = write, own

    def close(self) -> None:
        self._publish = None
        if self._shell:
            self._shell.events.unregister("pre_run_cell", self._patch_all)
        for name, (write, own) in reversed(self._patches.items()):
            stream: Any = self._streams[name]
            if vars(stream).get("write") is write:  # else someone has patched on top, and still calls it
                del stream.write
                if own:
                    stream.write = own

    forget = close


_TAPS: dict[str, type[PythonTap | NativeTap]] = {"python": PythonTap, "native": NativeTap}
_taps: dict[str, PythonTap | NativeTap] = {}
_listeners: dict[str, list[Listener]] = {mode: [] for mode in _TAPS}
_lock = threading.RLock()


class Listener:
    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._written: deque[tuple[Stream, str]] = deque()
        self._screens: dict[Stream, Screen] = {"stdout": Screen(), "stderr": Screen()}
        self._allowance = Allowance()
        listeners = _listeners[mode]

        def publish(stream: Stream, text: str) -> None:
            for listener in listeners:
                listener._written.append((stream, text))

        with _lock:
            if mode not in _taps:
                _taps[mode] = _TAPS[mode](publish)
            listeners.append(self)

    def close(self) -> None:
        """The last listener restores the streams."""
        if _lock.acquire(timeout=2):
            try:
                if _listeners[self._mode] == [self]:
                    _taps.pop(self._mode).close()
                _listeners[self._mode].remove(self)
            finally:
                _lock.release()

    def take(self, *, everything: bool = False) -> Iterator[ConsoleEntry]:
        now = time.monotonic()
        written = [self._written.popleft() for _ in range(len(self._written))]
        for stream, pieces in itertools.groupby(written, operator.itemgetter(0)):
            self._screens[stream].write("".join(map(operator.itemgetter(1), pieces)), now)
            yield from self._entries(stream, now, everything=False)
        for stream in self._screens:
            yield from self._entries(stream, now, everything=everything)

    def _entries(self, stream: Stream, now: float, *, everything: bool) -> Iterator[ConsoleEntry]:
        lines = self._screens[stream].take(now, everything=everything)
        text = "".join(f"{line}\n" for line in self._allowance.filter(lines, now)) if lines else ""
        start = 0
        while start < len(text):
            end = text.find("\n", start + _ENTRY_CHARACTERS) + 1 or len(text)
            yield ConsoleEntry(stream, encodable(text[start:end]), time.time())
            start = end


def forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    while _taps:
        _taps.popitem()[1].forget()
    for listeners in _listeners.values():
        listeners.clear()
