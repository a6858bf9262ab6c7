"""Adds up the notes of the training thread to a row for each optimizer step, and sends the rows to rank 0."""

from __future__ import annotations

import math
import time
from collections import deque

import numpy as np

from ranktrack._model.arrays import Floats, Indexes, widened
from ranktrack._model.training import FIELDS, LOGGED_STEP, TIME, OptimizerSteps
from ranktrack._runtime.threads import drain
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
_KEPT_CALLS = 256
"""This many logged steps are remembered for optimizer steps that still wait for their GPU."""


class StepReporter:
    """Owns one tracker's watch, and the rows that are not sent yet. Only the worker's thread calls it."""

    def __init__(self, session: Session, connection: Connection) -> None:
        self._session = session
        self._connection = connection
        self._watch = TrainingWatch(session)
        self._sums = _Sums(0)
        self._logged = LoggedSteps()
        self._rows: Floats = np.empty((0, len(FIELDS)))
        self._send_due = 0.0
        hooks.add(self._watch)

    def note_calls(self, calls: Calls) -> None:
        self._logged.add(calls)

    def note_held_step(self, step: int) -> None:
        """Notes a step at which the script has logged a row that a tap holds. Any thread may call it."""
        self._logged.held.append((time.time(), step))

    def begin_run(self) -> None:
        """Forgets the logged steps. Rank 0 sorts the rows into their runs."""
        self._watch.begin_run()
        self._logged = LoggedSteps()

    def stop(self) -> None:
        """Stops watching. Later calls of `send` still send what has been seen."""
        with self._session.warn.on_error("watching the training loop"):
            hooks.remove(self._watch)

    def send(self, *, at_once: bool) -> None:
        """Sends the new rows, as often as heartbeats are sent unless they are needed `at_once`."""
        hooks.install_late()
        now = time.monotonic()
        channel = self._connection.channel
        lacks_steps = channel.waits_for_next_steps and not self._watch.is_closed
        if lacks_steps or (now < self._send_due and not at_once):
            return
        self._send_due = now + wire.heartbeat_interval(self._session.placement.world_size or 1)
        rows = self._take_notes()
        last_steps = None if channel.is_holding else channel.last_steps
        rows[:, LOGGED_STEP] = self._logged.steps_at(rows[:, TIME], last_steps)
        self._rows = np.concatenate([self._rows, rows])[-MOST_ROWS:]
        connection = self._connection
        outbox = channel.outbox
        if len(self._rows) and not connection.has_finished:
            has_room = outbox.unsent_bytes < _MOST_UNSENT_BYTES
            if has_room and (connection.knows_rank_zero or (at_once and self._session.placement.group)):
                outbox.put(OptimizerSteps(self._rows.tobytes()))
                self._rows = self._rows[:0]

    def _take_notes(self) -> Floats:
        """Makes rows of the notes, up to the first that waits for a GPU or for the metrics before it."""
        notes = self._watch.notes
        rows: list[float] = []
        logged_until = self._session.intake.buffer.oldest_time() or time.time()
        for _ in range(len(notes)):
            note = notes[0]
            if note.serial != self._sums.serial:
                self._sums = _Sums(note.serial)
            if isinstance(note, Pass):
                if isinstance(note.values, Snapshot) and not note.values.read():
                    break
                self._sums.add(note)
            elif note.time > logged_until:
                break
            elif note.passes == self._sums.passes:  # None went unnoted.
                rows += self._sums.row(note)
            notes.popleft()
        return np.array(rows, float).reshape(-1, len(FIELDS))


class _Sums:
    """The sums over the passes of one step."""

    def __init__(self, serial: int) -> None:
        self.serial = serial
        self.passes = 0
        self._loss: float | None = None
        self._norms: dict[Probe | None, float] = {}
        self._is_scaled = False
        self._stage: tuple[float, float] | None = None

    def add(self, note: Pass) -> None:
        scale, *values = note.values.numbers if isinstance(note.values, Snapshot) else note.values
        self.passes += 1
        self._is_scaled |= scale != 0
        scale = scale or 1.0
        for probe, norm in zip(note.probes, values, strict=False):
            self._norms[probe] = self._norms.get(probe, 0.0) + norm / scale
        losses = values[len(note.probes) :]
        if note.is_stage:
            output, incoming = self._stage or (0.0, 0.0)
            self._stage = output + losses[0], incoming + losses[1]
        elif losses:
            self._loss = (self._loss or 0.0) + sum(losses) / scale

    def row(self, step: Step) -> tuple[float, ...]:
        scale = step.scale or 1.0
        is_scaled = self._is_scaled or step.scale is not None
        # A model in half precision needs a scaler. Where none was seen, its changing factor is unknown.
        has_unknown_scale = step.probe is not None and step.probe.is_half and not is_scaled
        return (
            step.optimizer,
            step.step,
            step.time,
            step.seconds,
            math.nan,
            step.passes,
            self._loss is not None and not has_unknown_scale,
            (self._loss or 0.0) / scale,
            step.probe in self._norms and not has_unknown_scale,
            self._norms.get(step.probe, 0.0) / scale,
            is_scaled or has_unknown_scale,
            self._stage is not None,
            *(self._stage or (0.0, 0.0)),
            step.collectives,
            step.learning_rate,
        )


class LoggedSteps:
    """Remembers at which steps the rank has logged lately, and when."""

    def __init__(self) -> None:
        self.held: deque[tuple[float, float]] = deque(maxlen=MOST_ROWS)
        """A tap adds the time and the step of a row that it holds back. Any thread may."""
        self._new: deque[Floats] = deque(maxlen=_KEPT_CALLS)
        """Each has rows with the times, the steps and the first keys of some calls."""
        self._known: Floats = np.array([[-math.inf], [math.nan]])
        """It has a row of times and a row of steps."""

    def add(self, calls: Calls) -> None:
        """Notes calls of `log_metrics`."""
        first_values = np.searchsorted(calls.call, np.arange(len(calls.step)))
        part = np.array([calls.time, calls.step, calls.key.take(first_values, mode="clip")])
        self._new.append(part[:, calls.layout < PHASE_LAYOUTS])

    def steps_at(self, moments: Floats, last_steps: Floats | None) -> Floats:
        """Returns the step at which the rank had last logged by each moment, or NaN. It forgets old calls.

        `last_steps` has each key's latest step, if that is known. Automatic steps are counted back from it.
        """
        parts = [self._known]
        if self._new:
            times, steps, keys = np.concatenate(drain(self._new), axis=1)
            is_automatic = np.isnan(steps)
            if last_steps is not None and is_automatic.any():
                steps[is_automatic] = _counted_back(keys.astype(np.intp), last_steps)[is_automatic]
            parts.append(np.array([times, steps]))
        if self.held:
            parts.append(np.array(drain(self.held)).T)
        calls = np.concatenate(parts, axis=1)
        calls = calls[:, calls[0].argsort(kind="stable")]
        self._known = np.concatenate([calls[:, :1], calls[:, 1:][:, -_KEPT_CALLS:]], axis=1)
        found: Floats = calls[1, np.searchsorted(calls[0], moments, "right") - 1]
        return found


def _counted_back(keys: Indexes, last_steps: Floats) -> Floats:
    """Returns the steps of calls that begin with these keys, if each took its key's next step."""
    order = keys.argsort(kind="stable")
    later_calls = np.searchsorted(keys[order], keys[order], "right") - 1 - np.arange(len(keys))
    steps: Floats = widened(last_steps, keys.max() + 1, np.nan)[keys]
    steps[order] -= later_calls
    return steps
