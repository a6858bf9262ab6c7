"""The contract between an uploader and a backend.

`Backend` has the four methods that every backend needs. `OptionalMembers` declares all else that an uploader
looks for on one. The three errors at the end let our own backends say exactly why they cannot take something.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from ranktrack._model.records import Record, RunInfo, Status


@runtime_checkable
class Backend(Protocol):
    """A destination for runs. It gets the finished records of one run, in order, on one thread.

    It never sees a rank or a tensor. A method may block, and need not retry: if it raises, the user is warned
    and the call is repeated with backoff, except as `write` says. After a crash, all since the last confirmed
    `flush` comes again, so make writes idempotent where the destination allows it.

    A backend that is passed as an object runs in a thread of the training process. One that is chosen by name
    is made with no arguments, in a process of its own that has neither torch nor a terminal. `info.warn` is
    the way to tell the user something.

    It may also have these members. `OptionalMembers` reads them, and the ones that only our own backends use.

    - `url` says where the run can be seen. Set it in `open`, and it is printed.
    - `destination(info)` names the server or folder, without creating or contacting it. What is confirmed is
      remembered for each name, so another server gets the whole run.
    - `has_run(info)` asks the destination whether it has the run, so that `sync` can send a deleted one
      again. If it is true while `write` keeps failing, the records that fail are found and skipped.
    - `takes_axes_as_steps = True` asks for a declared x axis of whole numbers as the step.
    - `mask_stored(overwrite, mask_file)` masks the files that the backend has written on this machine. It is
      called after a flush once a new secret is known, and after `close`. `overwrite(data)` gives the bytes
      with a star for each byte of a secret, and `mask_file(path)` masks the small text files at a path.
    """

    def open(self, info: RunInfo) -> None:
        """Create the run, or continue it if the destination has `info.id`.

        Keep no local state for that, since the folder may be synced from another machine. The labels in
        `info` may have changed since the last `open`, so apply them each time, and remove `removed_tags`.
        """

    def write(self, records: Sequence[Record]) -> None:
        """Take up to 10,000 points, or several console records, or one other record. Ignore unknown kinds.

        `TrackerError`, `ValueError`, `TypeError` or `UnicodeEncodeError` means that one of the records will
        not be accepted: they come again in smaller batches until it is found and skipped. A later `sync` or
        resume offers it again. Never raise these for an outage.

        `BrokenPipeError`, from any method, means that the backend has lost what it had not confirmed. It is
        opened again, and gets every record since the last confirmed `flush`.
        """

    def flush(self) -> bool | None:
        """Return once all that was written is safe, which *confirms* it. Return False if you cannot tell."""

    def close(self, status: Status) -> None:
        """Deliver the rest and end the run. With "running", disconnect from a run that has more to come."""


MaskStored = Callable[[Callable[[bytes], bytes], Callable[[Path], object]], None]


class OptionalMembers:
    """Reads the members that a backend may have besides its four methods, and gives a default for each.

    An uploader probes a backend only through this class. A backend has any of them under the same name, as a
    method or a plain attribute, and does not inherit from this. Each is read when it is needed, so `open` may
    set the attributes.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    # These five are documented for plugins.

    def destination(self, info: RunInfo) -> str:
        """Names the server or folder before `open`, without creating or contacting it.

        Each name has a saved cursor of its own, so another server gets the whole run.
        """
        method = getattr(self._backend, "destination", None)
        return method(info) if method else ""

    def has_run(self, info: RunInfo) -> bool | None:
        """Asks the destination whether it has the run. It gives None for a backend that cannot ask.

        `sync` sends a deleted run again. An answer also shows that a failing write is no outage.
        """
        method = getattr(self._backend, "has_run", None)
        return bool(method(info)) if method else None

    @property
    def url(self) -> str | None:
        """Where the run can be seen, or the command that shows it. It is printed after `open`."""
        return getattr(self._backend, "url", None)

    @property
    def takes_axes_as_steps(self) -> bool:
        """Whether the destination has no x axes, and so wants a declared axis's value as the step."""
        return getattr(self._backend, "takes_axes_as_steps", False)

    @property
    def mask_stored(self) -> MaskStored | None:
        """`mask_stored(overwrite, mask_file)` masks secrets in the backend's files, as `Backend` says."""
        return getattr(self._backend, "mask_stored", None)

    # The rest serve our own backends.

    @property
    def is_new_run(self) -> bool:
        """Whether `open` has created the run. If some was delivered before, the whole run is sent again."""
        return getattr(self._backend, "is_new_run", False)

    @property
    def files_in_parallel(self) -> bool:
        """Whether a second thread may write artifacts, images and media, so that no upload delays a point."""
        return getattr(self._backend, "files_in_parallel", False)

    @property
    def points_per_write(self) -> int | None:
        """The most points in one `write`. If that makes one request, a retry repeats nothing else."""
        return getattr(self._backend, "points_per_write", None)

    @property
    def histograms_per_write(self) -> int | None:
        """The most histograms in one `write`. Without it they come one by one."""
        return getattr(self._backend, "histograms_per_write", None)

    @property
    def points_per_minute(self) -> int | None:
        """The service's rate limit. The uploader keeps to it, and warns if the run logs faster."""
        return getattr(self._backend, "points_per_minute", None)

    @property
    def show_last_values(self) -> Callable[[Mapping[str, float]], None] | None:
        """`show_last_values(values)` is for a list of runs that shows each key's value at its highest step.

        If a restart or an axis may have made the steps go back, it gets each key's last value before `close`.
        """
        return getattr(self._backend, "show_last_values", None)

    @property
    def open_ended(self) -> Callable[[RunInfo], None] | None:
        """`open_ended(info)` stands in for `open` if the training has ended, and keeps its status."""
        return getattr(self._backend, "open_ended", None)

    @property
    def hurry(self) -> Callable[[], None] | None:
        """`hurry()` comes before a `flush` that a process waits for, and sends what is being held back."""
        return getattr(self._backend, "hurry", None)

    @property
    def takes_outside_ids(self) -> bool:
        """Whether the vendor has a setting that names the run, which the next two methods deal with."""
        return all(getattr(self._backend, name, None) for name in ("destination", "offered_id", "claimant"))

    def offered_id(self, info: RunInfo) -> str | None:
        """Returns the run id in the vendor's variables or files, unless `info.options` has one."""
        method = getattr(self._backend, "offered_id", None)
        return method(info) if method else None

    def claimant(self, info: RunInfo) -> str | None:
        """Returns the id of the run that has used `info.outside_id` on the server, if any has."""
        method = getattr(self._backend, "claimant", None)
        return method(info) if method else None


class Throttled(Exception):
    """The service asks for a pause. Nothing of this call was stored, and it is made again after `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class KindRefused(Exception):
    """Records of this call's kind cannot be stored for now, as with a quota. Other kinds still can.

    From `flush` or `close` it means that the console text since the last confirmation is not stored,
    and that the rest of the call has been done.
    """


class Incompatible(Exception):
    """No retry can help, as with an SDK of the wrong version. The message names the cure."""
