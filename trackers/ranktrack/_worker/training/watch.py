"""Notes each backward pass and optimizer step for one tracker, on the training thread.

It does as little as it can, since it runs with cold caches: it reads a number or begins to copy it from the
GPU, and appends a note. `rows.py` adds the notes up.
"""

from __future__ import annotations

import math
import sys
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec

from ranktrack._diagnosis.evidence.collectives import queued_in_default_group
from ranktrack._worker.compiling import never_compiled
from ranktrack._worker.device import Snapshot
from ranktrack._worker.session import Session
from ranktrack._worker.training.gradients import Probe, early_parameter, norm_of
from ranktrack._worker.training.replicas import ReplicaWatch

MOST_NOTES = 16_384
"""While this many notes wait for the worker, later passes and steps are counted but not noted."""
MOST_OPTIMIZERS = 16
"""A run's later optimizers are not watched, since some programs make one for each step or parameter."""
_SEARCHES = 16
"""After an optimizer's first step, the graphs of at most this many steps are searched for its parameter."""


class Pass(msgspec.Struct, gc=False):
    """One backward pass."""

    serial: int
    """This many steps of any optimizer have come before it."""
    values: list[float] | Snapshot
    """These are a scaler's factor or 0, the norm of each of `probes`, and then the losses."""
    probes: list[Probe]
    is_stage: bool
    """If so, the sizes of the outputs and of their gradients stand in place of the losses."""


class Step(msgspec.Struct, gc=False):
    """One optimizer step."""

    serial: int
    optimizer: int
    step: int
    time: float
    seconds: float
    passes: int
    probe: Probe | None
    scale: float | None
    """This is the factor of a scaler that the passes could not see."""
    collectives: float
    learning_rate: float


class _Optimizer:
    def __init__(self, number: int, *, is_watched: bool) -> None:
        self.number = number
        self.is_watched = is_watched
        self.steps = 0
        self.stepped_at = math.nan
        self.has_had_pass = False
        self.probe: Probe | None = None
        """Once it is set it stays, since another parameter's gradient would look like a jump."""


