"""Reads what a W&B script gets back when it continues a run: its config, its summary and its next step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ranktrack._journal.read import segments, summary
from ranktrack._journal.read.contents import Contents
from ranktrack._journal.read.replay import Replay
from ranktrack._model import cells
from ranktrack._model.earlier import EarlierRun, config_of, guessed_leaves
from ranktrack._model.entries import AtStep
from ranktrack._model.sources import OWN_PREFIXES, WANDB, source_of, tag_of

_NOT_FROM_WANDB = (*OWN_PREFIXES, "tensorboard/", "findings/ranks")
"""In formats 1 and 2, keys with these prefixes were ranktrack's own or a `SummaryWriter`'s."""


def read_earlier(folder: Path, up_to_step: int | None = None, stop: float = math.inf) -> EarlierRun:
    """Reads the journal up to the offset `stop`.

    With `up_to_step`, it returns the run as a rewind or a fork at that step finds it.
    """
    run = summary.load(folder)
    replay = Replay(folder, read_only=True).advance(stop).with_stored_keys()
    contents = replay.contents
    names = _wandb_names(contents, [*replay.metrics.keys, *contents.record_keys()])
    keys = [key for key in replay.metrics.keys if key in names]
    pages = replay.pages(keys, kept_to=up_to_step)
    totals = segments.totals(pages)

    def by_name(one_page_a_key: segments.Pages, field: str) -> dict[str, float]:
        pairs = zip(one_page_a_key["key"].tolist(), one_page_a_key[field].tolist(), strict=True)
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
        last=by_name(segments.last_pages(pages), "last_value"),
        lowest=_without_nan(by_name(totals, "min")),
        highest=_without_nan(by_name(totals, "max")),
        annotated={names[key]: value for key, value in annotated.items() if key in names},
        artifacts=list(contents.artifact_paths(folder)),
        kept=_with_floats(contents.wandb_state),
    )


def _wandb_names(contents: Contents, keys: Iterable[str]) -> dict[str, str]:
    """Picks the stored keys that W&B has logged, and returns what the script called each."""
    adopted = contents.names.adopted
    with_sources = {key: adopted.get(key, key) for key in keys}
    names = {key: tag_of(full) for key, full in with_sources.items() if source_of(full) == WANDB}
    if not contents.has_keys_without_sources:
        return names

    # In formats 1 and 2, only a key's name hints at its source. W&B's keys had a prefix if the script also
    # had a tracker of its own.
    old = [key for key, full in with_sources.items() if not source_of(full)]
    prefixed = [key for key in old if key.startswith("wandb/")]
    if prefixed:
        return {key: key.removeprefix("wandb/") for key in prefixed} | names
    return {key: key for key in old if not key.startswith(_NOT_FROM_WANDB)} | names


def _record_steps(replay: Replay, names: dict[str, str]) -> Iterator[int]:
    """Yields steps of W&B's surviving tables, histograms and files, among which is the highest."""
    contents = replay.contents
    for by_key in (contents.images, contents.media):
        for key in by_key.keys() & names:
            yield from (entry.step for entry in by_key[key])

    all_highest = [*contents.table_steps.items(), *contents.histogram_steps.items()]
    highest = [step for key, step in all_highest if key in names]
    if not (highest and replay.metrics.is_rewound):
        yield from highest
        return
    # Those steps may be abandoned, and only the journal tells which ones survive.
    for entry in replay.entries():
        if isinstance(entry, AtStep) and entry.key in names:
            yield entry.step or 0


def _config(contents: Contents) -> dict[str, Any]:
    leaves = contents.config
    if leaves is None and contents.has_keys_without_sources:
        own = {name: value for name, value in contents.params.items() if not name.startswith("tensorboard/")}
        leaves = guessed_leaves(own)
    return config_of(leaves or [], contents.params)


def _with_floats(state: Any) -> Any:
    """Restores NaN and infinity, at any depth, from the form that the journal gives them."""
    if isinstance(state, list):
        return list(map(_with_floats, state))
    if not isinstance(state, dict):
        return state
    if state in ({"float": "nan"}, {"float": "inf"}, {"float": "-inf"}):
        return float(state["float"])
    return {name: _with_floats(item) for name, item in state.items()}


def _without_nan(values: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if not math.isnan(value)}
