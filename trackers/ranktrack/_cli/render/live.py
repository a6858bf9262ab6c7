"""The live view of `ranktrack show --follow`.

`follow` redraws `view` about once a second until the run ends. `step_rate` says how quickly the run steps,
and `FullScreen` holds the terminal meanwhile.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console, Group, RenderableType
from rich.control import Control
from rich.screen import Screen
from rich.text import Text

from ranktrack._cli import curves
from ranktrack._cli.render import charts, roles, sections, terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read import scanning, search
from ranktrack._journal.read.replay import Replay
from ranktrack._model.entries import PointBatch, StartEntry

REFRESH = 1.0
"""The view is redrawn after this many seconds."""
_REST_FACTOR = 3
"""A slow view rests this many times as long as it worked, since a login node is shared."""
_KEYBOARD_POLL = 0.1
"""A resized window or a Ctrl-Z is noticed within this many seconds."""
_RATE_SECONDS = 30.0
_RATE_BYTES = 4 << 20
"""The rate of steps is taken from at most so much of the end of the journal."""
_STDIN = 0


def follow(folder: Path, patterns: Sequence[str], console: Console | None) -> tuple[RunDetails, bool]:
    """Shows a run until it and its roles end, also if its folder is moved. Without a console it only waits.

    It returns the run as it last was, and whether the user has quit before the end.
    """

    def watch(present_folder: Path, journal: JournalReader) -> tuple[RunDetails, bool]:
        run = RunDetails(present_folder)
        if console and run.is_growing:
            return run, _show_until_end(run, journal, patterns, console)
        _wait_until_end(run, journal)
        return run, False

    return search.follow_run(folder, watch)


def _wait_until_end(run: RunDetails, journal: JournalReader) -> None:
    while run.is_growing:
        time.sleep(REFRESH)
        if not journal.is_in_place:
            return
        run.update()


def _show_until_end(
    run: RunDetails, journal: JournalReader, patterns: Sequence[str], console: Console
) -> bool:
    """Returns whether the user has quit. It also returns if the journal is no longer where it was."""
    with FullScreen(console) as screen:
        began = time.monotonic()
        while run.is_growing:
            screen.draw(view(run, patterns, *console.size, can_quit=screen.has_keyboard))
            if not screen.wait(max(REFRESH, _REST_FACTOR * (time.monotonic() - began))):
                return True
            if not journal.is_in_place:
                break
            began = time.monotonic()
            run.update()
    return False


def view(
    run: RunDetails, patterns: Sequence[str], width: int, height: int, *, can_quit: bool
) -> RenderableType:
    """Lays out one screen. Room goes to findings and one row of curves, then the table, then more curves."""
    head = [*run.overview.heading(width), _rate_line(run, width, can_quit)]
    if run.unresolved:
        head += [Text(), *sections.findings_section(run, width, max(3, height // 5))]
    if run.roles:
        head += [Text(), *roles.lines(run, width, max(3, height // 5))]
    keys = curves.shown_keys(run.keys, patterns, run.own_keys)
    plots = sections.chosen_plots(run, patterns)
    drawable = sections.drawable(plots)
    room = height - len(head) - 1
    for_charts = 1 + charts.LEAST_HEIGHT if drawable else 0
    table = sections.metric_section(run, keys, width, max(3, room - for_charts), preferred=list(plots))
    room -= len(table) + 1
    drawn = charts.Charts(drawable, room) if drawable and room >= charts.LEAST_HEIGHT else None
    return terminal.stacked([Group(*head), Group(*table), drawn])


def _rate_line(run: RunDetails, width: int, can_quit: bool) -> Text:
    rate = step_rate(run.replay)
    text = rate.text(time.time()) if rate else "no step yet"
    if not run.unresolved:
        text += ", no open findings"
    hint = "  q quits" if can_quit else ""
    line = terminal.line(text)
    line.truncate(max(1, width - len(hint)), overflow="ellipsis", pad=True)
    return Text.assemble(line, (hint, "dim"))


class StepRate(NamedTuple):
    """A run's latest step, when it was logged, and how quickly the run steps."""

    step: int
    logged_at: float
    per_second: float | None
    """This is None until there are two steps."""

    def text(self, now: float) -> str:
        facts = [f"step {self.step}"]
        if self.per_second:
            number = terminal.number(float(f"{max(self.per_second, 1 / self.per_second):.3g}"))
            facts.append(f"{number} steps/s" if self.per_second >= 1 else f"{number} s/step")
        return ", ".join([*facts, f"last step {terminal.span(now - self.logged_at)} ago"])


