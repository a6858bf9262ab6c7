"""Turns what the process prints into console entries, for each tracker that listens.

`streams.py` intercepts the writes, and a `ConsoleListener` queues their text. On the worker's thread, a
`Screen` then reduces the text to the lines that a terminal would show, and a `ConsoleRateLimit` cuts a flood.
"""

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
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import drain

MAX_LINE_LENGTH = 32_000
"""A longer line is cut, so that output with no line ends takes bounded memory."""
BURST_CHARACTERS = 16_000_000
"""This much output is stored however fast it comes."""
CHARACTERS_PER_SECOND = 200_000
"""After a burst, output beyond this rate is dropped and counted."""
_LINE_COST = 20  # A line counts for this many characters beside its text, so that empty ones count too.
_ENTRY_CHARACTERS = 64_000  # An entry ends with the first line that passes this size.
_MAX_REDRAWN_LINES = 100  # No more lines than a tall terminal has are held back for redrawing.
_REDRAW_SECONDS = 2.0  # Lines are final once the cursor has not moved up for this long.

# This matches \r, \n, a control sequence such as a colour or a cursor movement, and a window title.
_CONTROL = re.compile(r"(\r|\n|\x1b\[[0-?]{0,32}[ -/]?[@-~]|\x1b\][^\x07\x1b]{0,2048}(?:\x07|\x1b\\))")
_UNFINISHED_CONTROL = re.compile(r"\x1b(\[[0-?]{0,32})?\Z")
_MAX_UNFINISHED_LENGTH = 40  # No match of that pattern is longer.
_TO_LINE_START = "\r", "\x1b[G", "\x1b[0G", "\x1b[1G"
_ERASE_LINE = "\x1b[2K"
_ERASE_TO_LINE_END = "\x1b[K", "\x1b[0K"

_Capture = StreamCapture | DescriptorCapture
_CAPTURE_OF_MODE: dict[str, type[_Capture]] = {"python": StreamCapture, "native": DescriptorCapture}
# The process has at most one capture for each mode, which all listeners of that mode share.
_captures: dict[str, _Capture] = {}
_listeners: dict[str, list[ConsoleListener]] = {mode: [] for mode in _CAPTURE_OF_MODE}
_lock = threading.RLock()  # It guards opening and closing. A thread that prints never takes it.


class ConsoleListener:
    """Owns one tracker's copy of the output.

    A thread that prints only appends to a queue, and takes no lock. The worker's thread calls `take`.
    """

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._written: deque[tuple[Stream, str]] = deque()
        self._screens: dict[Stream, Screen] = {"stdout": Screen(), "stderr": Screen()}
        self._rate_limit = ConsoleRateLimit()
        listeners = _listeners[mode]

        def publish(stream: Stream, text: str) -> None:
            for listener in listeners:
                listener._written.append((stream, text))

        with _lock:
            if mode not in _captures:
                _captures[mode] = _CAPTURE_OF_MODE[mode](publish)
            listeners.append(self)

    def close(self) -> None:
        """Stop listening. The last listener restores the streams. `take` still gives what came before."""
        if _lock.acquire(timeout=timeouts.CONSOLE_LOCK):
            try:
                if _listeners[self._mode] == [self]:
                    _captures.pop(self._mode).close()
                _listeners[self._mode].remove(self)
            finally:
                _lock.release()

    def take(self, *, everything: bool = False) -> Iterator[ConsoleEntry]:
        """Yield the finished lines as entries. With `everything`, unfinished lines count too."""
        capture = _captures.get(self._mode)
        if isinstance(capture, StreamCapture):
            capture.follow_reopened_streams()
        now = time.monotonic()
        for stream, pieces in itertools.groupby(drain(self._written), operator.itemgetter(0)):
            self._screens[stream].write("".join(map(operator.itemgetter(1), pieces)), now)
            yield from self._entries(stream, now, everything=False)
        for stream in self._screens:
            yield from self._entries(stream, now, everything=everything)

    def _entries(self, stream: Stream, now: float, *, everything: bool) -> Iterator[ConsoleEntry]:
        lines = self._screens[stream].take(now, everything=everything)
        text = "".join(f"{line}\n" for line in self._rate_limit.filter(lines, now)) if lines else ""
        start = 0
        while start < len(text):
            end = text.find("\n", start + _ENTRY_CHARACTERS) + 1 or len(text)
            yield ConsoleEntry(stream, encodable(text[start:end]), time.time())
            start = end


