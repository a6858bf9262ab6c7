"""Help for tests: a backend in memory, and the scenario that every backend should pass."""

from __future__ import annotations

import io
import json
import math
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ranktrack._model.backend import Backend
from ranktrack._model.records import RunInfo, Status, TrackerError
from ranktrack.testing._memory import MemoryBackend, Stored
from ranktrack.testing._scenario import first_kinds, later_kinds

__all__ = ["MemoryBackend", "Stored", "check_backend"]

_FIELDS = [each.name for each in fields(Stored)]
_FIELDS_OF_VERSION = {1: _FIELDS[: _FIELDS.index("group")], 2: _FIELDS}


def check_backend(
    make: Callable[[], Backend],
    read: Callable[[RunInfo], Stored],
    *,
    options: Mapping[str, Any] | None = None,
    skip: Collection[str] = (),
    version: int = 1,
) -> None:
    """Deliver a run that fails and is then resumed, and raise `AssertionError` for what `read` lacks.

    `make` is called for each of the two attempts. `skip` names the fields of `Stored` that the
    destination has no place for. Params may come back as text, and infinity as a huge number.
    `version=2` adds the kinds of record, and the fields from `group` on, that release 0.1 did not have.
    """
    if version not in _FIELDS_OF_VERSION:
        raise TrackerError(f"the contract has no version {version!r}: choose 1 or 2")
    expected = MemoryBackend()
    with tempfile.TemporaryDirectory() as scratch:
        info = RunInfo(
            id=f"contract-{uuid.uuid4().hex[:12]}",
            name="first try",
            project="contract",
            tags=("small", "cpu"),
            time=time.time() - 3600,
            dir=Path(scratch),
            options=options or {},
            warn=lambda text: None,
        )
        attempts = first_kinds(info.dir, info.time)
        if version > 1:
            info = replace(info, group="trials", notes="a first note")
            attempts = [a + b for a, b in zip(attempts, later_kinds(info.dir, info.time), strict=True)]
        statuses: tuple[Status, ...] = ("failed", "finished")
        for status, batches in zip(statuses, attempts, strict=True):
            for backend in (expected, make()):
                backend.open(info)
                for batch in batches:
                    backend.write(batch)
                backend.flush()
                backend.close(status)
            stored = read(info)
            for name in (name for name in _FIELDS_OF_VERSION[version] if name not in skip):
                found, wanted = getattr(stored, name), getattr(expected, name)
                if _comparable(name, found) != _comparable(name, wanted):
                    raise AssertionError(f"{name} of the {status} run: expected {wanted!r}, found {found!r}")


def _comparable(name: str, value: Any) -> Any:
    match name:
        case "tags":
            return sorted(value)
        case "params" | "summary":
            return {key: str(item).lower() for key, item in value.items()}
        case "metrics":
            return {key: [(step, _number(x)) for step, x in series] for key, series in value.items()}
        case "times":
            return {key: [round(moment) for moment in series] for key, series in value.items()}
        case "images":
            return {key: [(step, _pixels(png)) for step, png in series] for key, series in value.items()}
        case "tables":
            return {key: [_cells(row) for row in rows] for key, rows in value.items()}
        case "histograms":  # every destination has buckets of its own
            return {
                key: {step: (h.count, round(h.min), round(h.max)) for step, h in by_step.items()}
                for key, by_step in value.items()
            }
    return value


def _cells(row: Mapping[str, Any]) -> dict[str, str]:
    """Cells may come back as text, and a missing one as None or empty."""
    texts = {column: x if isinstance(x, str) else json.dumps(x) for column, x in row.items() if x is not None}
    return {column: text.lower() for column, text in texts.items() if text}


def _number(value: float) -> float | str:
    return "nan" if math.isnan(value) else max(-1e38, min(1e38, value))


def _pixels(png: bytes) -> tuple[tuple[int, int], bytes]:
    import PIL.Image

    with PIL.Image.open(io.BytesIO(png)) as picture:
        return picture.size, picture.convert("RGB").tobytes()
