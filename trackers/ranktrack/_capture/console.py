"""Copies what the process prints, for each tracker that listens."""

from __future__ import annotations

import itertools
import operator
import threading
import time
from collections import deque
from collections.abc import Iterator

from ranktrack._capture.native import NativeTap
from ranktrack._capture.streams import PythonTap
from ranktrack._model.entries import ConsoleEntry, Stream
from ranktrack._model.screen import Allowance, Screen
from ranktrack._model.text import encodable
from ranktrack._runtime import drain

_ENTRY_CHARACTERS = 64_000
_TAPS: dict[str, type[PythonTap | NativeTap]] = {"python": PythonTap, "native": NativeTap}
_taps: dict[str, PythonTap | NativeTap] = {}
_listeners: dict[str, list[Listener]] = {mode: [] for mode in _TAPS}
_lock = threading.RLock()


class Listener:
    """Owns one tracker's copy of the output. Whoever prints adds to it, and the worker's thread takes."""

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
        if isinstance(tap := _taps.get(self._mode), PythonTap):
            tap.follow_reopened_streams()
        now = time.monotonic()
        for stream, pieces in itertools.groupby(drain(self._written), operator.itemgetter(0)):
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
