"""`ranktrack show --follow`."""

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
from rich.screen import Screen as Page
from rich.text import Text

from ranktrack._cli import curves
from ranktrack._cli.render import charts, sections, terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._journal.lines import JournalReader
from ranktrack._journal.read import scanning, search
from ranktrack._journal.read.replay import Replay
from ranktrack._model.entries import PointBatch, StartEntry

REFRESH = 1.0


def follow(folder: Path, patterns: Sequence[str], console: Console | None) -> tuple[RunDetails, bool]:
    """The last report, and whether the user has quit before the end. Without a console it only waits."""
    return search.follow_run(
        folder, lambda place, journal: _watch(RunDetails(place), journal, patterns, console)
    )


def _watch(
    report: RunDetails, journal: JournalReader, patterns: Sequence[str], console: Console | None
) -> tuple[RunDetails, bool]:
    if console is None or report.overview.status != "running":
        while report.overview.status == "running":
            time.sleep(REFRESH)
            if not journal.is_in_place:
                break
            report.update()
        return report, False
    with FullScreen(console) as screen:
        began = time.monotonic()
        while report.overview.status == "running":
            screen.draw(view(report, patterns, *console.size, can_quit=screen.has_keyboard))
            if not screen.wait(max(REFRESH, 3 * (time.monotonic() - began))):  # a login node is shared
                return report, True
            if not journal.is_in_place:
                break
            began = time.monotonic()
            report.update()
    return report, False


def view(
    report: RunDetails, patterns: Sequence[str], width: int, height: int, *, can_quit: bool
) -> RenderableType:
    """Room goes first to the findings and one row of curves, then to the table, and then to more curves."""
    head = [*report.overview.heading(width), _pace(report, width, can_quit)]
    if report.current:
        head += [Text(), *sections.findings_section(report, width, max(3, height // 5))]
    keys = curves.shown_keys(report.keys, patterns, report.own_keys)
    plots = sections.chosen_plots(report, patterns)
    drawable = sections.drawable(plots)
    room = height - len(head) - 1
    for_charts = 1 + charts.LOWEST if drawable else 0
    # Where the table is cut, what is drawn stays in it.
    table = sections.metric_section(report, keys, width, max(3, room - for_charts), first=list(plots))
    room -= len(table) + 1
    drawn = charts.Charts(drawable, room) if drawable and room >= charts.LOWEST else None
    return terminal.stacked([Group(*head), Group(*table), drawn])


def _pace(report: RunDetails, width: int, can_quit: bool) -> Text:
    found = step_rate(report.replay)
    hint = "  q quits" * can_quit
    text = found.text(time.time()) if found else "no step yet"
    line = terminal.line(text + ", no open findings" * (not report.current))
    line.truncate(max(1, width - len(hint)), overflow="ellipsis", pad=True)
    return Text.assemble(line, (hint, "dim"))


# MERGED from pace: How quickly a live run steps, and when it last did.


_SECONDS = 30.0
_BYTES = 4 << 20


class StepRate(NamedTuple):
    step: int
    time: float
    """When that step was logged."""
    rate: float | None
    """Steps a second, once there are two."""

    def text(self, now: float) -> str:
        facts = [f"step {self.step}"]
        if self.rate:
            number = terminal.number(float(f"{max(self.rate, 1 / self.rate):.3g}"))
            facts.append(f"{number} steps/s" if self.rate >= 1 else f"{number} s/step")
        return ", ".join([*facts, f"last step {terminal.span(now - self.time)} ago"])


def step_rate(replay: Replay) -> StepRate | None:
    """Over the last half minute of the last attempt, or its last two steps. None if it has no step yet.

    Each key may count its own steps, so the one that has come furthest is taken.
    """
    times: dict[str, dict[int, float]] = {}
    newest = 0.0
    for key, step, moment in _steps(replay):
        newest = max(newest, moment)
        of_key = times.setdefault(key, {})
        if newest - moment > _SECONDS and len(of_key) > 1:
            break
        of_key.setdefault(step, moment)
    if not times:
        return None
    leader = max(times.values(), key=lambda of_key: (max(of_key), len(of_key)))
    (step, moment), *earlier = sorted(leader.items(), key=lambda pair: pair[::-1], reverse=True)
    first, began = min((pair for pair in earlier if pair[1] < moment), default=(step, moment))
    return StepRate(step, moment, (step - first) / (moment - began) if first < step else None)


def _steps(replay: Replay) -> Iterator[tuple[str, int, float]]:
    """The latest first. Of the keys that were logged together, one stands for all."""
    for entry, _ in scanning.backwards(replay, _BYTES, with_points=True):
        if isinstance(entry, StartEntry):
            return
        if isinstance(entry, PointBatch):
            column = len(entry.keys)
            row = len(entry.steps)
            for *_, width, height in reversed(entry.shapes):
                column = column - width
                row = row - height
                own = (
                    k for k in entry.keys[column : column + width] if not replay.metrics.counts_own_steps(k)
                )
                key = next(own, None)
                if key:
                    for index in reversed(range(row, row + height)):
                        yield key, entry.steps[index], entry.us[index] / 1e6


# MERGED from screen: The terminal while a live view has it. However the view ends, the terminal is left as
# it was found.


_STDIN = 0
_LOOK = 0.1


class FullScreen:
    """Owns the alternate screen, the keyboard and three signals. For the main thread."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._restore = contextlib.ExitStack()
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
        size = self._console.size
        deadline = time.monotonic() + seconds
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