def forget_in_child() -> None:
    """Stop capturing in a forked child, which has no worker to take its output."""
    global _lock
    _lock = threading.RLock()
    while _captures:
        _, capture = _captures.popitem()
        capture.forget()
    for listeners in _listeners.values():
        listeners.clear()


class Screen:
    """Keeps the lines that a terminal would be left with, so a progress bar has only its last state.

    It follows redrawing by \\r and by moving up, and drops colours. It has no column: text that comes after
    the cursor has returned replaces the whole line.
    """

    def __init__(self) -> None:
        self._lines = [""]
        self._cursor = 0  # This is an index into `_lines`.
        self._is_at_line_start = False
        self._redrawn_lines = 0  # The cursor has lately moved up over this many lines.
        self._moved_up_at = -_REDRAW_SECONDS
        self._unfinished = ""  # This is the start of a control sequence that the next write completes.

    def write(self, text: str, now: float) -> None:
        text = self._unfinished + text
        unfinished = _UNFINISHED_CONTROL.search(text[-_MAX_UNFINISHED_LENGTH:])
        self._unfinished = unfinished[0] if unfinished else ""
        lines = self._lines
        for index, token in enumerate(_CONTROL.split(text[: len(text) - len(self._unfinished)])):
            if index % 2 == 0:  # `split` gives plain text and controls in turn.
                if token:
                    before = "" if self._is_at_line_start else lines[self._cursor]
                    if len(before) <= MAX_LINE_LENGTH:
                        lines[self._cursor] = before + token[: MAX_LINE_LENGTH + 1]
                    self._is_at_line_start = False
            elif token == "\n":
                self._cursor += 1
                self._is_at_line_start = True
                if self._cursor == len(lines):
                    lines.append("")
            elif token in _TO_LINE_START:
                self._is_at_line_start = True
            elif token == _ERASE_LINE or (token in _ERASE_TO_LINE_END and self._is_at_line_start):
                lines[self._cursor] = ""
            elif token[1] == "[" and token[-1] in "AF":
                count = token[2:-1]
                self._move_up(int(count) if count.isdecimal() else 1, now)

    def take(self, now: float, *, everything: bool = False) -> list[str]:
        """Remove and return the lines that cannot change any more or, with `everything`, all lines."""
        if now - self._moved_up_at > _REDRAW_SECONDS:
            self._redrawn_lines = 0
        if everything:
            count = max([self._cursor, *(i + 1 for i, line in enumerate(self._lines) if line.strip())])
        else:
            count = max(0, min(self._cursor, len(self._lines) - 1 - self._redrawn_lines))
        taken = self._lines[:count]
        self._lines = self._lines[count:] or [""]
        self._cursor = max(0, self._cursor - count)
        return [
            line if len(line) <= MAX_LINE_LENGTH else f"{head(line, MAX_LINE_LENGTH)}... [cut]"
            for line in taken
        ]

    def _move_up(self, count: int, now: float) -> None:
        self._cursor = max(0, self._cursor - count)
        lines_below = len(self._lines) - 1 - self._cursor
        self._redrawn_lines = min(max(self._redrawn_lines, lines_below), _MAX_REDRAWN_LINES)
        self._moved_up_at = now


class ConsoleRateLimit:
    """A token bucket for console output. Each rank has one, and the coordinator has one for all of them."""

    def __init__(self) -> None:
        self._characters_left = float(BURST_CHARACTERS)
        self._refilled_at: float | None = None

    def filter(self, lines: list[str], now: float) -> list[str]:
        """Return the lines that are within the limit, and then a line that counts the others."""
        earned = 0 if self._refilled_at is None else (now - self._refilled_at) * CHARACTERS_PER_SECOND
        self._characters_left = min(self._characters_left + earned, BURST_CHARACTERS)
        self._refilled_at = now
        for index, line in enumerate(lines):
            if self._characters_left <= 0:
                return [*lines[:index], f"ranktrack: {len(lines) - index} lines dropped: too much output"]
            self._characters_left -= len(line) + _LINE_COST
        return lines
