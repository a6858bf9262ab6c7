"""Help for tests: a backend in memory, and the scenario that every backend should pass."""

from __future__ import annotations

import io
import math
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any

from ranktrack._model.records import (
    Artifact,
    Backend,
    Console,
    Image,
    Params,
    Point,
    Provenance,
    Record,
    RunInfo,
    Status,
    Text,
)

__all__ = ["MemoryBackend", "Stored", "check_backend"]


@dataclass(kw_only=True)
class Stored:
    """What a backend holds for one run."""

    name: str | None = None
    project: str | None = None
    tags: list[str] = field(default_factory=list)
    status: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    """The latest value of each."""
    provenance: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    times: dict[str, list[float]] = field(default_factory=dict)
    """The time of each point in `metrics`."""
    console: str = ""
    artifacts: dict[str, bytes] = field(default_factory=dict)
    """The latest content of each file. Those in a folder are named `<artifact>/<path>`."""
    images: dict[str, list[tuple[int, bytes]]] = field(default_factory=dict)
    """Steps and PNG files."""
    texts: dict[str, str] = field(default_factory=dict)


class MemoryBackend(Stored):
    """Pass one to `make_tracker`, and after `finish` look at the fields that it has from `Stored`."""

    def __init__(self) -> None:
        super().__init__()
        self._destination = uuid.uuid4().hex

    def destination(self, info: RunInfo) -> str:
        return self._destination

    def open(self, info: RunInfo) -> None:
        self.name, self.project, self.tags, self.status = info.name, info.project, list(info.tags), "running"

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            match record:
                case Point():
                    self.metrics.setdefault(record.key, []).append((record.step, record.value))
                    self.times.setdefault(record.key, []).append(record.time)
                case Params():
                    self.params.update(record.values)
                case Provenance():
                    self.provenance.update(record.values)
                case Console():
                    self.console += record.text
                case Artifact():
                    self._replace(PurePosixPath(record.name), record.path)
                case Image():
                    self.images.setdefault(record.key, []).append((record.step, record.path.read_bytes()))
                case Text():
                    self.texts[record.name] = record.text

    def flush(self) -> None:
        pass

    def close(self, status: Status) -> None:
        self.status = status

    def _replace(self, name: PurePosixPath, path: Path) -> None:
        for old in [file for file in self.artifacts if PurePosixPath(file).is_relative_to(name)]:
            del self.artifacts[old]
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            self.artifacts[str(name / file.relative_to(path))] = file.read_bytes()


def check_backend(
    make: Callable[[], Backend],
    read: Callable[[RunInfo], Stored],
    *,
    options: Mapping[str, Any] | None = None,
    skip: Collection[str] = (),
) -> None:
    """Deliver a run that fails and is then resumed, and raise `AssertionError` for what `read` lacks.

    `make` is called for each of the two attempts. `skip` names the fields of `Stored` that the
    destination has no place for. Params may come back as text, and infinity as a huge number.
    """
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
        statuses: tuple[Status, ...] = ("failed", "finished")
        for status, batches in zip(statuses, _attempts(info.dir, info.time), strict=True):
            for backend in (expected, make()):
                backend.open(info)
                for batch in batches:
                    backend.write(batch)
                backend.flush()
                backend.close(status)
            stored = read(info)
            for name in (each.name for each in fields(Stored) if each.name not in skip):
                found, wanted = getattr(stored, name), getattr(expected, name)
                if _comparable(name, found) != _comparable(name, wanted):
                    raise AssertionError(f"{name} of the {status} run: expected {wanted!r}, found {found!r}")


@dataclass(frozen=True)
class _KindFromTheFuture:
    time: float


def _attempts(folder: Path, start: float) -> list[list[Sequence[Any]]]:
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


def _comparable(name: str, value: Any) -> Any:
    match name:
        case "tags":
            return sorted(value)
        case "params":
            return {key: str(item).lower() for key, item in value.items()}
        case "metrics":
            return {key: [(step, _number(x)) for step, x in series] for key, series in value.items()}
        case "times":
            return {key: [round(moment) for moment in series] for key, series in value.items()}
        case "images":
            return {key: [(step, _pixels(png)) for step, png in series] for key, series in value.items()}
    return value


def _number(value: float) -> float | str:
    return "nan" if math.isnan(value) else max(-1e38, min(1e38, value))


def _pixels(png: bytes) -> tuple[tuple[int, int], bytes]:
    import PIL.Image

    with PIL.Image.open(io.BytesIO(png)) as picture:
        return picture.size, picture.convert("RGB").tobytes()
