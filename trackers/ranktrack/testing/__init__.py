"""Help for tests: a backend in memory, and the scenario that every backend should pass.

`check_backend` writes the records of `_scenario` to a backend and to a `MemoryBackend`, and compares the two.
"""

from __future__ import annotations

import io
import json
import math
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ranktrack._model.backend import Backend
from ranktrack._model.records import RunInfo
from ranktrack.testing._memory import MemoryBackend, Stored
from ranktrack.testing._scenario import scenario

__all__ = ["MemoryBackend", "Stored", "check_backend"]


_AGE_OF_RUN = 3600
"""The run began this many seconds ago, which reveals a backend that stores the time of delivery."""
_LARGEST_NUMBER = 1e38
"""Larger values count as infinite, since some destinations keep only 32-bit floats."""


def check_backend(
    make: Callable[[], Backend],
    read: Callable[[RunInfo], Stored],
    *,
    options: Mapping[str, Any] | None = None,
    skip: Collection[str] = (),
) -> None:
    """Deliver a run that fails and is then resumed, and raise `AssertionError` for what `read` lacks.

    The run has every kind of record. `make` is called for each of its two attempts, and `read` after each.
    `skip` names the fields of `Stored` that the destination has no place for. Params and cells may come back
    as text, and infinity as a huge number. Of a histogram, only the count and roughly the extremes are
    compared. `options` become the run's `info.options`. No test framework is needed.
    """
    expected = MemoryBackend()
    names = [field.name for field in fields(Stored)]
    for name in skip:
        if name not in names:
            raise ValueError(
                f"skip has {name!r}, which is no field of Stored: choose from {', '.join(names)}"
            )
    compared = [name for name in names if name not in skip]
    with tempfile.TemporaryDirectory() as scratch:
        info = RunInfo(
            id=f"contract-{uuid.uuid4().hex[:12]}",
            name="first try",
            project="contract",
            tags=("small", "cpu"),
            group="trials",
            notes="a first note",
            time=time.time() - _AGE_OF_RUN,
            dir=Path(scratch),
            options=options or {},
            warn=lambda text: None,
        )
        for status, batches in scenario(info.dir, info.time):
            for backend in (expected, make()):
                backend.open(info)
                for batch in batches:
                    backend.write(batch)
                backend.flush()
                backend.close(status)
            stored = read(info)
            for name in compared:
                found = getattr(stored, name)
                wanted = getattr(expected, name)
                if _comparable(name, found) != _comparable(name, wanted):
                    raise AssertionError(f"{name} of the {status} run: expected {wanted!r}, found {found!r}")


def _comparable(name: str, value: Any) -> Any:
    """Returns the value of the field `name` without the differences that a destination is allowed."""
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
        case "histograms":  # Every destination has buckets of its own.
            return {
                key: {step: (h.count, round(h.min), round(h.max)) for step, h in by_step.items()}
                for key, by_step in value.items()
            }
    return value


def _cells(row: Mapping[str, Any]) -> dict[str, str]:
    """Returns a row's cells as text, without the empty ones.

    A missing cell may come back as None or empty.
    """
    texts = {column: x if isinstance(x, str) else json.dumps(x) for column, x in row.items() if x is not None}
    return {column: text.lower() for column, text in texts.items() if text}


def _number(value: float) -> float | str:
    return "nan" if math.isnan(value) else max(-_LARGEST_NUMBER, min(_LARGEST_NUMBER, value))


def _pixels(png: bytes) -> tuple[tuple[int, int], bytes]:
    """Returns a picture's size and pixels, since a destination may encode it anew."""
    import PIL.Image

    with PIL.Image.open(io.BytesIO(png)) as picture:
        return picture.size, picture.convert("RGB").tobytes()
