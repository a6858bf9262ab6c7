"""The `Tracker` protocol, and the one class behind it."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Protocol, runtime_checkable

from ranktrack._api.placement import Placement
from ranktrack._api.session import Session
from ranktrack._capture.exits import current_error
from ranktrack._capture.images import to_png
from ranktrack._journal import files
from ranktrack._model import params as param_rules
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import Masker
from ranktrack._model.text import checked_key, checked_path, cut, encodable
from ranktrack._worker.values import checked_step

MAX_TEXT_LENGTH = 10_000_000
Reduce = Literal["mean", "sum", "min", "max"]
FinalStatus = Literal["finished", "failed", "killed"]


@runtime_checkable
class Tracker(Protocol):
    """What `make_tracker` returns, on every rank and in every mode. It may gain members."""

    @property
    def rank(self) -> int:
        """The global rank. Raises, like the next two, while only a future process group can tell."""

    @property
    def world_size(self) -> int: ...

    @property
    def is_writer(self) -> bool:
        """Whether this is global rank 0, which has the run and the backends."""

    @property
    def run_id(self) -> str | None:
        """Off rank 0 it may be None until the first `all_reduce`."""

    @property
    def run_dir(self) -> Path | None:
        """The run folder; None off rank 0 and in disabled mode."""

    def log_params(self, params: object) -> None:
        """A mapping, dataclass, Namespace, OmegaConf or pydantic object: flattened, with secrets masked."""

    def log_metrics(
        self, values: Mapping[str, Any], step: int | None = None, *, weight: Any = 1, reduce: Reduce = "mean"
    ) -> None:
        """Add to the points (key, step), which reduce all that any rank logs for them. Never waits."""

    def all_reduce(self, *, timeout: float = 600) -> dict[str, float]:
        """Each key over all ranks since the last call, the same everywhere. Every rank must call it."""

    def log_artifact(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        """A file or folder as it is now. The same name again supersedes it."""

    def log_image(self, key: str, image: Any, step: int | None = None) -> None:
        """A tensor, array, PIL image, matplotlib figure or path."""

    def log_text(self, name: str, text: str) -> None: ...

    def flush(self) -> None:
        """Hand on what this rank has logged; waits up to two seconds for rank 0 to have it."""

    def finish(self, status: FinalStatus | None = None) -> None:
        """End this rank's part, in bounded time. By default an exception being handled sets the status."""

    def __enter__(self) -> Tracker: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None: ...


class RankTracker:
    def __init__(self, session: Session) -> None:
        self._session = session
        if session.place.group or session.place.world_size == 1:
            self._go_direct()

    def _go_direct(self) -> None:
        vars(self)["log_metrics"] = self._session.pump.buffer.log

    def log_metrics(
        self, values: Mapping[str, Any], step: int | None = None, *, weight: Any = 1, reduce: Reduce = "mean"
    ) -> None:
        # Only until there is a group: one may come and go between two looks of the background thread.
        self._session.place.look()
        if self._session.place.group:
            self._go_direct()
        self._session.pump.buffer.log(values, step, weight=weight, reduce=reduce)

    @property
    def rank(self) -> int:
        self._session.locate()
        if (rank := self._session.place.rank) is None:
            raise TrackerError(
                "the rank is not known before init_process_group: ask later, or pass rank= to make_tracker"
            )
        return rank

    @property
    def world_size(self) -> int:
        return max(self.rank + 1, self._session.place.world_size or 1)

    @property
    def is_writer(self) -> bool:
        return not self._session.is_inert and self.rank == 0

    @property
    def run_id(self) -> str | None:
        self._session.identify()
        return self._session.run_id

    @property
    def run_dir(self) -> Path | None:
        self._session.identify()
        return self._session.run_dir

    def log_params(self, params: object) -> None:
        values = param_rules.flatten(params, self._session.masker)
        if self._session.wants_files() and values:
            self._session.keep({"kind": "params", "values": values})

    def all_reduce(self, *, timeout: float = 600) -> dict[str, float]:
        if not isinstance(timeout, int | float) or math.isnan(timeout) or timeout < 0:
            raise TrackerError(f"timeout={timeout!r} must be a number of seconds")
        return self._session.all_reduce(timeout)

    def log_artifact(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        if not isinstance(path, str | os.PathLike) or path == "":
            raise TrackerError(f"log_artifact needs the path of a file or folder, not {cut(repr(path), 80)}")
        source = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 - a link keeps its own name
        name = checked_path(source.name if name is None else name, "artifact name")
        session = self._session
        if not session.wants_files():
            return
        if not (os.access(source, os.R_OK) and (source.is_file() or source.is_dir())):
            if session.place.rank is None:  # it may be that only rank 0 has the file
                session.keep(
                    {"kind": "warning", "text": f"the artifact {source} did not exist, and is not stored"}
                )
                return
            raise TrackerError(
                f"the artifact {source} is not a readable file or folder: save it first, on rank 0"
            )
        session.keep({"kind": "artifact", "name": name}, lambda to: files.copy(source, to), name)

    def log_image(self, key: str, image: Any, step: int | None = None) -> None:
        key = checked_key(key, "image key")
        step = None if step is None else checked_step(step, repr(key))
        if self._session.wants_files():
            png = to_png(image, key)
            self._session.keep(
                {"kind": "image", "key": key, "step": step}, lambda to: to.write_bytes(png), "image.png"
            )

    def log_text(self, name: str, text: str) -> None:
        name = checked_path(name, "text name")
        if not isinstance(text, str):
            raise TrackerError(f"the text {name!r} must be a string, not {type(text).__name__}")
        if self._session.wants_files():
            text = encodable(self._session.masker.text(cut(text, MAX_TEXT_LENGTH)))
            self._session.keep({"kind": "text", "name": name, "text": text})

    def flush(self) -> None:
        if not self._session.is_inert:
            self._session.flush()

    def finish(self, status: FinalStatus | None = None) -> None:
        if status not in (None, "finished", "failed", "killed"):
            raise TrackerError(f"status={status!r} is not known: choose from finished, failed, killed")
        if not self._session.is_inert:
            self._session.finish(status, current_error())

    def __enter__(self) -> Tracker:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not self._session.is_inert:
            self._session.finish(None, error)

    def __reduce__(self) -> tuple[Any, ...]:
        session = self._session
        return inert_copy, (session.place.rank, session.place.world_size, self.run_id, self.run_dir)


def inert_copy(rank: int | None, world_size: int | None, run_id: str | None, run_dir: Path | None) -> Tracker:
    session = Session(Placement.fixed(rank or 0, world_size), "", run_id, Masker())
    session.run_dir = run_dir
    session.make_inert()
    return RankTracker(session)
