"""Reads what a W&B script gets back when it continues a run."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from ranktrack._journal import segments, summary
from ranktrack._journal.replay import Replay
from ranktrack._model import cells
from ranktrack._model.earlier import Earlier


def read_earlier(folder: Path, up_to_step: int | None = None, stop: float = math.inf) -> Earlier:
    """With `up_to_step`, the run as a rewind or a fork at that step finds it."""
    run = summary.load(folder)
    replay = Replay(folder, read_only=True).advance(stop)
    last = {key: point for key, point in replay.metrics.last().items() if _is_wandbs(key)}
    keys = list(last)
    totals = segments.totals(replay.pages(keys)) if keys else ()
    last_step = max((step for step, _ in last.values()), default=-1)
    return Earlier(
        run_id=run.id,
        name=run.name,
        tags=run.tags,
        notes=run.notes,
        next_step=1 + (last_step if up_to_step is None else up_to_step),
        config=_nested(replay.contents.params),
        last={key: value for key, (_, value) in last.items()},
        lowest={key: float(total["min"]) for key, total in zip(keys, totals, strict=True)},
        highest={key: float(total["max"]) for key, total in zip(keys, totals, strict=True)},
        annotated=cells.restored(replay.contents.annotated),
        artifacts=list(replay.contents.artifact_paths(folder)),
    )


def _is_wandbs(key: str) -> bool:
    return not key.startswith(("system/", "tensorboard/"))


def _nested(params: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in params.items():
        *sections, last = name.split(".")
        section = tree
        for part in sections:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[last] = value
    return tree
