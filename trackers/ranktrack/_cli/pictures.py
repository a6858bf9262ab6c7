"""Curves in a PNG or SVG file."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

from ranktrack._cli import terminal
from ranktrack._cli.charts import Plots, title
from ranktrack._cli.curves import drawing
from ranktrack._model.records import TrackerError


def save(path: Path, plots: Plots, runs: Sequence[str]) -> None:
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
                dots, alpha = "." if len(line.xs) < 30 else "", 0.25 if line.is_abandoned else 1
                axes.plot(line.xs, line.values, color=f"C{run}", marker=dots, linewidth=1, alpha=alpha)
        handles = [Line2D([], [], color=f"C{run}") for run in range(len(runs))]
        legend = figure.legend(handles, ["run"] * len(runs), loc="outside lower left", frameon=False)
        for text, label in zip(legend.get_texts(), runs, strict=True):
            text.set_text(terminal.line(label, limit=70).plain)  # afterwards, or "_x" would be left out
        try:
            figure.savefig(path, dpi=120)
        except OSError as error:
            raise TrackerError(f"cannot write {path}: {error.strerror}") from error
