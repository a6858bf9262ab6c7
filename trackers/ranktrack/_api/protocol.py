"""The `Tracker` protocol, whose docstrings are the reference for users. `tracker.py` implements it."""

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
    """What `make_tracker` returns. Every member works on every rank and in every mode, from any thread.

    Bad input raises `TrackerError`, also in disabled mode. No `log_` method synchronises a GPU, or waits for
    another rank unless you log faster than rank 0 can take. You may change or delete what you passed as soon
    as the call returns. Without a `step`, each rank counts its calls for each key, and a resumed run counts
    on. A method that has `any_rank` records only rank 0's calls by default.

    The protocol may gain members.
    """

    @property
    def rank(self) -> int:
        """The global rank.

        Where only a future process group can tell it, as under `mp.spawn`, this raises until then, and so do
        `world_size` and `is_writer`. Pass `rank=` to `make_tracker` if you need them sooner.
        """

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""

    @property
    def is_writer(self) -> bool:
        """Whether this is global rank 0, which has the run and the backends."""

    @property
    def run_id(self) -> str | None:
        """The run's id. On ranks other than 0, it may be None until the first `all_reduce`."""

    @property
    def run_dir(self) -> Path | None:
        """The run folder. It is None on ranks other than 0, and in disabled mode."""

    @property
    def urls(self) -> dict[str, str]:
        """Where the run can be seen, for each backend that has opened so far.

        Backends open in the background. Ranks other than 0 learn their URLs only with `defer=True`.
        """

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
        attach: str | os.PathLike[str] | None = None,
        role: str | None = None,
    ) -> None:
        """Names the run of a tracker that was made with `defer=True`. Each later call starts another run.

        Any one rank may call it, or all. A rank's Nth call puts it in the Nth run, and the lowest rank's
        arguments win. Ranks that never call it follow the latest run, for which it waits up to 3 s.

        The arguments are added to those of `make_tracker`, but backends can be given only by name. `previous`
        is the status of the run that ends. Once a backend has a run, its id and project are fixed: a first
        call with another id then starts a second run, and says so. With `attach`, it adds to that run in
        `role`, as for `make_tracker`.
        """

    def log_params(self, params: object, *, any_rank: bool = False) -> None:
        """Records hyperparameters, flattened to names such as "a.b.c", with their secrets masked.

        `params` may be a mapping, an OmegaConf or ml_collections config, a Namespace, a named tuple, a
        dataclass, an attrs, msgspec or pydantic object, or any other object with attributes. If several ranks
        log one param with `any_rank=True`, the lowest rank's value wins.

        Properties are not read, nor are undeclared attributes that begin with "_". A plain object that is
        nested inside `params` is stored as its text, unless its class's name ends in a word such as Config,
        Args, Options or Settings. A list is cut at 10,000 items.
        """

    def log_metrics(
        self, values: Mapping[str, Any], step: int | None = None, *, weight: Any = 1, reduce: Reduce = "mean"
    ) -> None:
        """Adds values to the points (key, step). A point reduces all that any rank logs for it.

        Ranks may log different keys, in any order, any number of times, or nothing. A rank without a value
        is left out, not counted as zero. In a compiled function, the call causes one graph break.

        A CUDA tensor is copied on the current stream, so make that wait for a tensor from another stream. A
        bad weight on the GPU is reported later, and its values are skipped. During the capture of a CUDA
        graph, a call with CUDA tensors is skipped: log them after each replay. A tensor as `step`, or one on
        another kind of accelerator, is read at once, which synchronises. A DTensor counts as its local value,
        and a partial one raises.

        Args:
            values: Python and NumPy numbers, bools, and tensors of one element. Nested mappings are
                flattened with "/". None is left out, but advances the automatic step.
            step: Ranks that log a key unequally often must pass it. Values that follow each other at one
                step go into one point.
            weight: The values' weight in a mean, such as the batch size. With 0 they are left out.
            reduce: "mean", "sum", "min" or "max", in float64. A NaN makes its point NaN. If a key is logged
                with a second reduction, those values go under "key:reduction", with a warning.
        """

    def end_points(self) -> None:
        """Keeps this rank's later values apart from its earlier ones at the same step, as second points.

        Use it before a second evaluation at one step. It does not reset the totals of `all_reduce`, and
        waits only for logged values that are still on a GPU.
        """

    def rewind(self, step: int) -> None:
        """Abandons what earlier attempts logged beyond `step`. Call it after loading an older checkpoint.

        Nothing is deleted, and in a new run it does nothing. Any rank's call counts, and the lowest step
        wins. With automatic steps, call it on every rank before the first `log_metrics`.
        """

    def all_reduce(self, *, timeout: float = 600) -> dict[str, float]:
        """Returns each key reduced over all ranks and all steps since the last call. Every rank must call it.

        The result is bit-identical on all ranks, and in the same order, so you can branch on it. It cannot
        hang or disturb your own collectives, since either all ranks enter its collective or none does.

        A call costs one `dist.all_reduce` in the default group, and a second if there are minima or maxima.
        A new combination of keys costs two more, which grow with the number of distinct sets of keys.

        If a rank gets Ctrl-C while it waits, the others raise. If all had arrived already, the call completes
        first, and the others get their result.

        Raises:
            TrackerError: Some ranks have not called it after `timeout` seconds, or there are several ranks
                but no process group. The values are kept for the next call.
        """

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Times a part of the step, in a `with` block or as a decorator.

        Each use logs one step of "time/NAME", in seconds, which is never part of `all_reduce`. Once CUDA is
        in use, it measures the current stream, without synchronising. Wait for a collective in the phase that
        begins it, and put the `with` outside a compiled function.

        The point is the mean over the ranks. A use during the capture of a CUDA graph is not timed.
        """

    def check_same(self, key: str, value: Any, step: int) -> None:
        """Checks that a number, a tensor, an array or a module's parameters are equal on all ranks.

        A difference in any bit becomes a finding. Only a fingerprint is sent, which is computed on the
        tensor's device without synchronising. Buffers and FSDP's shards are skipped.
        """

    def log_table(self, key: str, rows: Any, step: int | None = None) -> None:
        """Appends this rank's rows to one table for all ranks, which adds the columns "step" and "rank".

        `rows` is a list of mappings, a mapping of columns, a pandas or Polars DataFrame, or an Arrow table.
        Columns may differ between calls. A cell may be a text, a number, None, a list, a mapping, a tensor,
        an array, a date, a path or an enum member.

        In a mapping of columns, a single value is repeated in every row. A named pandas index becomes a
        column. Your own columns "step" and "rank" get a trailing "_". A tensor becomes a number if it has one
        element and otherwise a list, and a DTensor gives this rank's shard.
        """

    def log_histogram(self, key: str, values: Any, step: int | None = None) -> None:
        """Adds values to the histogram (key, step), which has all that any rank logs for it.

        `values` is a tensor or array of any shape, a number, a list of these, or a `Histogram`. There is no
        range to choose, since every rank uses the same buckets. Log a DTensor on all ranks: each shard is
        counted once.

        Backends get the histogram when every rank has logged its key at a later step, after 30 s without a
        new value, or at the end. If a rank adds to it later, they get that step again.
        """

    def define_metric(
        self, pattern: str, *, x: str | None = None, best: Literal["min", "max"] | None = None
    ) -> None:
        """Describes the keys that match a shell pattern, such as "val/*", before or after they are logged.

        `x` names another key to use as their x axis. `best` adds "KEY.best" to the run's summary: the best
        point over all attempts, ignoring NaN. Backends get a new best value within about 5 s.

        A definition still holds after a resume. If several match a key, the latest one that sets `x` decides
        the axis, and likewise for `best`.
        """

    def annotate(
        self,
        *,
        tags: str | Iterable[str] = (),
        notes: str | None = None,
        summary: Mapping[str, Any] | None = None,
    ) -> None:
        """Adds tags, replaces the notes, and sets values for the run's row in a list of runs.

        Any rank's call counts, and the lowest rank wins. A summary value can be anything that a table cell
        can, and nested mappings become "a/b". It overrides a last or best value of the same name.
        """

    def log_artifact(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        copy: bool = True,
        any_rank: bool = False,
        step: int | None = None,
        aliases: str | Iterable[str] = (),
    ) -> None:
        """Stores a copy of a file or folder as it is now, as the next version of `name`: "v0", "v1" and on.

        Each of the `aliases`, such as "best", moves to this version, as "latest" does. A rewind to before its
        `step` moves them back. A version that has no alias any more is deleted once the backends have it. If
        the disk runs short, the oldest copies go even so, or the call records a reference instead.

        With `any_rank=True`, other ranks send their files to rank 0, so put the rank in the name to keep
        each. In the copy of a small text file, secrets are masked. A file from another rank passes through
        both ranks' temporary folders, so a reference is quicker for a large checkpoint.

        Links are followed, and the copy's permissions are no wider than the source's. A folder's copy leaves
        out broken and circular links, run folders, mlruns, mlflow.db, .cometml-runs, and a wandb folder that
        holds runs.

        With `copy=False`, it records only a path, or a URI such as "s3://bucket/step-100". That counts on any
        rank, and nothing needs to be there yet.
        """

    def use_artifact(self, run: str | os.PathLike[str], name: str, version: str = "latest") -> Path | str:
        """Returns the path of an artifact of a live or ended run, and records it among this run's inputs.

        `run` is an id, the beginning of one, a name, a folder, or "latest" for the newest run that has this
        artifact. `version` is an alias or as in "v3". A reference that is not local gives its URI.

        It works in every mode, and on any rank that sees the run's folder. The ranks of a process group that
        call it together get the same version. The copy stays for at least an hour, and must not be changed.

        Raises:
            TrackerError: The run, the name or the version is not known, or its file is gone.
        """

    def log_image(
        self, key: str, image: Any, step: int | None = None, *, caption: Any = None, any_rank: bool = False
    ) -> None:
        """Stores one picture or several.

        `image` is a tensor or array (HW, CHW or HWC), a PIL image, a matplotlib figure or a path; or a list
        of these, or a batch (NCHW or NHWC). Floats from 0 to 1 and integers from 0 to 255 are used as they
        are, and any other range is rescaled. `caption` is one text, or a list or tensor with one for each.
        """

    def log_media(
        self,
        key: str,
        path: str | os.PathLike[str],
        step: int | None = None,
        *,
        caption: str | None = None,
        any_rank: bool = False,
    ) -> None:
        """Stores a copy of a video, a sound or a page, which it tells apart by the file's suffix.

        The suffixes are .mp4, .webm, .mov and .gif; .wav, .mp3, .ogg, .flac and .m4a; and .html and .htm.
        """

    def log_text(
        self, name: str, text: str, *, any_rank: bool = False, alert: AlertLevel | None = None
    ) -> None:
        """Stores a text, which supersedes any earlier one of that name.

        With `alert` as "info", "warn" or "error", W&B and the webhook also notify a person, with the name as
        the title.
        """

    def flush(self) -> None:
        """Sends what this rank has logged, and waits up to 2 s for rank 0 to receive it.

        The points that this rank has begun may then go to the backends. A process that still waits for its
        process group stops doing so.
        """

    def finish(self, status: FinalStatus | None = None) -> None:
        """Ends this rank's part of the run. It also runs at exit, and may be called twice.

        Without a `status`, an exception that is being handled fails the run, unless it is older than the
        tracker. The first failure on any rank decides the run's status.

        It needs no process group, and waits up to RANKTRACK_FINISH_TIMEOUT: 60 s by default, and at most
        20 s after a signal. Rank 0 waits for the ranks that are still working, and then for the backends.
        Any other rank waits until rank 0 has its values, or for 5 s if rank 0 seems to have no tracker.
        """

    def __enter__(self) -> Tracker:
        """Returns the tracker."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Finishes the tracker. An exception that leaves the block fails the run, and Ctrl-C kills it."""
