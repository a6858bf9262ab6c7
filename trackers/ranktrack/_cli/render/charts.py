"""Draws curves: in the terminal with plotext, and into a PNG or SVG file with matplotlib.

Both libraries are imported only when they draw. plotext gets only numbers, and rich writes the users' text.
"""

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
from ranktrack._cli.render.grid import GAP
from ranktrack._model.records import TrackerError

Plots = Mapping[str, Mapping[int, Curve]]
"""This has the curves to draw, by key and then by the index of their run."""

LEAST_HEIGHT = 8
_LEAST_WIDTH = 36
"""A smaller chart, with its title and labels, would leave no room for the curve."""
_Y_LABEL_WIDTH = 8
"""The labels and the frame take about this many columns beside a curve."""
_MOST_TICKS = 8
"""An x axis gets no more labels than this, however wide it is."""
_RUN_COLOURS = (6, 5, 3, 2, 4, 1, 14, 13, 11, 10, 12, 9)
_GREY = 8
"""These are numbers of the terminal's own sixteen colours, so they follow its theme."""
_RUN_MARKS = "123456789abcdefghijklmnopqrstuvwxyz"


def colour(run: int) -> str:
    """Returns rich's style for the run with this index."""
    return f"color({_RUN_COLOURS[run % len(_RUN_COLOURS)]})"


def mark(run: int) -> str:
    """Returns the character that stands for the run with this index."""
    return _RUN_MARKS[run % len(_RUN_MARKS)]


@dataclass
class Charts:
    """A chart for each key, as many side by side as fit. rich renders it."""

    plots: Plots
    height: int | None = None
    """The charts that do not fit into so many lines are left out."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        across = min(len(self.plots), max(1, (options.max_width + GAP) // (_LEAST_WIDTH + GAP)))
        down = math.ceil(len(self.plots) / across)
        width = max(20, (options.max_width + GAP) // across - GAP)
        height = 11 if width < 60 else 17
        if self.height:
            down = max(1, min(down, self.height // LEAST_HEIGHT))
            height = min(self.height // down, width // 2)
        has_colour = console.color_system is not None and not console.no_color

        cells = []
        for key, curves in list(self.plots.items())[: across * down]:
            marks = {}
            is_single_run = list(curves) == [0]
            # Without colours, only its mark can tell one run's curve from another's.
            if options.ascii_only or not (has_colour or is_single_run):
                marks = {run: "*" if is_single_run else mark(run) for run in curves}
            drawn = drawing(curves)
            heading = _title(key, curves, drawn)
            heading.truncate(width, overflow="ellipsis")
            chart = _chart(
                drawn, width, height - 1, marks, has_colour=has_colour, framed=not options.ascii_only
            )
            cells.append(Group(heading, Text.from_ansi(chart, no_wrap=True, overflow="crop")))
        table = Table.grid(padding=(0, GAP, 0, 0))
        for start in range(0, len(cells), across):
            table.add_row(*cells[start : start + across])
        yield table


def save_picture(path: Path, plots: Plots, run_labels: Sequence[str]) -> None:
    """Draws the curves into a file, whose suffix gives its format."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    if not plots:
        raise TrackerError(f"{path} is not written: there are no metrics to plot")
    across = min(2, len(plots))
    down = math.ceil(len(plots) / across)
    literal_text = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(literal_text), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(6 * across, 3.5 * down + 0.25 * len(run_labels)), layout="constrained")
        for index, (key, curves) in enumerate(plots.items(), 1):
            drawn = drawing(curves)
            title = _title(key, curves, drawn).plain
            x_label = terminal.line(drawn.x or "step", limit=60).plain
            axes = figure.add_subplot(down, across, index, title=title, xlabel=x_label)
            axes.grid(alpha=0.3)
            for run, line in drawn.lines:
                dots = "." if len(line.xs) < 30 else ""
                alpha = 0.25 if line.is_abandoned else 1
                axes.plot(line.xs, line.values, color=f"C{run}", marker=dots, linewidth=1, alpha=alpha)

        # The labels are set afterwards, since a legend leaves out any that begins with an underscore.
        handles = [Line2D([], [], color=f"C{run}") for run in range(len(run_labels))]
        legend = figure.legend(handles, ["run"] * len(run_labels), loc="outside lower left", frameon=False)
        for text, label in zip(legend.get_texts(), run_labels, strict=True):
            text.set_text(terminal.line(label, limit=70).plain)
        try:
            figure.savefig(path, dpi=120)
        except OSError as error:
            raise TrackerError(f"cannot write {path}: {error.strerror}") from error


