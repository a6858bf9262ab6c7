"""What a tap logs through, so that its values stay apart from those of any other source.

`_model/sources.py` says how a key carries its source, and `_coordinator/naming.py` how it is named.
"""

from __future__ import annotations

import json
import os
import socket
import threading
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Mapping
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


class _Shared:
    """What the sources of one tracker have in common."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # a signal handler may log too
        self.writers: dict[str, str] = {}
        """The id of each folder."""
        self.used: set[str] = set()
        """The ids of the sources that have made a key."""
        self.shapes = Counter[str]()
        self.iterations = IterationCounter()
        """Of the present run."""


_shared = weakref.WeakKeyDictionary[Tracker, _Shared]()


class _Source:
    _id: str

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._tracker = cast(RankTracker, tracker)
        self._session = self._tracker._session
        self._shared = _shared.setdefault(tracker, _Shared())

    def key(self, name: str) -> str:
        """The key to give the tracker for what the script calls `name`: of any record, or a pattern."""
        self._shared.used.add(self._id)
        return self._id + name

    def rewind(self, step: int) -> None:
        """What this source logged beyond `step` is abandoned, in this attempt and in earlier ones."""
        step = checks.checked_step(step, "rewind")
        now = time.time()
        before = now if self._id in self._shared.used else None
        self._announce(RewindEntry(step, now, source=self._id, before=before))

    def _send(self, entry: Logged) -> None:
        recording = self._tracker._accepting(any_rank=True)
        if recording:
            recording.log(entry, any_rank=True)

    def _announce(self, entry: SourceEntry | RewindEntry) -> None:
        """It waits for a turn of the worker, which would otherwise send later values first."""
        recording = self._tracker._recording
        if recording:
            recording.log(entry, any_rank=True)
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
        if not is_beside_own_tracker:  # or else one run holds all of the script's W&B runs
            self._shared.iterations = IterationCounter()
            self._shared.used.discard(WANDB)
        self._announce(
            SourceEntry(
                id=WANDB,
                time=time.time(),
                syncs_tensorboard=syncs_tensorboard,
                is_beside_own_tracker=is_beside_own_tracker,
            )
        )

    def log_row(self, numbers: Mapping[str, Any], step: int, *, is_counted: bool) -> None:
        """A finished row, by W&B's names. `is_counted` says that the script gave it no step.

        If it raises for a bad key or value, the others are logged all the same.
        """
        self._open_row = None
        self._shared.used.add(WANDB)
        row = {WANDB + name: value for name, value in numbers.items() if value is not None}
        if not is_counted or self._session.placement.world_size == 1:
            self._log(row, step, 1)
            if is_counted:  # the process may yet turn out to be one of several ranks
                self._shared.iterations.count(row)
            return
        errors = []
        with self._shared.lock:
            for weight, values in self._shared.iterations.by_weight(row).items():
                try:
                    self._log(values, step, weight)
                except TrackerError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def axis_key(self, name: str) -> str:
        """As `key`, for a key that the script declares as an x axis."""
        self._shared.iterations.declare_axis(WANDB + name)
        return self.key(name)

    def histogram_key(self, name: str, *, is_counted: bool) -> str:
        """As `key`. The ranks' histograms are merged, so they are paired by iteration as numbers are."""
        key = self.key(name)
        return COUNTED + name if is_counted else key

    def hold_row(self, numbers: Mapping[str, Any], step: int) -> None:
        """The row that W&B has yet to commit. It counts only if the job dies before the next `log_row`."""
        # After an `all_reduce`, the finished row would be another point than this one, and not replace it.
        if self._is_beside_own_tracker or not (recording := self._tracker._accepting(any_rank=True)):
            return
        values = {
            checked_key(WANDB + name, "metric key"): float(value)
            for name, value in numbers.items()
            if value is not None
        }
        row = self._open_row = OpenRow(values, checks.checked_step(step, "a W&B row"), time.time())
        recording.worker.send_later(lambda: [row] if row is self._open_row and values else [])

    def set_config(self, config: Mapping[str, Any]) -> None:
        """The whole config as it is now. The params that it no longer has are dropped."""
        values = params.flatten(config, self._session.masker)
        leaves = earlier.leaves_of(config, values, self._session.masker)
        texts = {name: json.dumps(value) for name, value in values.items()}  # 1, 1.0 and True differ
        with self._shared.lock:
            changed = {name: values[name] for name in values if texts[name] != self._params.get(name)}
            if changed:
                self._session.claims.add_params(changed)
                self._send(ParamsEntry(changed, time.time(), of_config=True))
            if leaves != self._leaves:
                self._send(ConfigEntry(leaves, time.time()))
            self._params = texts
            self._leaves = leaves

    def keep(self, state: Mapping[str, Any]) -> None:
        """Stores what the tap needs to resume, and no reader shows. It comes back as `Earlier.kept`."""
        self._send(WandbStateEntry(_stored("", state, self._session.masker), time.time()))

    def _log(self, values: dict[str, Any], step: int, weight: float) -> None:
        try:
            self.tracker.log_metrics(values, step, weight=weight)
        except TrackerError as error:
            for key, value in values.items() if len(values) > 1 else ():
                try:
                    self.tracker.log_metrics({key: value}, step, weight=weight)
                except TrackerError:
                    continue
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
            if folder not in self._shared.writers:
                self._shared.shapes[shape] += 1
                number = zlib.crc32(f"{self._shared.shapes[shape]} {shape}".encode())
                self._shared.writers[folder] = writer_id(number)
        self._id = self._shared.writers[folder]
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
    if isinstance(value, Mapping):
        return {masker.text(str(key)): _stored(str(key), item, masker) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stored(name, item, masker) for item in value]
    return cells.stored(name, value, masker)
