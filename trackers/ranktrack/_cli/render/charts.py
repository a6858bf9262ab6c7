"""Curves in the terminal. plotext gets only numbers: rich writes the users' text."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.table import Table
from rich.text import Text

from ranktrack._cli.curves import Curve, Drawing, drawing
from ranktrack._cli.render import terminal
from ranktrack._model.records import TrackerError

Plots = Mapping[str, Mapping[int, Curve]]
"""By key, and then by the index of the run."""

_COLOURS = (6, 5, 3, 2, 4, 1, 14, 13, 11, 10, 12, 9)
_MARKS = "123456789abcdefghijklmnopqrstuvwxyz"
_NARROWEST = 36
_GAP = 2
_GREY = 8
LOWEST = 8
"""The lines of the smallest chart, with its title."""


def colour(run: int) -> str:
    return f"color({_COLOURS[run % len(_COLOURS)]})"


def mark(run: int) -> str:
    return _MARKS[run % len(_MARKS)]


def title(key: str, curves: Mapping[int, Curve], drawn: Drawing) -> Text:
    missing = sum(curve.not_finite for curve in curves.values())
    return Text.assemble(
        terminal.line(key, "bold", 60),
        terminal.line(f" by {drawn.x}" if drawn.x else "", "dim", 40),
        (f" ({missing} NaN or inf)" * bool(missing), "red"),
        (" (faint: abandoned)" * any(line.is_abandoned for _, line in drawn.lines), "dim"),
    )


@dataclass
class Charts:
    """As many side by side as fit. With `height`, those that do not fit into so many lines are left out."""

    plots: Plots
    height: int | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        across = min(len(self.plots), max(1, (options.max_width + _GAP) // (_NARROWEST + _GAP)))
        width = max(20, (options.max_width + _GAP) // across - _GAP)
        down = -(-len(self.plots) // across)
        height = 11 if width < 60 else 17
        if self.height:
            down = max(1, min(down, self.height // LOWEST))
            height = min(self.height // down, width // 2)
        has_colour = console.color_system is not None and not console.no_color
        cells = []
        for key, curves in list(self.plots.items())[: across * down]:
            # Without colours, only its mark can tell one run's curve from another's.
            marked = options.ascii_only or (not has_colour and list(curves) != [0])
            drawn = drawing(curves)
            marks = {run: mark(run) if run or len(curves) > 1 else "*" for run in curves} if marked else {}
            chart = _chart(
                drawn, (width, height - 1), marks, has_colour=has_colour, framed=not options.ascii_only
            )
            heading = title(key, curves, drawn)
            heading.truncate(width, overflow="ellipsis")
            cells.append(Group(heading, Text.from_ansi(chart, no_wrap=True, overflow="crop")))
        grid = Table.grid(padding=(0, _GAP, 0, 0))
        for start in range(0, len(cells), across):
            grid.add_row(*cells[start : start + across])
        yield grid


def _chart(
    drawn: Drawing, size: tuple[int, int], marks: Mapping[int, str], *, has_colour: bool, framed: bool
) -> str:
    import plotext

    if not drawn.lines:
        return "nothing to draw"
    xs = np.concatenate([line.xs for _, line in drawn.lines])
    values = np.concatenate([line.values for _, line in drawn.lines])
    first = float(xs.min())
    last = float(xs.max())
    low = float(values.min())
    high = float(values.max())

    def x(at: float) -> float:  # plotext draws in a unit square, since its C core fails on extreme ranges
        return (at - first) / (last - first) if last > first else 0.5

    def y(value: float) -> float:
        return (value - low) / (high - low) if high > low else 0.5

    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(*size).theme("colorless").axes(framed)
    for run, line in drawn.lines:
        pixel = plotext.pixel(_GREY if line.is_abandoned else _COLOURS[run % len(_COLOURS)])
        symbol = marks.get(run, "braille" if len(line.xs) > 1 else "o")
        if line.is_abandoned and (marks or not has_colour):
            symbol = "."
        points = list(map(x, line.xs.tolist())), list(map(y, line.values.tolist()))
        figure.draw(figure.signal(*points, marker=plotext.marker(symbol, pixel)).lines())
    width, height = size
    across: Sequence[float]
    if drawn.x:
        across, labels = _round_values(first, last, width - 8)
    else:
        across = _round_steps(int(first), int(last), (width - 8) // (len(str(int(last))) + 3))
        labels = list(map(str, across))
    up = sorted(set(np.linspace(low, high, 2 if height < 8 else 3 if height < 14 else 5)))
    figure.ruler("x").lim(0, 1).ticks(list(map(x, across)), labels)
    figure.ruler("y").lim(0, 1).ticks(list(map(y, up)), _labels(up))
    return str(figure.build().string()).rstrip("\n")


def _round_steps(first: int, last: int, most: int) -> Sequence[int]:
    gap = int(_round_gap(max(1, (last - first) / min(max(most, 1), 8))))
    return range(-(-first // gap) * gap, last + 1, gap) or [first]


def _round_values(first: float, last: float, width: int) -> tuple[Sequence[float], list[str]]:
    """Ticks for an axis such as epochs or tokens, and their labels."""
    for most in range(8, 0, -1) if last - first > max(1e-300, 1e-12 * abs(last)) else ():
        gap = _round_gap((last - first) / most)
        ticks = [index * gap for index in range(math.ceil(first / gap), math.floor(last / gap + 1e-9) + 1)]
        labels = _labels(ticks)
        if ticks and len(ticks) * (max(map(len, labels)) + 3) <= width:
            return [min(tick, last) for tick in ticks], labels
    return [first], _labels([first])


def _round_gap(least: float) -> float:
    power: float = 10 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _labels(values: Sequence[float]) -> list[str]:
    """With as few digits as tell them apart."""
    for digits in range(3, 18):
        labels = [
            terminal.number(v) if digits == 3 and 1e3 <= abs(v) < 1e7 else f"{v:.{digits}g}" for v in values
        ]
        if len(set(labels)) == len(labels):
            break
    return labels


# MERGED from pictures: Curves in a PNG or SVG file.


def save_picture(path: Path, plots: Plots, runs: Sequence[str]) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    if not plots:
        raise TrackerError(f"{path} is not written: there are no metrics to plot")
    across = min(2, len(plots))
    down = -(-len(plots) // across)
    literal = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(literal), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(6 * across, 3.5 * down + 0.25 * len(runs)), layout="constrained")
        for index, (key, curves) in enumerate(plots.items(), 1):
            drawn = drawing(curves)
            x = terminal.line(drawn.x or "step", limit=60).plain
            axes = figure.add_subplot(down, across, index, title=title(key, curves, drawn).plain, xlabel=x)
            axes.grid(alpha=0.3)
            for run, line in drawn.lines:
                dots = "." if len(line.xs) < 30 else ""
                alpha = 0.25 if line.is_abandoned else 1
                axes.plot(line.xs, line.values, color=f"C{run}", marker=dots, linewidth=1, alpha=alpha)
        handles = [Line2D([], [], color=f"C{run}") for run in range(len(runs))]
        legend = figure.legend(handles, ["run"] * len(runs), loc="outside lower left", frameon=False)
        for text, label in zip(legend.get_texts(), runs, strict=True):
            text.set_text(terminal.line(label, limit=70).plain)  # afterwards, or "_x" would be left out
        try:
            figure.savefig(path, dpi=120)
        except OSError as error:
            raise TrackerError(f"cannot write {path}: {error.strerror}") from error
