"""Adds up the notes of the training thread to a row for each optimizer step, and sends the rows to rank 0."""

from __future__ import annotations

import bisect
import math
import struct
import time
from collections import deque

import numpy as np

from ranktrack._model.training import FIELDS, OptimizerSteps
from ranktrack._transport import wire
from ranktrack._worker.connection import Connection
from ranktrack._worker.device import Snapshot
from ranktrack._worker.metrics.calls import PHASE_LAYOUTS, Calls
from ranktrack._worker.session import Session
from ranktrack._worker.training import hooks
from ranktrack._worker.training.gradients import Probe
from ranktrack._worker.training.watch import Pass, Step, TrainingWatch

MOST_ROWS = 4096
"""A message has at most the latest so many rows. That bounds them while rank 0 is away or steps are fast."""
_MOST_UNSENT_BYTES = 1 << 20
"""Rows stay out of an outbox that holds more than this, so that they never crowd out what was logged."""
_pack_row = struct.Struct(f"{len(FIELDS)}d").pack


class StepReporter:
    """Owns one tracker's watch, and the rows that are not sent yet. Only the worker's thread calls it."""

    def __init__(self, session: Session, connection: Connection) -> None:
        self._session = session
        self._connection = connection
        self._watch = TrainingWatch(session)
        self._sums = _Sums()
        self._logged = LoggedSteps()
        self._rows: deque[bytes] = deque(maxlen=MOST_ROWS)
        self._send_due = 0.0
        hooks.add(self._watch)

    def note_calls(self, calls: Calls) -> None:
        channel = self._connection.channel
        self._logged.add(calls, None if channel.is_holding else channel.last_step)

    def begin_run(self, *, is_following: bool) -> None:
        """Counts anew, and drops what the last run has not got."""
        self._watch.begin_run(is_following=is_following)
        self._logged = LoggedSteps()
        self._rows.clear()

    def stop(self) -> None:
        """Stops watching. Later calls of `send` still send what has been seen."""
        hooks.remove(self._watch)

    def send(self, *, at_once: bool) -> None:
        """Sends the new rows, as often as heartbeats are sent unless they are needed `at_once`."""
        hooks.install_late()
        now = time.monotonic()
        if now < self._send_due and not at_once:
            return
        self._send_due = now + wire.heartbeat_interval(self._session.placement.world_size or 1)
        self._take_notes()
        connection = self._connection
        outbox = connection.channel.outbox
        if self._rows and not connection.has_finished:
            has_room = outbox.unsent_bytes < _MOST_UNSENT_BYTES
            if has_room and (connection.knows_rank_zero or at_once):
                outbox.put(OptimizerSteps(b"".join(self._rows)))
                self._rows.clear()

    def _take_notes(self) -> None:
        """Makes rows of the notes, up to the first that waits for a GPU or for the metrics before it."""
        notes = self._watch.notes
        logged_until = self._session.intake.buffer.oldest_time() or time.time()
        for _ in range(len(notes)):
            note = notes[0]
            if isinstance(note, Pass):
                if isinstance(note.values, Snapshot) and not note.values.read():
                    break
                if not note.earlier:
                    self._sums = _Sums()
                self._sums.add(note)
            elif note.time > logged_until:
                break
            else:
                # If passes went unnoted, the sums would be wrong.
                if note.run is self._watch.run and note.passes == self._sums.passes:
                    self._rows.append(self._sums.row(note, self._logged.step_at(note.time)))
                self._sums = _Sums()
            notes.popleft()
        self._logged.forget_old()


class _Sums:
    """The sums over the passes of one step."""

    def __init__(self) -> None:
        self.passes = 0
        self._loss: float | None = None
        self._norms: dict[Probe | None, float] = {}
        self._is_scaled = False

    def add(self, note: Pass) -> None:
        scale, *values = note.values.numbers if isinstance(note.values, Snapshot) else note.values
        self.passes += 1
        self._is_scaled |= scale != 0
        scale = scale or 1.0
        for probe, norm in zip(note.probes, values, strict=False):
            self._norms[probe] = self._norms.get(probe, 0.0) + norm / scale
        losses = values[len(note.probes) :]
        if losses:
            self._loss = (self._loss or 0.0) + sum(losses) / scale

    def row(self, step: Step, logged_step: float) -> bytes:
        scale = step.scale or 1.0
        return _pack_row(
            step.optimizer,
            step.step,
            step.time,
            step.seconds,
            logged_step,
            step.passes,
            self._loss is not None,
            (self._loss or 0.0) / scale,
            step.probe in self._norms,
            self._norms.get(step.probe, 0.0) / scale,
            self._is_scaled or step.scale is not None,
        )


class LoggedSteps:
    """Remembers at which steps the rank has logged lately, and when."""

    def __init__(self) -> None:
        self._times = [-math.inf]
        self._steps = [math.nan]
        self._next_steps: dict[int, float] = {}
        """For the first key of a call without a step, this has the step that the next such call gets."""

    def add(self, calls: Calls, last_step: int | None) -> None:
        """Notes calls of `log_metrics`. `last_step` is the step that one of the last was given, if known."""
        times = calls.time.tolist()
        steps = calls.step.tolist()
        if math.isnan(sum(steps)):
            keys = calls.key[np.searchsorted(calls.call, np.arange(len(steps)))].tolist()
            if last_step is not None and len(set(keys)) == 1:  # A resumed run's steps do not begin at 0.
                self._next_steps[keys[0]] = last_step + 1 - len(keys)
            for index, key in enumerate(keys):
                if math.isnan(steps[index]):
                    steps[index] = self._next_steps.get(key, 0)
                self._next_steps[key] = steps[index] + 1
        for moment, step, layout in zip(times, steps, calls.layout.tolist(), strict=True):
            if step != self._steps[-1] and layout < PHASE_LAYOUTS:
                self._times.append(moment)
                self._steps.append(step)

    def step_at(self, moment: float) -> float:
        """Returns the step at which the rank had last logged by then, or NaN."""
        return self._steps[bisect.bisect(self._times, moment) - 1]

    def forget_old(self) -> None:
        del self._times[1:-MOST_ROWS]
        del self._steps[1:-MOST_ROWS]
