"""The terminal while a live view has it. However the view ends, the terminal is left as it was found."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable
from typing import Any

from rich.console import Console, RenderableType
from rich.control import Control
from rich.screen import Screen as Page

_STDIN = 0
_LOOK = 0.1


class FullScreen:
    """Owns the alternate screen, the keyboard and three signals. For the main thread."""

    def __init__(self, console: Console) -> None:
        self._console, self._restore = console, contextlib.ExitStack()
        self._keyboard: list[int] = []
        self._is_suspending = False

    def __enter__(self) -> FullScreen:
        for number in (signal.SIGTERM, signal.SIGQUIT):
            self._handle(number, lambda number, _: sys.exit(128 + number))
        self._handle(signal.SIGTSTP, self._note_suspension)
        self._keyboard = []
        # That fails for a pipe or a file. A background job would be stopped for touching the keyboard.
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(_STDIN) == os.getpgrp():
                self._restore.callback(_restore_modes, termios.tcgetattr(_STDIN))
                tty.setcbreak(_STDIN, termios.TCSANOW)
                self._keyboard = [_STDIN]
        self._restore.enter_context(self._console.screen())
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    @property
    def has_keyboard(self) -> bool:
        return bool(self._keyboard)

    def draw(self, view: RenderableType) -> None:
        with self._console:  # in one write, so that nothing flickers
            self._console.print(Control.home(), Page(view), end="")

    def wait(self, seconds: float) -> bool:
        """Returns False if the user quits. It returns early if the screen must be drawn again."""
        size, deadline = self._console.size, time.monotonic() + seconds
        while time.monotonic() < deadline and self._console.size == size:
            if self._is_suspending:
                self._suspend()
                break
            if select.select(self._keyboard, [], [], _LOOK)[0]:
                keys = os.read(_STDIN, 1024)
                # In an escape sequence, such as that of F2, the letter is no key.
                if not keys or b"q" in keys.partition(b"\x1b")[0].lower():
                    return False
        return True

    def _handle(self, number: int, handler: Callable[[int, object], None]) -> None:
        self._restore.callback(signal.signal, number, signal.signal(number, handler))

    def _note_suspension(self, _number: int, _frame: object) -> None:
        self._is_suspending = True

    def _suspend(self) -> None:
        """For Ctrl-Z: the shell gets the terminal back until `fg`."""
        self._is_suspending = False
        self._restore.close()
        signal.raise_signal(signal.SIGTSTP)
        self.__enter__()


def _restore_modes(modes: list[Any]) -> None:
    with contextlib.suppress(termios.error):  # the terminal may be gone
        termios.tcsetattr(_STDIN, termios.TCSAFLUSH, modes)
