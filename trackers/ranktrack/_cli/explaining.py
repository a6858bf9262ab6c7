"""`ranktrack why`."""

from __future__ import annotations

import socket
from pathlib import Path
from typing import Any

from rich.text import Text

from ranktrack._cli import rank_table, stacks, states, terminal, verdicts
from ranktrack._cli.report import Report

_ERROR_LINES = 3


def why(folder: Path, as_json: bool) -> None:
    report = Report(folder)
    if as_json:
        terminal.print_json(_as_json(report))
        return
    console = terminal.console()
    width = console.width
    lines = [*report.overview.heading(width), *_summary(report, width)]
    ranks = None if report.overview.status == "finished" else report.ranks
    if report.findings:
        room = terminal.SCREEN_LINES - len(lines) - 1 - (2 + stacks.LEAST_LINES if ranks else 0)
        lines += [Text(), *verdicts.listed(report, width, room, in_full=True)]
    if ranks:
        title = "WHERE THE RANKS ARE" if report.overview.status == "running" else "WHERE THE RANKS LAST WERE"
        lines += [Text(), Text.assemble((title, "bold"), "  ", states.freshness(report, ranks))]
        lines += stacks.folded(ranks, report.suspect_ranks, width, terminal.SCREEN_LINES - len(lines))
    console.print(Text("\n").join(lines))


def _summary(report: Report, width: int) -> list[Text]:
    """How the run ended, or that all is well."""
    lines, run = [Text()], report.overview.run
    if report.suspect:
        lines += terminal.wrapped(verdicts.suspect(report, report.suspect), width, "bold red")
    if cause := report.cause:
        error = terminal.wrapped(_error(cause.text), width, indent=2) if cause.text.strip() else []
        is_cut = len(error) > _ERROR_LINES or "\n" in cause.text.strip()
        hint = "  (`ranktrack show` has the whole text)" * is_cut
        lines.append(Text.assemble(terminal.status(cause.status), f" on rank {cause.rank}", (hint, "dim")))
        lines += error[:_ERROR_LINES]
        if not run.ended and run.host != socket.gethostname() and report.suspect_ranks.get(0) == "stall":
            note = f"rank 0 may only be frozen: run this on {run.host} to tell"
            lines += terminal.wrapped(note, width, "yellow")
    if not report.current:
        lines += terminal.wrapped(_nothing_found(report), width)
    return lines if len(lines) > 1 else []


def _error(text: str) -> str:
    """Of a traceback, the last exception's own line. Its message may go on for many more."""
    lines = text.strip().splitlines()
    frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
    after = lines[frames[-1] :] if frames and lines[0].startswith("Traceback") else lines
    return next((line for line in after if line[:1].strip()), lines[0])


def _nothing_found(report: Report) -> str:
    if not report.ranks:
        return f"This run has not been diagnosed: {states.why_unknown(report)}."
    if report.cause:
        return "No finding explains this ending."
    if report.overview.status == "running" and states.is_stale(report, report.ranks):
        return "Nothing was found, but rank 0 has stopped reporting: it, or its disk, may be frozen."
    if any(entry.found >= report.attempt_began for entry in report.findings):
        return "Nothing is wrong: all that was found is resolved."
    scope = " in the last attempt" * bool(report.findings)
    return f"Nothing is wrong{scope}: no stall, straggler, NaN, outlier or mismatch was found."


def _as_json(report: Report) -> dict[str, Any]:
    return report.overview.as_json() | verdicts.as_json(report) | rank_table.as_json(report)
