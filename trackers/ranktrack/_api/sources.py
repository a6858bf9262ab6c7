"""What the launcher's taps log through, so that the values of one source stay apart from any other's.

A *source* is W&B or one `SummaryWriter`. Its keys carry its id, as `_model/sources.py` describes, and rank 0
later decides under which names they are shown. These classes sit beside the tracker, and use its worker for
the entries that no public method sends.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, cast

from ranktrack._api.protocol import Tracker
from ranktrack._api.tracker import RankTracker
from ranktrack._model import cells, earlier, params, sources
from ranktrack._model.entries import (
    ConfigEntry,
    ConfigLeaf,
    Logged,
    ParamsEntry,
    RewindEntry,
    SourceEntry,
    WandbStateEntry,
)
from ranktrack._model.iterations import IterationCounter
from ranktrack._model.messages import OpenRow
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import Masker
from ranktrack._model.sources import COUNTED, WANDB, without_sources, writer_id
from ranktrack._model.text import checked_key, encodable
from ranktrack._worker import checks


class _SharedState:
    """What the sources of one tracker have in common."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # It is reentrant, since a signal handler may log too.
        self.writer_ids: dict[str, str] = {}
        """It maps each writer's folder to the id of its source."""
        self.folders_by_shape = Counter[str]()
        self.used_ids: set[str] = set()
        """These sources have made a key."""
        self.iterations = IterationCounter()
        """It counts the W&B rows without a step in the present run."""


_shared_states = weakref.WeakKeyDictionary[Tracker, _SharedState]()


class _Source:
    """What W&B and a writer can both do. A subclass sets `_id`."""

    _id: str

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._tracker = cast(RankTracker, tracker)
        self._session = self._tracker._session
        self._shared = _shared_states.setdefault(tracker, _SharedState())

    def key(self, name: str) -> str:
        """Returns the key, or the pattern, to give the tracker for what the script calls `name`."""
        self._shared.used_ids.add(self._id)
        return self._id + name

    def rewind(self, step: int) -> None:
        """Abandons what this source has logged beyond `step`, in this attempt and in earlier ones."""
        step = checks.checked_step(step, "rewind")
        now = time.time()
        before = now if self._id in self._shared.used_ids else None
        self._announce(RewindEntry(step, now, source=self._id, before=before))

    def _send(self, entry: Logged) -> None:
        worker = self._tracker._accepting_worker(any_rank=True)
        if worker:
            worker.send(entry)

    def _announce(self, entry: SourceEntry | RewindEntry) -> None:
        """Sends an entry, and waits for the worker's tick, which could otherwise send later values first."""
        worker = self._tracker._worker
        if worker:
            worker.send(entry)
            self._session.intake.call(lambda: None)