def _title(key: str, curves: Mapping[int, Curve], drawn: Drawing) -> Text:
    """Returns a chart's title, which also says what the curve cannot show."""
    title = Text.assemble(terminal.line(key, "bold", 60))
    if drawn.x:
        title.append(terminal.line(f" by {drawn.x}", "dim", 40))
    not_finite = sum(curve.not_finite for curve in curves.values())
    if not_finite:
        title.append(f" ({not_finite} NaN or inf)", "red")
    if any(line.is_abandoned for _, line in drawn.lines):
        title.append(" (faint: abandoned)", "dim")
    return title


def _chart(
    drawn: Drawing, width: int, height: int, marks: Mapping[int, str], *, has_colour: bool, framed: bool
) -> str:
    """Returns one chart as text with ANSI colours. A run without a mark is drawn in Braille dots."""
    import plotext

    if not drawn.lines:
        return "nothing to draw"
    xs = np.concatenate([line.xs for _, line in drawn.lines])
    values = np.concatenate([line.values for _, line in drawn.lines])
    first = float(xs.min())
    last = float(xs.max())
    low = float(values.min())
    high = float(values.max())

    # Everything is scaled into the unit square, since plotext's C core fails on extreme ranges.
    def scaled_x(x: float) -> float:
        return (x - first) / (last - first) if last > first else 0.5

    def scaled_y(value: float) -> float:
        return (value - low) / (high - low) if high > low else 0.5

    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, height).theme("colorless").axes(framed)
    for run, line in drawn.lines:
        pixel = plotext.pixel(_GREY if line.is_abandoned else _RUN_COLOURS[run % len(_RUN_COLOURS)])
        symbol = marks.get(run, "braille" if len(line.xs) > 1 else "o")
        if line.is_abandoned and (marks or not has_colour):
            symbol = "."
        points = list(map(scaled_x, line.xs.tolist())), list(map(scaled_y, line.values.tolist()))
        figure.draw(figure.signal(*points, marker=plotext.marker(symbol, pixel)).lines())

    make_ticks = _value_ticks if drawn.x else _step_ticks
    x_ticks, x_labels = make_ticks(first, last, width - _Y_LABEL_WIDTH)
    y_ticks = sorted(set(np.linspace(low, high, _y_tick_count(height))))
    figure.ruler("x").lim(0, 1).ticks(list(map(scaled_x, x_ticks)), x_labels)
    figure.ruler("y").lim(0, 1).ticks(list(map(scaled_y, y_ticks)), _labels(y_ticks))
    return str(figure.build().string()).rstrip("\n")


def _y_tick_count(height: int) -> int:
    if height < 8:
        return 2
    return 3 if height < 14 else 5


def _step_ticks(first: float, last: float, width: int) -> tuple[Sequence[float], list[str]]:
    """Returns round steps whose labels fit into `width`, and those labels."""
    first_step = int(first)
    last_step = int(last)
    count = min(max(width // (len(str(last_step)) + 3), 1), _MOST_TICKS)
    gap = int(_round_gap(max(1, (last_step - first_step) / count)))
    first_multiple = first_step + -first_step % gap
    ticks = range(first_multiple, last_step + 1, gap) or [first_step]
    return ticks, list(map(str, ticks))


def _value_ticks(first: float, last: float, width: int) -> tuple[Sequence[float], list[str]]:
    """Returns round values of an axis such as epochs or tokens, whose labels fit, and those labels."""
    if last - first > max(1e-300, 1e-12 * abs(last)):  # A narrower range is lost in rounding errors.
        for count in range(_MOST_TICKS, 0, -1):
            gap = _round_gap((last - first) / count)
            ticks = [
                index * gap for index in range(math.ceil(first / gap), math.floor(last / gap + 1e-9) + 1)
            ]
            labels = _labels(ticks)
            if ticks and len(ticks) * (max(map(len, labels)) + 3) <= width:
                return [min(tick, last) for tick in ticks], labels
    return [first], _labels([first])


def _round_gap(least: float) -> float:
    """Rounds up to 1, 2 or 5 times a power of ten."""
    power: float = 10 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _labels(values: Sequence[float]) -> list[str]:
    """Writes the values with as few digits as tell them apart."""
    labels = [terminal.number(value) if 1e3 <= abs(value) < 1e7 else f"{value:.3g}" for value in values]
    for digits in range(4, 18):
        if len(set(labels)) == len(labels):
            break
        labels = [f"{value:.{digits}g}" for value in values]
    return labels
