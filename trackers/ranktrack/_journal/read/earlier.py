"""Reads what a W&B script gets back when it continues a run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ranktrack._journal.read import segments, summary
from ranktrack._journal.read.contents import Contents
from ranktrack._journal.read.point_store import NO_LIMIT
from ranktrack._journal.read.replay import Replay
from ranktrack._model import cells, earlier
from ranktrack._model.arrays import is_last
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import AtStep
from ranktrack._model.sources import OWN_PREFIXES, WANDB, source_of, tag_of

_RANKTRACKS_PICTURE = "findings/ranks"


def read_earlier(folder: Path, up_to_step: int | None = None, stop: float = math.inf) -> EarlierRun:
    """With `up_to_step`, the run as a rewind or a fork at that step finds it. `stop` is a journal offset."""
    run = summary.load(folder)
    replay = Replay(folder, read_only=True).advance(stop).with_stored_keys()
    contents = replay.contents
    names = _wandb_names(contents, [*replay.metrics.keys, *contents.record_keys()])
    keys = [key for key in replay.metrics.keys if key in names]
    pages = replay.pages(keys, kept_to=NO_LIMIT if up_to_step is None else up_to_step)
    last_pages = pages[is_last(pages["key"])] if len(pages) else pages
    totals = segments.totals(pages) if len(pages) else pages

    def by_name(some: segments.Pages, field: str) -> dict[str, float]:
        pairs = zip(some["key"].tolist(), some[field].tolist(), strict=True)
        return {names[keys[number]]: value for number, value in pairs}

    if up_to_step is None:
        up_to_step = max([int(np.max(pages["high_step"], initial=-1)), *_record_steps(replay, names)])
    annotated = cells.restored(contents.annotated)
    return EarlierRun(
        run_id=run.id,
        name=run.name,
        tags=run.tags,
        notes=run.notes,
        next_step=up_to_step + 1,
        config=_config(contents),
        last=by_name(last_pages, "last_value"),
        lowest=_without_nan(by_name(totals, "min")),
        highest=_without_nan(by_name(totals, "max")),
        annotated={names[key]: value for key, value in annotated.items() if key in names},
        artifacts=list(contents.artifact_paths(folder)),
        kept=_restored(contents.wandb_state),
    )


def _wandb_names(contents: Contents, keys: Iterable[str]) -> dict[str, str]:
    """What W&B calls each of its stored keys. Before format 3, only a key's name hints at its source."""
    adopted = contents.names.adopted
    with_sources = {key: adopted.get(key, key) for key in keys}
    names = {key: tag_of(sent) for key, sent in with_sources.items() if source_of(sent) == WANDB}
    if not contents.has_keys_without_sources:
        return names
    old = [key for key, sent in with_sources.items() if not source_of(sent)]
    beside_tracker = [key for key in old if key.startswith("wandb/")]
    if beside_tracker:
        return {key: key.removeprefix("wandb/") for key in beside_tracker} | names
    others = (*OWN_PREFIXES, "tensorboard/", _RANKTRACKS_PICTURE)
    return {key: key for key in old if not key.startswith(others)} | names


def _record_steps(replay: Replay, keys: dict[str, str]) -> Iterator[int]:
    """Steps of the tables, histograms and files that survive, among them the highest."""
    contents = replay.contents
    for by_key in (contents.images, contents.media):
        yield from (entry.step for key in by_key.keys() & keys for entry in by_key[key])
    highest = [*contents.table_steps.items(), *contents.histogram_steps.items()]
    if not replay.metrics.is_rewound:
        yield from (step for key, step in highest if key in keys)
    elif any(key in keys for key, _ in highest):
        yield from (e.step or 0 for e in replay.entries() if isinstance(e, AtStep) and e.key in keys)


def _config(contents: Contents) -> dict[str, Any]:
    leaves = contents.config
    if leaves is None and contents.has_keys_without_sources:
        own = {name: value for name, value in contents.params.items() if not name.startswith("tensorboard/")}
        leaves = earlier.guessed_leaves(own)
    return earlier.config_of(leaves or [], contents.params)


def _restored(state: Any) -> Any:
    if isinstance(state, list):
        return list(map(_restored, state))
    if not isinstance(state, dict):
        return state
    if state in ({"float": "nan"}, {"float": "inf"}, {"float": "-inf"}):
        return float(state["float"])
    return {name: _restored(item) for name, item in state.items()}


def _without_nan(values: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if not math.isnan(value)}