class WandbSource(_Source):
    """One W&B run's way into a tracker. Make it once the tracker is in that run. Any thread may call it."""

    _id = WANDB

    def __init__(self, tracker: Tracker, *, syncs_tensorboard: bool, is_beside_own_tracker: bool) -> None:
        super().__init__(tracker)
        self._is_beside_own_tracker = is_beside_own_tracker
        self._params: dict[str, str] = {}
        self._leaves: list[ConfigLeaf] | None = None
        self._open_row: OpenRow | None = None
        if not is_beside_own_tracker:  # Otherwise one run holds all of the script's W&B runs.
            self._shared.iterations = IterationCounter()
            self._shared.used_ids.discard(WANDB)
        self._announce(
            SourceEntry(
                id=WANDB,
                time=time.time(),
                syncs_tensorboard=syncs_tensorboard,
                is_beside_own_tracker=is_beside_own_tracker,
            )
        )

    def log_row(self, numbers: Mapping[str, Any], step: int, *, has_automatic_step: bool) -> None:
        """Logs a finished row, by W&B's names. `has_automatic_step` says that the script gave it no step.

        If it raises for a bad key or value, the other values are logged all the same.
        """
        self._open_row = None
        self._shared.used_ids.add(WANDB)
        row = {WANDB + name: value for name, value in numbers.items() if value is not None}
        if not has_automatic_step or self._session.placement.world_size == 1:
            self._log(row, step, 1)
            if has_automatic_step:  # The process may yet turn out to be one of several ranks.
                self._shared.iterations.count(row)
            return
        # Ranks may log unequally many rows, so their row numbers do not pair up. The weight tells rank 0
        # in which iteration a value was logged, as `_model/iterations.py` describes.
        errors = []
        with self._shared.lock:
            for weight, values in self._shared.iterations.by_weight(row).items():
                try:
                    self._log(values, step, weight)
                except TrackerError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def note_step(self, step: int) -> None:
        """Tells the diagnosis of a step that the script gave. W&B finishes its row only at the next one."""
        worker = self._tracker._worker
        if worker and worker.collectors.steps:
            worker.collectors.steps.note_held_step(step)

    def axis_key(self, name: str) -> str:
        """Returns the key for a name that the script declares as an x axis."""
        self._shared.iterations.declare_axis(WANDB + name)
        return self.key(name)

    def histogram_key(self, name: str, *, has_automatic_step: bool) -> str:
        """Returns a histogram's key. Without a step, histograms are paired by iteration, as values are."""
        key = self.key(name)
        return COUNTED + name if has_automatic_step else key

    def hold_row(self, numbers: Mapping[str, Any], step: int) -> None:
        """Sends a row that W&B has yet to finish. It counts only if the job dies before `log_row`."""
        if self._is_beside_own_tracker:
            # After an `all_reduce`, the finished row would be another point, and not replace this one.
            return
        worker = self._tracker._accepting_worker(any_rank=True)
        if not worker:
            return
        values = {
            checked_key(WANDB + name, "metric key"): float(value)
            for name, value in numbers.items()
            if value is not None
        }
        row = OpenRow(values, checks.checked_step(step, "a W&B row"), time.time())
        self._open_row = row
        # Most rows are finished before the worker's next tick, and are then never sent in this form.
        worker.records.add_call(lambda: [row] if row is self._open_row and values else [])

    def set_config(self, config: Mapping[str, Any]) -> None:
        """Logs the whole config as it is now. The params that it has lost are dropped."""
        values = params.flatten(config, self._session.masker)
        leaves = earlier.leaves_of(config, values, self._session.masker)
        # The values are compared as JSON, in which 1, 1.0 and True differ.
        texts = {name: json.dumps(value) for name, value in values.items()}
        with self._shared.lock:
            changed = {name: values[name] for name in values if texts[name] != self._params.get(name)}
            if changed:
                self._session.consistency.add_params(changed)
                self._send(ParamsEntry(changed, time.time(), of_config=True))
            if leaves != self._leaves:
                self._send(ConfigEntry(leaves, time.time()))
            self._params = texts
            self._leaves = leaves

    def log_artifact(
        self,
        path: str,
        name: str,
        step: int | None,
        aliases: Iterable[str],
        about: Mapping[str, Any],
        *,
        copy: bool,
    ) -> None:
        """Logs a version of an artifact, together with what the tap needs in order to give it back."""
        masked = _stored("", about, self._session.masker)
        self._tracker.log_artifact(
            path, name, copy=copy, any_rank=True, step=step, aliases=sorted(aliases), about=masked
        )

    def wait_until_stored(self) -> None:
        """Waits until rank 0 has what was logged. Unlike `flush`, it still lets a process group come."""
        if self._tracker._worker:
            self._tracker._worker.wait_for_confirmation()

    def keep(self, state: Mapping[str, Any]) -> None:
        """Stores what the tap needs to resume. No reader shows it, and a later `look_up` returns it."""
        self._send(WandbStateEntry(_stored("", state, self._session.masker), time.time()))

    def _log(self, values: dict[str, Any], step: int, weight: float) -> None:
        """Logs the values. If some are bad, it logs the good ones singly before it raises."""
        try:
            self.tracker.log_metrics(values, step, weight=weight)
        except TrackerError as error:
            if len(values) > 1:
                for key, value in values.items():
                    with contextlib.suppress(TrackerError):
                        self.tracker.log_metrics({key: value}, step, weight=weight)
            raise TrackerError(without_sources(str(error))) from None


class WriterSource(_Source):
    """One `SummaryWriter`'s way into a tracker, and into all of its runs. Any thread may call it.

    Writers with one folder are one source, as in TensorBoard. Each rank finds the same id for the Nth folder
    of one shape, so that tb/0 on rank 0 and tb/1 on rank 1 are one source too.
    """

    def __init__(self, tracker: Tracker, folder: str, began_in: str, *, is_beside_own_tracker: bool) -> None:
        """`folder` is the writer's, and `began_in` is where the job was launched. Both are absolute."""
        super().__init__(tracker)
        folder = os.path.normpath(folder)
        host = encodable(socket.gethostname())
        stored = encodable(self._session.masker.text(sources.portable_folder(folder, began_in)))
        shape = sources.folder_shape(stored, host).text
        with self._shared.lock:
            if folder not in self._shared.writer_ids:
                self._shared.folders_by_shape[shape] += 1
                number = zlib.crc32(f"{self._shared.folders_by_shape[shape]} {shape}".encode())
                self._shared.writer_ids[folder] = writer_id(number)
        self._id = self._shared.writer_ids[folder]
        self._announce(
            SourceEntry(
                id=self._id,
                time=time.time(),
                folder=stored,
                host=host,
                is_beside_own_tracker=is_beside_own_tracker,
            )
        )


def _stored(name: str, value: Any, masker: Masker) -> Any:
    """Returns a nested value in the form in which it is stored, with its secrets masked."""
    if isinstance(value, Mapping):
        return {masker.text(str(key)): _stored(str(key), item, masker) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stored(name, item, masker) for item in value]
    return cells.stored(name, value, masker)
