"""Curves in the terminal. plotext gets only numbers: rich writes the users' text."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.table import Table
from rich.text import Text

from ranktrack._cli import terminal
from ranktrack._cli.curves import Curve

Plots = Mapping[str, Mapping[int, Curve]]
"""By key, and then by the index of the run."""

_COLOURS = (6, 5, 3, 2, 4, 1, 14, 13, 11, 10, 12, 9)
_MARKS = "123456789abcdefghijklmnopqrstuvwxyz"
_NARROWEST, _GAP = 36, 2


def colour(run: int) -> str:
    return f"color({_COLOURS[run % len(_COLOURS)]})"


def mark(run: int) -> str:
    return _MARKS[run % len(_MARKS)]


def title(key: str, curves: Mapping[int, Curve]) -> Text:
    missing = sum(curve.not_finite for curve in curves.values())
    return Text.assemble(terminal.line(key, "bold", 60), (f" ({missing} NaN or inf)" * bool(missing), "red"))


@dataclass
class Charts:
    """As many side by side as fit."""

    plots: Plots

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        across = min(len(self.plots), max(1, (options.max_width + _GAP) // (_NARROWEST + _GAP)))
        width = max(20, (options.max_width + _GAP) // across - _GAP)
        has_colour = console.color_system is not None and not console.no_color
        cells = []
        for key, curves in self.plots.items():
            # Without colours, only its mark can tell one run's curve from another's.
            marked = options.ascii_only or (not has_colour and list(curves) != [0])
            chart = _chart(curves, width, marked=marked, framed=not options.ascii_only)
            heading = title(key, curves)
            heading.truncate(width, overflow="ellipsis")
            cells.append(Group(heading, Text.from_ansi(chart, no_wrap=True, overflow="crop")))
        grid = Table.grid(padding=(0, _GAP, 0, 0))
        for start in range(0, len(cells), across):
            grid.add_row(*cells[start : start + across])
        yield grid


def _chart(curves: Mapping[int, Curve], width: int, *, marked: bool, framed: bool) -> str:
    import plotext

    curves = {run: curve for run, curve in curves.items() if len(curve.values)}
    if not curves:
        return "nothing to draw"
    steps = np.concatenate([curve.steps for curve in curves.values()])
    values = np.concatenate([curve.values for curve in curves.values()])
    first, last, low, high = int(steps.min()), int(steps.max()), float(values.min()), float(values.max())

    def x(step: float) -> float:  # plotext draws in a unit square, since its C core fails on extreme ranges
        return (step - first) / (last - first) if last > first else 0.5

    def y(value: float) -> float:
        return (value - low) / (high - low) if high > low else 0.5

    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, 10 if width < 60 else 16).theme("colorless").axes(framed)
    for run, curve in curves.items():
        pixel = plotext.pixel(_COLOURS[run % len(_COLOURS)])
        symbol = "braille" if len(curve.steps) > 1 else "o"
        if marked:
            symbol = mark(run) if run or len(curves) > 1 else "*"
        xs, ys = list(map(x, curve.steps.tolist())), list(map(y, curve.values.tolist()))
        figure.draw(figure.signal(xs, ys, marker=plotext.marker(symbol, pixel)).lines())
    across, up = (
        _round_steps(first, last, (width - 8) // (len(str(last)) + 3)),
        sorted(set(np.linspace(low, high, 3 if width < 60 else 5))),
    )
    figure.ruler("x").lim(0, 1).ticks(list(map(x, across)), list(map(str, across)))
    figure.ruler("y").lim(0, 1).ticks(list(map(y, up)), _labels(up))
    return str(figure.build().string()).rstrip("\n")


def _round_steps(first: int, last: int, most: int) -> Sequence[int]:
    least = max(1, (last - first) / min(max(most, 1), 8))
    power = 10 ** int(math.log10(least))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return range(-(-first // gap) * gap, last + 1, gap) or [first]


def _labels(values: Sequence[float]) -> list[str]:
    """With as few digits as tell them apart."""
    for digits in range(3, 18):
        labels = [
            terminal.number(v) if digits == 3 and 1e3 <= abs(v) < 1e7 else f"{v:.{digits}g}" for v in values
        ]
        if len(set(labels)) == len(labels):
            break
    return labels
