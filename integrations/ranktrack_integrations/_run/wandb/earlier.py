"""What a resumed W&B run starts with."""

from __future__ import annotations

from typing import Any, NamedTuple

from ranktrack_integrations._run.tracking import tracking
from ranktrack_integrations._run.wandb.link import next_step


class Earlier(NamedTuple):
    next_step: int
    summary: dict[str, Any]
    config: dict[str, Any]
    artifacts: set[str]


_finished_here: dict[str, Earlier] = {}


def remember(run_id: str, earlier: Earlier) -> None:
    """Its folder may not have all of it yet, or be on another node."""
    _finished_here[run_id] = earlier


def find(run_id: str | None) -> Earlier | None:
    if run_id in _finished_here:
        return _finished_here[run_id]
    run = tracking.read(run_id)
    return Earlier(next_step(run), run.summary, run.params, set(run.artifacts)) if run else None