class TrainingWatch:
    """Owns one tracker's counts of passes and steps, its probes, and the notes that wait for the worker.

    The hooks call it on the training thread, and the probes on autograd's while that thread waits. The worker
    takes from `notes`, and calls `begin_run` and `close`. An error in what the hooks call closes the watch,
    and the training goes on.
    """

    def __init__(self, session: Session) -> None:
        self.notes: deque[Pass | Step] = deque()
        self.is_closed = False
        self._session = session
        self._probes: list[Probe] = []
        self._replicas = ReplicaWatch(session.consistency, session.warn)
        self._optimizers = weakref.WeakKeyDictionary[Any, _Optimizer]()
        self._optimizer_count = 0
        self._count_before_run = 0
        self._searches_left = 1
        self._serial = 0

        # These fields are about the time since the last step.
        self._passes = 0
        self._has_pass_in_step = False
        self._found: Probe | None = None
        self._pass_ended_at = 0.0

        # These fields are about the present pass.
        self._norms: dict[Probe, Any] | None = None
        """It is None outside a pass that counts."""
        self._has_step_in_pass = False

    def begin_run(self) -> None:
        """Makes room for more optimizers. The counts go on, since ranks enter a run at different steps."""
        self._count_before_run = self._optimizer_count
        self._replicas.begin_run()
        self._searches_left = _SEARCHES

    def close(self) -> None:
        self.is_closed = True
        self._norms = None
        while self._probes:
            self._probes.pop().remove()

    def fail(self, error: Exception) -> None:
        self.close()
        self._session.warn(
            f"could not watch the training loop: {error!r}. Training goes on, with less diagnosis", "training"
        )

    @never_compiled
    def begin_pass(self, outputs: Sequence[Any], is_in_step: bool) -> None:
        """Only the first pass inside a step counts, since L-BFGS calls its closure any number of times."""
        try:
            if self.is_closed or (is_in_step and self._has_pass_in_step) or not _is_running():
                return
        except Exception as error:
            self.fail(error)
            return
        self._has_pass_in_step = is_in_step
        self._norms = {}
        if self._searches_left:
            self.find_parameter(outputs)

    @never_compiled
    def find_parameter(self, outputs: Sequence[Any]) -> None:
        """Puts a probe on an early parameter of a step's first pass, if an optimizer may still need one."""
        if self._norms is None or self._passes or self._found or not self._searches_left:
            return
        try:
            parameter = early_parameter(outputs)
            if parameter is None:
                return
            self._found = next((probe for probe in self._probes if probe.is_on(parameter)), None)
            if not self._found:
                self._found = Probe(parameter, self._take_gradient)
                self._probes.append(self._found)
        except Exception as error:
            self.fail(error)

    def note_step_in_pass(self) -> None:
        """Optimizers that step inside a pass, one for each parameter, count as one that steps at its end."""
        self._has_step_in_pass = self._norms is not None

    @never_compiled
    def abandon_pass(self) -> None:
        self._norms = None

    @never_compiled
    def end_pass(self, outputs: Sequence[Any], gradients: Sequence[Any], scaler: Any) -> None:
        """`scaler` is None, or a weak reference to the one that has scaled the loss."""
        norms = self._norms
        if norms is None:
            return
        self._norms = None
        try:
            if len(self.notes) < MOST_NOTES:
                losses = _losses(outputs)
                sizes = [] if losses else _sizes(outputs, gradients)
                values = [_scale_of(scaler()) if scaler else 0.0, *norms.values(), *(losses or sizes)]
                note = Pass(self._serial, values, [*norms], bool(sizes))
                for value in values:
                    if type(value) is not float:
                        note.values = Snapshot(values)
                        break
                self.notes.append(note)
        except Exception as error:
            self.fail(error)
            return
        self._passes += 1
        self._pass_ended_at = time.time()
        if self._has_step_in_pass:
            self._has_step_in_pass = False
            self._note_step(self, None, self._pass_ended_at)

    def end_step(self, optimizer: Any, scale: float | None) -> None:
        try:
            if not self.is_closed and (self._passes or _is_running()):
                self._note_step(optimizer, scale, time.time())
        except Exception as error:
            self.fail(error)

    def end_compiled_step(self, optimizer: Any) -> None:
        """Notes a step that is learnt of only later, and so is dated by its last pass."""
        try:
            if self.is_closed or _is_running():  # Once it is closed, the worker calls, and must not ask CUDA.
                self._note_step(optimizer, None, self._pass_ended_at if self._passes else time.time())
        except Exception as error:
            self.fail(error)

    def _note_step(self, optimizer: Any, scale: float | None, now: float) -> None:
        serial = self._serial
        passes = self._passes
        found = self._found
        self._serial += 1
        self._passes = 0
        self._has_pass_in_step = False
        self._found = None
        if self._searches_left and passes:
            self._searches_left -= 1

        state = self._optimizers.get(optimizer) or self._add(optimizer)
        if not state.is_watched:
            return
        state.steps += 1
        if passes and not state.probe:
            state.probe = found
            if not (found or state.has_had_pass):
                self._searches_left = _SEARCHES
            state.has_had_pass = True
        if len(self.notes) < MOST_NOTES:
            seconds = now - state.stepped_at
            step = Step(
                serial,
                state.number,
                state.steps,
                now,
                seconds,
                passes,
                state.probe,
                scale,
                queued_in_default_group(),
                _learning_rate(optimizer),
            )
            self.notes.append(step)
        state.stepped_at = now
        if optimizer is not self and not self.is_closed:
            self._replicas.after_step(optimizer, state.number, state.steps)

    def _add(self, optimizer: Any) -> _Optimizer:
        is_watched = self._optimizer_count - self._count_before_run < MOST_OPTIMIZERS
        state = _Optimizer(self._optimizer_count, is_watched=is_watched)
        self._optimizers[optimizer] = state
        self._optimizer_count += 1
        return state

    def _take_gradient(self, probe: Probe, gradient: Any) -> None:
        norms = self._norms
        if norms is None:
            return
        try:
            norm = norm_of(gradient)
            if norm is not None:
                norms[probe] = norms[probe] + norm if probe in norms else norm
        except Exception as error:
            self.fail(error)


def _is_running() -> bool:
    """Returns whether torch computes now, as opposed to tracing or capturing a CUDA graph."""
    torch = sys.modules["torch"]
    if torch._C._len_torch_dispatch_stack():
        keys = torch._C._TorchDispatchModeKey
        if torch._C._get_dispatch_mode(keys.FAKE) or torch._C._get_dispatch_mode(keys.PROXY):
            return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _scale_of(scaler: Any) -> Any:
    """Returns a scaler's factor as a number or a tensor on a GPU, or 0 if it has none."""
    scale = getattr(scaler, "_scale", None)
    if scale is None:
        return 0.0
    return scale if scale.is_cuda else scale.item()


def _learning_rate(optimizer: Any) -> float:
    try:
        rate = optimizer.param_groups[0]["lr"]
    except (AttributeError, LookupError):
        return math.nan
    return rate if isinstance(rate, float) else math.nan  # Reading a tensor might wait for a GPU.


def _sizes(outputs: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    """Returns the size of a stage's outputs and that of their gradients, or nothing if one is unknown."""
    sizes = []
    for tensors in (outputs, gradients):
        norms = [norm_of(tensor) for tensor in tensors]
        if not norms or any(norm is None for norm in norms):
            return []
        sizes.append(sum(norms[1:], norms[0]))
    return sizes


def _losses(outputs: Sequence[Any]) -> list[Any]:
    """Returns the scalars that a pass began from, or none if it began from anything else too.

    Each is a number, or else a tensor on a GPU.
    """
    losses = []
    for loss in outputs:
        if type(loss) is not sys.modules["torch"].Tensor:
            loss = getattr(loss, "_local_tensor", loss)
            if not hasattr(loss, "numel"):
                return []
        if loss.numel() != 1:
            return []
        if loss.is_cpu:
            losses.append(loss.item())
        elif loss.is_cuda:
            losses.append(loss)
    return losses
