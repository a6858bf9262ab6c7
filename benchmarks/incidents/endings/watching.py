"""Runs one job, and records only what a user can see: the command's JSON, a webhook and exit statuses."""

from __future__ import annotations

import http.server
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from click.testing import CliRunner
from msgspec.structs import replace

from ranktrack._cli import ranktrack

from ..outcome import Outcome, Version, read_ledger, read_steps
from ..plans import Plan
from . import scoring
from .launching import LaunchedJob

_POLL_SECONDS = 0.5
_CALM_POLLS = 6
"""Unless a death is being timed, `why` is asked only at one of so many polls."""
_PATIENCE_SECONDS = {"death": 180, "restart": 240, "leak": 400, "cache": 400, "marathon": 1200}


def watch(plan: Plan, folder: Path, is_cancelled: Callable[[], bool]) -> Outcome:
    outcome = Outcome(plan=plan)
    runs = folder / plan.runs
    with _webhook(outcome) as webhook:
        job = LaunchedJob(plan, folder, f"http://127.0.0.1:{webhook.server_port}/")
        started = time.monotonic()
        polls = 0
        try:
            job.start()
            while not (is_cancelled() or outcome.error or _is_over(job, outcome)):
                webhook.handle_request()
                job.poll()
                polls += 1
                outcome.seconds = round(time.monotonic() - started, 1)
                outcome.events = read_ledger(folder)
                if job.has_ended or polls % _CALM_POLLS == 0 or (plan.family == "death" and outcome.events):
                    _note(outcome, _ask(runs, "why", "latest") or {})
                if outcome.seconds > _PATIENCE_SECONDS[plan.family]:
                    outcome.error = f"the job has not ended after {outcome.seconds} s"
            outcome.steps = read_steps(folder)
            outcome.exit_codes = list(job.exit_codes.values())
            outcome.runs = len(_ask(runs, "ls") or ())
            if plan.family == "marathon":
                outcome.shown = _ask(runs, "show", "latest") or {}
                points = _ask(runs, "export", "latest", "--metric", "loss") or ()
                outcome.points = [(point["step"], point["value"]) for point in points]
            outcome.error = outcome.error or _what_broke(job, outcome)
            if outcome.error:
                outcome.error += f"\n{job.last_output(0)}"
        finally:
            outcome.cpu_seconds = round(job.kill(), 2)
            job.surroundings.close()
    return outcome


def _is_over(job: LaunchedJob, outcome: Outcome) -> bool:
    """A death's cause is read until its time is up, or has stood for a while after the launchers' end."""
    if outcome.plan.family != "death" or outcome.fault_began is None:
        return job.has_ended
    elapsed = time.time() - scoring.died(outcome)
    right_after = scoring.seconds_until_right(outcome)
    if job.has_ended and right_after is not None:
        return elapsed > right_after + outcome.plan.linger_seconds
    return elapsed > scoring.CAUSE_SECONDS + outcome.plan.linger_seconds


def _what_broke(job: LaunchedJob, outcome: Outcome) -> str | None:
    family = outcome.plan.family
    if outcome.fault_began is None:
        return "the job ended before its fault"
    if family not in ("death", "leak"):
        return f"the launcher ended with {outcome.exit_codes}" if any(outcome.exit_codes) else None
    if (job.has_ended and not any(outcome.exit_codes)) or (job.memory and not job.memory.kills):
        return "the fault did not kill the job"
    if family == "leak" and scoring.died(outcome) - outcome.fault_began < 120:
        return "the leak killed the job within two minutes"
    return None


def _ask(runs: Path, *arguments: str) -> Any:
    """Runs the command in this process, which saves its start. It gives None if there is no run yet."""
    result = CliRunner().invoke(ranktrack, [*arguments, "--json", "--dir", str(runs)], catch_exceptions=False)
    return None if result.exit_code else json.loads(result.stdout)


def _note(outcome: Outcome, answer: dict[str, Any]) -> None:
    """Adds what `why` says anew. The cause is a version too, with its reason for a kind."""
    cause = answer.get("cause") or {}
    said = {f"{each['kind']} {each['key']} {each['ranks']}": each for each in answer.get("findings", ())}
    ranks = sorted({cause.get("rank"), *cause.get("ranks", ())} - {None})
    said[scoring.CAUSE] = {**cause, "kind": cause.get("reason") or "none", "ranks": ranks}
    latest = {version.id: version for version in outcome.versions}
    now = time.time()
    for name, each in said.items():
        version = Version(
            id=name,
            what=each["kind"],
            ranks=tuple(each["ranks"]),
            where=each.get("where"),
            text=each.get("text", ""),
            resolved=each.get("resolved", False),
            found=now,
            time=now,
            seen=now,
        )
        if name not in latest or replace(latest[name], found=now, time=now, seen=now) != version:
            outcome.versions.append(version)


def _webhook(outcome: Outcome) -> http.server.HTTPServer:
    """Returns a server that notes each post. Waiting for one is the watcher's sleep."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            post = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            outcome.posts.append((time.time(), post["text"]))
            self.send_response(200)
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.timeout = _POLL_SECONDS
    return server
