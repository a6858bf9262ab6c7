"""The parts that `show` and its live view have in common."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from ranktrack._cli import curves, terminal, verdicts
from ranktrack._cli.charts import Plots
from ranktrack._cli.curves import Curve
from ranktrack._cli.report import Report

MOST_ROWS = 50
_HEADERS = "METRIC", "LAST", "STEP", "MIN", "MAX", "BEST", "STEP"


def more(keys: Sequence[str], shown: int = MOST_ROWS) -> list[Text]:
    left = len(keys) - shown
    return [Text(f"and {left} more: choose with --metric", "dim")] if left > 0 else []


def findings(report: Report, width: int, height: int) -> list[Text]:
    """A title, and up to `height` lines."""
    title = Text.assemble(("FINDINGS", "bold"), ("  `ranktrack why` has the evidence", "dim"))
    return [title, *verdicts.listed(report, width, height, in_full=False)] if report.findings else []


def metrics(
    report: Report, keys: Sequence[str], width: int, height: int | None = None, first: Sequence[str] = ()
) -> list[Text]:
    """With `height`, long keys are cut and not folded. If not all keys fit, those in `first` are kept."""
    if not keys:
        return [Text("no metrics yet" if report.overview.status == "running" else "no metrics", "dim")]
    count = MOST_ROWS if height is None else height - 1 - (len(keys) >= height)
    kept = set(list(dict.fromkeys([*first, *keys[:count]]))[:count])
    rows = [_row(key, curve) for key, curve in report.curves([key for key in keys if key in kept]).items()]
    return [*terminal.columns(_HEADERS, rows, width, fold=height is None), *more(keys, count)]


def plots(report: Report, patterns: Sequence[str]) -> Plots:
    keys = curves.shown(report.keys, patterns, report.own_keys)
    # An x axis, such as the epoch, makes a dull curve.
    keys = [key for key in keys if patterns or key not in report.axes] or keys
    plotted = curves.plotted(keys, patterns, report.own_keys)
    return {key: {0: curve} for key, curve in report.curves(plotted).items()}


def drawable(plots: Plots) -> Plots:
    return {key: of_runs for key, of_runs in plots.items() if of_runs[0].count > 1}


def _row(key: str, curve: Curve) -> list[Text]:
    last, low, high, best = (
        Text(terminal.number(found.value) if found else "-")
        for found in (curve.last, curve.min, curve.max, curve.best)
    )
    at_last, at_best = (Text(str(found.step) if found else "-", "dim") for found in (curve.last, curve.best))
    return [terminal.line(key), last, at_last, low, high, best, at_best]
