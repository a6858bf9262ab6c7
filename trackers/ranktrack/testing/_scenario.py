"""The records of the contract: for each of two attempts, the batches that are written."""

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
    Record,
    Reference,
    Rows,
    Text,
)


@dataclass(frozen=True)
class _KindFromTheFuture:
    time: float


def first_kinds(folder: Path, start: float) -> list[list[Sequence[Any]]]:
    """Version 1. It never changes, since released plugins pass it."""
    import PIL.Image

    for name, content in {"one": b"\0one", "two": b"two", "set/a.txt": b"a", "set/sub/b.txt": b"b"}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    PIL.Image.new("RGB", (3, 2), "red").save(folder / "red.png")
    clock = (float(int(start) + second) for second in range(1, 1000))

    def points(key: str, *series: tuple[int, float]) -> list[Point]:
        return [Point(key=key, step=step, value=value, time=next(clock)) for step, value in series]

    first: list[Sequence[Any]] = [
        [Params(values={"lr": 0.5, "model.depth": 4, "amp": True, "data": "né"}, time=next(clock))],
        [Provenance(values={"command": "train.py --lr 0.5", "hosts": "node1"}, time=next(clock))],
        points("train/loss", (0, 2.0), (1, 1.5), (1, 1.5), (50, 1.0), (41, 0.75)) + points("acc", (1, 0.25)),
        points("odd", (0, math.nan), (1, math.inf), (2, -math.inf), (3, 0.0)),
        [
            Console(text="épocha 1\n", stream="stdout", offset=0, time=next(clock)),
            Console(text="careful\n", stream="stderr", offset=10, time=next(clock)),
        ],
        [_KindFromTheFuture(next(clock))],
        [Artifact(name="model.pt", path=folder / "one", time=next(clock))],
        [Artifact(name="data", path=folder / "set", time=next(clock))],
        [Image(key="val/samples", step=3, path=folder / "red.png", time=next(clock))],
        [Text(name="notes", text="a <b>draft</b>", time=next(clock))],
    ]
    second: list[Sequence[Any]] = [
        [Params(values={"lr": 0.25, "model.depth": 4}, time=next(clock))],
        points("train/loss", (41, 0.5), (42, 0.125)),
        [Console(text="resumed\n", stream="stdout", offset=18, time=next(clock))],
        [Artifact(name="model.pt", path=folder / "two", time=next(clock))],
        [Text(name="notes", text="final & done", time=next(clock))],
    ]
    return [first, second]


def later_kinds(folder: Path, start: float) -> list[list[Sequence[Any]]]:
    """What version 2 adds. It uses the files of `first_kinds`."""
    import PIL.Image

    PIL.Image.new("RGB", (3, 2), "blue").save(folder / "blue.png")
    PIL.Image.new("RGB", (3, 2), "green").save(folder / "clip.gif")
    (folder / "page.html").write_text("<p>a <b>page</b></p>")
    with wave.open(str(folder / "tone.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(16)))
    clock = (float(int(start) + second) for second in range(1000, 2000))

    def rows(offset: int, step: int, *cells: dict[str, Any]) -> Rows:
        rows = [{"step": step, "rank": rank, **row} for rank, row in enumerate(cells)]
        return Rows(key="val/answers", rows=rows, offset=offset, time=next(clock))

    def histogram(step: int, *counts: int) -> Distribution:
        edges = (1.0, 2.0, 3.0, 4.0)
        count = sum(counts)
        whole = Histogram(count=count, sum=2.5 * count, min=1.0, max=4.0, edges=edges, counts=counts)
        return Distribution(key="returns", step=step, histogram=whole, time=next(clock))

    def epoch(number: int) -> list[Record]:
        axis = MetricDefinition(pattern="val/acc", x="epoch", best="max", time=next(clock))
        when = next(clock)
        values = {"val/acc": 0.5, "epoch": float(number)}
        return [axis, *(Point(key=key, step=50 * number, value=x, time=when) for key, x in values.items())]

    def notice(finding: Finding, *, alerts: bool = False) -> Notice:
        return Notice(id=finding.kind, finding=finding, alerts=alerts, time=next(clock))

    pause = Finding(kind="stall", ranks=(0,), where="eval.py:3 in <module>", text="no step", time=next(clock))
    nan = Finding(kind="nonfinite", ranks=(1,), step=2, key="odd", text="NaN\n  on rank 1", time=next(clock))
    batch = next(clock)
    both = {"red.png": "a *cat* <b>", "blue.png": "né"}
    first: list[Record] = [
        rows(0, 1, {"text": "=1+1", "score": 0.5}, {"text": 'é, "a"\n<b>', "score": math.nan}),
        rows(2, 2, {"text": 7, "score": [1, "a"]}, {"score": True}),
        histogram(1, 3, 0, 1),
        *(
            Image(key="val/batch", step=4, path=folder / name, time=batch, caption=caption, index=index)
            for index, (name, caption) in enumerate(both.items())
        ),
        Media(key="clip", step=5, path=folder / "clip.gif", time=next(clock), kind="video", caption="a walk"),
        Media(key="tone", step=5, path=folder / "tone.wav", time=next(clock), kind="audio", caption="a hum"),
        Media(key="page", step=6, path=folder / "page.html", time=next(clock), kind="html"),
        Reference(name="checkpoint", uri="file:///gone/step-1", time=next(clock)),
        Annotation(tags=("added",), notes=None, summary={"val/acc.best": 0.75}, time=next(clock)),
        notice(pause),
        notice(replace(pause, resolved=True)),
        notice(nan, alerts=True),
    ]
    summary = {"val/acc.best": 0.5, "test/acc": 0.25, "verdict": "good"}
    second: list[Record] = [
        rows(4, 3, {"text": "resumed", "score": -1}),
        rows(5, 4, {"text": "wider", "length": 5}),
        histogram(2, 1, 2, 3),
        Reference(name="checkpoint", uri="store://bucket/step-2", time=next(clock)),
        Annotation(tags=(), notes="# not a *title*\n<b>", summary=summary, time=next(clock)),
    ]
    attempts = (first, epoch(1)), (second, epoch(2))
    return [[*([each] for each in records), [axis], points] for records, (axis, *points) in attempts]
