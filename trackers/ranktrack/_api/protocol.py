"""The `Tracker` protocol."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Protocol, runtime_checkable

from ranktrack._model.aggregations import Reduce
from ranktrack._model.records import AlertLevel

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

    @property
    def urls(self) -> dict[str, str]:
        """Where the run can be seen, for each backend that has opened. Off rank 0, only with `defer`."""

    def start_run(
        self,
        backend: str | Sequence[str] | None = None,
        *,
        project: str | None = None,
        name: str | None = None,
        tags: str | Iterable[str] | None = None,
        group: str | None = None,
        notes: str | None = None,
        run_id: str | None = None,
        fork: str | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        previous: FinalStatus = "finished",
    ) -> None:
        """For a tracker made with `defer`: the first call names its run, and each later one starts another.

        One rank may call it, or all. The arguments are added to `make_tracker`'s, and `previous` is the
        status of the run that ends.
        """

    def log_params(self, params: object, *, any_rank: bool = False) -> None:
        """A mapping, dataclass, Namespace, OmegaConf or pydantic object: flattened, with secrets masked.

        Here and below, rank 0's call alone counts, unless it has `any_rank`.
        """

    def log_metrics(
        self, values: Mapping[str, Any], step: int | None = None, *, weight: Any = 1, reduce: Reduce = "mean"
    ) -> None:
        """Add to the points (key, step), which reduce all that any rank logs for them. Never waits."""

    def end_points(self) -> None:
        """What this rank logs next for a key and the step that it is at starts a second point there."""

    def rewind(self, step: int) -> None:
        """After loading an older checkpoint: what earlier attempts logged beyond `step` is abandoned.

        Nothing is deleted. The call counts whichever rank makes it.
        """

    def all_reduce(self, *, timeout: float = 600) -> dict[str, float]:
        """Each key over all ranks since the last call, the same everywhere. Every rank must call it."""

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Times a part of the step as `time/NAME`, in seconds. On a GPU it is the device's time."""

    def check_same(self, key: str, value: Any, step: int) -> None:
        """A number, tensor or module that must be equal on all ranks. A difference becomes a finding."""

    def log_table(self, key: str, rows: Any, step: int | None = None) -> None:
        """Append this rank's rows: a list of mappings, a mapping of columns or a DataFrame. Never waits."""

    def log_histogram(self, key: str, values: Any, step: int | None = None) -> None:
        """Add to the histogram (key, step), which has all that any rank logs for it. Never waits."""

    def define_metric(
        self, pattern: str, *, x: str | None = None, best: Literal["min", "max"] | None = None
    ) -> None:
        """For the keys that match a shell pattern: the key that is their x axis, and which value is best."""

    def annotate(
        self,
        *,
        tags: str | Iterable[str] = (),
        notes: str | None = None,
        summary: Mapping[str, Any] | None = None,
    ) -> None:
        """Add tags, replace the notes, and set values for the run's row in a list of runs."""

    def log_artifact(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        copy: bool = True,
        any_rank: bool = False,
    ) -> None:
        """A file or folder as it is now. The same name again supersedes it.

        Without `copy`, it records only where a path or URI is, and does so on any rank.
        """

    def log_image(
        self, key: str, image: Any, step: int | None = None, *, caption: Any = None, any_rank: bool = False
    ) -> None:
        """A tensor, array, PIL image, matplotlib figure or path; or a list or batch, with a caption each."""

    def log_media(
        self,
        key: str,
        path: str | os.PathLike[str],
        step: int | None = None,
        *,
        caption: str | None = None,
        any_rank: bool = False,
    ) -> None:
        """A video, GIF, sound or HTML file, by its suffix."""

    def log_text(
        self, name: str, text: str, *, any_rank: bool = False, alert: AlertLevel | None = None
    ) -> None:
        """With `alert`, the backends that can call a person do so."""

    def flush(self) -> None:
        """Hand on what this rank has logged; waits up to two seconds for rank 0 to have it."""

    def finish(self, status: FinalStatus | None = None) -> None:
        """End this rank's part, in bounded time. By default an exception being handled sets the status."""

    def __enter__(self) -> Tracker: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None: ...
