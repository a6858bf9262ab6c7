"""The run that `check_backend` delivers: a failed attempt and its resume, with every kind of record.

The values are awkward on purpose: steps repeat and go back, numbers are not finite, and texts look like
markup or formulas. A new kind of record gets a batch here, and a field in `Stored`.
"""

from __future__ import annotations

import math
import wave
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ranktrack._model.records import (
    Annotation,
    Artifact,
    Console,
    Distribution,
    Finding,
    Histogram,
    Image,
    Media,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Provenance,
    Reference,
    Rows,
    Status,
    Text,
)

Batches = list[Sequence[Any]]
"""The argument of each call to `write`."""


def scenario(folder: Path, start: float) -> list[tuple[Status, Batches]]:
    """Writes the run's files into `folder`, and returns how each attempt ends and what it writes."""
    _write_files(folder)
    clock = _Clock(start)
    return [("failed", _first_attempt(folder, clock)), ("finished", _second_attempt(folder, clock))]


def _first_attempt(folder: Path, now: _Clock) -> Batches:
    stall = Finding(kind="stall", ranks=(0,), where="eval.py:3 in <module>", text="no step", time=now())
    nan = Finding(kind="nonfinite", ranks=(1,), step=2, key="odd", text="NaN\n  on rank 1", time=now())
    loss = [(0, 2.0), (1, 1.5), (1, 1.5), (50, 1.0), (41, 0.75)]
    return [
        [Params(values={"lr": 0.5, "model.depth": 4, "amp": True, "data": "né"}, time=now())],
        [Provenance(values={"command": "train.py --lr 0.5", "hosts": "node1"}, time=now())],
        _points(now, "train/loss", loss) + _points(now, "acc", [(1, 0.25)]),
        _points(now, "odd", [(0, math.nan), (1, math.inf), (2, -math.inf), (3, 0.0)]),
        [
            Console(text="épocha 1\n", stream="stdout", offset=0, time=now()),
            Console(text="careful\n", stream="stderr", offset=10, time=now()),
        ],
        [_KindFromTheFuture(now())],
        [Artifact(name="model.pt", path=folder / "one", time=now())],
        [Artifact(name="data", path=folder / "set", time=now())],
        [Image(key="val/samples", step=3, path=folder / "red.png", time=now())],
        [Text(name="notes", text="a <b>draft</b>", time=now())],
        [_rows(now, 0, 1, [{"text": "=1+1", "score": 0.5}, {"text": 'é, "a"\n<b>', "score": math.nan}])],
        [_rows(now, 2, 2, [{"text": 7, "score": [1, "a"]}, {"score": True}])],
        [_histogram(now, step=1, counts=(3, 0, 1))],
        *_batch_of_images(folder, now()),
        [Media(key="clip", step=5, path=folder / "clip.gif", time=now(), kind="video", caption="a walk")],
        [Media(key="tone", step=5, path=folder / "tone.wav", time=now(), kind="audio", caption="a hum")],
        [Media(key="page", step=6, path=folder / "page.html", time=now(), kind="html")],
        [Reference(name="checkpoint", uri="file:///gone/step-1", time=now())],
        [Annotation(tags=("added",), notes=None, summary={"val/acc.best": 0.75}, time=now())],
        [Notice(id="stall", finding=stall, alerts=False, time=now())],
        [Notice(id="stall", finding=replace(stall, resolved=True), alerts=False, time=now())],
        [Notice(id="nonfinite", finding=nan, alerts=True, time=now())],
        *_epoch(now, 1),
    ]


def _second_attempt(folder: Path, now: _Clock) -> Batches:
    """Returns records that continue, change or supersede those of the first attempt."""
    summary = {"val/acc.best": 0.5, "test/acc": 0.25, "verdict": "good"}
    return [
        [Params(values={"lr": 0.25, "model.depth": 4}, time=now())],
        _points(now, "train/loss", [(41, 0.5), (42, 0.125)]),
        [Console(text="resumed\n", stream="stdout", offset=18, time=now())],
        [Artifact(name="model.pt", path=folder / "two", time=now())],
        [Text(name="notes", text="final & done", time=now())],
        [_rows(now, 4, 3, [{"text": "resumed", "score": -1}])],
        [_rows(now, 5, 4, [{"text": "wider", "length": 5}])],
        [_histogram(now, step=2, counts=(1, 2, 3))],
        [Reference(name="checkpoint", uri="store://bucket/step-2", time=now())],
        [Annotation(tags=(), notes="# not a *title*\n<b>", summary=summary, time=now())],
        *_epoch(now, 2),
    ]


class _Clock:
    """Gives a later whole second at each call, so that times survive any destination's rounding."""

    def __init__(self, start: float) -> None:
        self._time = float(int(start))

    def __call__(self) -> float:
        self._time += 1
        return self._time


@dataclass(frozen=True)
class _KindFromTheFuture:
    """A kind of record that no backend knows, and that each must ignore."""

    time: float


def _points(now: _Clock, key: str, series: list[tuple[int, float]]) -> list[Point]:
    return [Point(key=key, step=step, value=value, time=now()) for step, value in series]


def _rows(now: _Clock, offset: int, step: int, cells_by_rank: list[dict[str, Any]]) -> Rows:
    rows = [{"step": step, "rank": rank, **cells} for rank, cells in enumerate(cells_by_rank)]
    return Rows(key="val/answers", rows=rows, offset=offset, time=now())


def _histogram(now: _Clock, step: int, counts: tuple[int, int, int]) -> Distribution:
    count = sum(counts)
    edges = (1.0, 2.0, 3.0, 4.0)
    histogram = Histogram(count=count, sum=2.5 * count, min=1.0, max=4.0, edges=edges, counts=counts)
    return Distribution(key="returns", step=step, histogram=histogram, time=now())


def _batch_of_images(folder: Path, time: float) -> Batches:
    """Returns the pictures of one call, which share their key, step and time."""
    first = Image(key="val/batch", step=4, path=folder / "red.png", time=time, caption="a *cat* <b>")
    second = replace(first, path=folder / "blue.png", caption="né", index=1)
    return [[first], [second]]


def _epoch(now: _Clock, number: int) -> Batches:
    """Returns the definition of a metric's axis, and a point of both the metric and the axis."""
    definition = MetricDefinition(pattern="val/acc", x="epoch", best="max", time=now())
    metric = Point(key="val/acc", step=50 * number, value=0.5, time=now())
    axis = replace(metric, key="epoch", value=float(number))
    return [[definition], [metric, axis]]


def _write_files(folder: Path) -> None:
    import PIL.Image

    for name, content in {"one": b"\0one", "two": b"two", "set/a.txt": b"a", "set/sub/b.txt": b"b"}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    for name, colour in {"red.png": "red", "blue.png": "blue", "clip.gif": "green"}.items():
        PIL.Image.new("RGB", (3, 2), colour).save(folder / name)
    (folder / "page.html").write_text("<p>a <b>page</b></p>")
    with wave.open(str(folder / "tone.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(16)))