def step_rate(replay: Replay) -> StepRate | None:
    """Returns the rate over the last attempt's last half minute or two steps, or None before its first step.

    Each key may count its own steps, so the key that has come furthest is taken.
    """
    times_by_key: dict[str, dict[int, float]] = {}
    newest = 0.0
    for key, step, moment in _latest_steps(replay):
        newest = max(newest, moment)
        time_of_step = times_by_key.setdefault(key, {})
        if newest - moment > _RATE_SECONDS and len(time_of_step) > 1:
            break
        time_of_step.setdefault(step, moment)
    if not times_by_key:
        return None
    time_of_step = max(times_by_key.values(), key=lambda steps: (max(steps), len(steps)))
    last_step = max(time_of_step, key=lambda step: (time_of_step[step], step))
    logged_at = time_of_step[last_step]
    first_step = min((step for step, moment in time_of_step.items() if moment < logged_at), default=last_step)
    if first_step >= last_step:
        return StepRate(last_step, logged_at, None)
    return StepRate(last_step, logged_at, (last_step - first_step) / (logged_at - time_of_step[first_step]))


def _latest_steps(replay: Replay) -> Iterator[tuple[str, int, float]]:
    """Gives a key, a step and a time for each row of the last attempt, the latest first.

    Of the keys that were logged together, one stands for all.
    """
    for entry, _ in scanning.backwards(replay, _RATE_BYTES, with_points=True):
        if isinstance(entry, StartEntry):
            return
        if isinstance(entry, PointBatch):
            column = len(entry.keys)
            row = len(entry.steps)
            for *_, width, height in reversed(entry.shapes):
                column -= width
                row -= height
                keys = entry.keys[column : column + width]
                key = next((key for key in keys if not replay.metrics.counts_own_steps(key)), None)
                if key:
                    for index in reversed(range(row, row + height)):
                        yield key, entry.steps[index], entry.us[index] / 1e6


class FullScreen:
    """Owns the alternate screen, the keyboard and three signals. Only the main thread may use it.

    However the view ends, the terminal is left as it was found.
    """

    def __init__(self, console: Console) -> None:
        self.has_keyboard = False
        self._console = console
        self._restore = contextlib.ExitStack()
        self._is_suspending = False

    def __enter__(self) -> FullScreen:
        for number in (signal.SIGTERM, signal.SIGQUIT):
            self._handle(number, lambda number, _: sys.exit(128 + number))
        self._handle(signal.SIGTSTP, self._note_suspension)
        self.has_keyboard = False
        with contextlib.suppress(OSError):  # The input may be a pipe or a file.
            if os.tcgetpgrp(_STDIN) == os.getpgrp():  # A background job would be stopped for touching it.
                self._restore.callback(_restore_modes, termios.tcgetattr(_STDIN))
                tty.setcbreak(_STDIN, termios.TCSANOW)
                self.has_keyboard = True
        self._restore.enter_context(self._console.screen())
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def draw(self, view: RenderableType) -> None:
        with self._console:  # This makes it one write, so that nothing flickers.
            self._console.print(Control.home(), Screen(view), end="")

    def wait(self, seconds: float) -> bool:
        """Waits, and returns False if the user quits. It returns early if the screen must be drawn again."""
        size = self._console.size
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._console.size == size:
            if self._is_suspending:
                self._suspend()
                break
            readable, _, _ = select.select([_STDIN] if self.has_keyboard else [], [], [], _KEYBOARD_POLL)
            if readable:
                keys = os.read(_STDIN, 1024)
                # In an escape sequence, such as that of F2, the letter is no key.
                if not keys or b"q" in keys.partition(b"\x1b")[0].lower():
                    return False
        return True

    def _handle(self, number: int, handler: Callable[[int, object], None]) -> None:
        previous = signal.signal(number, handler)
        self._restore.callback(signal.signal, number, previous)

    def _note_suspension(self, _number: int, _frame: object) -> None:
        self._is_suspending = True

    def _suspend(self) -> None:
        """Gives the terminal back to the shell after Ctrl-Z, and takes it again after `fg`."""
        self._is_suspending = False
        self._restore.close()
        signal.raise_signal(signal.SIGTSTP)
        self.__enter__()


def _restore_modes(modes: list[Any]) -> None:
    with contextlib.suppress(termios.error):  # The terminal may be gone.
        termios.tcsetattr(_STDIN, termios.TCSAFLUSH, modes)
