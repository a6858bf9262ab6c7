"""Copies what the process prints, for each tracker that listens."""

from __future__ import annotations

import itertools
import operator
import re
import threading
import time
from collections import deque
from collections.abc import Iterator

from ranktrack._capture.streams import DescriptorCapture, StreamCapture
from ranktrack._model.entries import ConsoleEntry, Stream
from ranktrack._model.text import encodable, head
from ranktrack._runtime.threads import drain

_ENTRY_CHARACTERS = 64_000
_TAPS: dict[str, type[StreamCapture | DescriptorCapture]] = {
    "python": StreamCapture,
    "native": DescriptorCapture,
}
_taps: dict[str, StreamCapture | DescriptorCapture] = {}
_listeners: dict[str, list[ConsoleListener]] = {mode: [] for mode in _TAPS}
_lock = threading.RLock()


class ConsoleListener:
    """Owns one tracker's copy of the output. Whoever prints adds to it, and the worker's thread takes."""

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._written: deque[tuple[Stream, str]] = deque()
        self._screens: dict[Stream, Screen] = {"stdout": Screen(), "stderr": Screen()}
        self._allowance = ConsoleRateLimit()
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
        tap = _taps.get(self._mode)
        if isinstance(tap, StreamCapture):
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


# MERGED from screen: Turns what was written to a terminal into the lines that would be left on it.


MAX_LINE_LENGTH = 32_000
BURST_CHARACTERS = 16_000_000
CHARACTERS_PER_SECOND = 200_000
_LINE_COST = 20
_MAX_HEIGHT = 100
_REDRAWING = 2.0
_TOKEN = re.compile(r"(\r|\n|\x1b\[[0-?]{0,32}[ -/]?[@-~]|\x1b\][^\x07\x1b]{0,2048}(?:\x07|\x1b\\))")
_UNFINISHED = re.compile(r"\x1b(\[[0-?]{0,32})?\Z")


class Screen:
    """Keeps a progress bar's last state only, be it redrawn with \\r or by moving up. Colours are dropped."""

    def __init__(self) -> None:
        self._rows = [""]
        self._row = self._height = 0
        self._overwrite = False
        self._moved_up = -_REDRAWING
        self._unfinished = ""

    def write(self, text: str, now: float) -> None:
        text = self._unfinished + text
        escape = _UNFINISHED.search(text[-40:])
        self._unfinished = escape[0] if escape else ""
        rows = self._rows
        for index, token in enumerate(_TOKEN.split(text[: len(text) - len(self._unfinished)])):
            if index % 2 == 0:
                if token:
                    before = "" if self._overwrite else rows[self._row]
                    if len(before) <= MAX_LINE_LENGTH:
                        rows[self._row] = before + token[: MAX_LINE_LENGTH + 1]
                    self._overwrite = False
            elif token == "\n":
                self._row += 1
                self._overwrite = True
                if self._row == len(rows):
                    rows.append("")
            elif token in ("\r", "\x1b[G", "\x1b[0G", "\x1b[1G"):
                self._overwrite = True
            elif token == "\x1b[2K" or (token in ("\x1b[K", "\x1b[0K") and self._overwrite):
                rows[self._row] = ""
            elif token[1] == "[" and token[-1] in "AF":
                self._row = max(0, self._row - (int(token[2:-1]) if token[2:-1].isdecimal() else 1))
                self._height = min(max(self._height, len(rows) - 1 - self._row), _MAX_HEIGHT)
                self._moved_up = now

    def take(self, now: float, *, everything: bool = False) -> list[str]:
        """The lines that can no longer change."""
        if now - self._moved_up > _REDRAWING:
            self._height = 0
        count = max(0, min(self._row, len(self._rows) - 1 - self._height))
        if everything:
            count = max([self._row, *(i + 1 for i, row in enumerate(self._rows) if row.strip())])
        lines = self._rows[:count]
        self._rows = self._rows[count:] or [""]
        self._row = max(0, self._row - count)
        return [
            line if len(line) <= MAX_LINE_LENGTH else f"{head(line, MAX_LINE_LENGTH)}... [cut]"
            for line in lines
        ]


class ConsoleRateLimit:
    """Lets a burst through, and a steady rate after it. What is over becomes a count."""

    def __init__(self) -> None:
        self._left = float(BURST_CHARACTERS)
        self._refilled: float | None = None

    def filter(self, lines: list[str], now: float) -> list[str]:
        earned = 0 if self._refilled is None else (now - self._refilled) * CHARACTERS_PER_SECOND
        self._left = min(self._left + earned, BURST_CHARACTERS)
        self._refilled = now
        for index, line in enumerate(lines):
            if self._left <= 0:
                return [*lines[:index], f"ranktrack: {len(lines) - index} lines dropped: too much output"]
            self._left -= len(line) + _LINE_COST
        return lines
