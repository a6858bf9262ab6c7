"""Everything that a rank sends to one coordinator, in order."""

from __future__ import annotations

import math
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ranktrack._capture.hardware import node_name
from ranktrack._capture.liveness import own_process
from ranktrack._model.entries import (
    CauseEntry,
    ConsoleEntry,
    FileChunk,
    FindingEntry,
    Logged,
    RewindEntry,
    SentFile,
    StepsWanted,
)
from ranktrack._model.messages import (
    Finished,
    Follow,
    Join,
    LookUpAnswer,
    Message,
    NewRun,
    NextSteps,
    OpenRow,
    Relabel,
    Welcome,
    WriteNow,
)
from ranktrack._transport import outbox as outboxes
from ranktrack._transport.outbox import Outbox
from ranktrack._worker.metrics.calls import Calls, Keys
from ranktrack._worker.metrics.encoder import Encoder


class _Held(NamedTuple):
    send: Callable[[], None]
    calls: Calls | None = None

    @property
    def size(self) -> int:
        return self.calls.nbytes if self.calls else 512

    @property
    def needs_next_steps(self) -> bool:
        return self.calls is not None and bool(np.isnan(self.calls.step).any())


def is_record(message: Message) -> bool:
    """Whether the program has logged it. A rank's console and its ending concern the job in any case."""
    return isinstance(message, Logged | FileChunk | SentFile | OpenRow) and not isinstance(
        message, ConsoleEntry | CauseEntry | FindingEntry
    )


class Channel:
    """Fills an outbox, on the worker's thread.

    What is logged is held until `open`, and automatic steps until it is known where a resumed run goes on.
    Other messages overtake them, so that a traceback gets out in any case.
    """

    def __init__(self, keys: Keys, warn: Callable[[str, str], None]) -> None:
        self.outbox = Outbox(warn)
        self.dropped_values = 0
        self.starts = 0
        """How often this rank has called `start_run`."""
        self.latest_run = 0
        """The number of the latest run that the coordinator has told of."""
        self.found: dict[str, LookUpAnswer] = {}
        """The answers to `LookUp`, by question."""
        self._welcomes: dict[int, Welcome] = {}
        self._before_open: list[Message] = []
        self._run = 1  # the number of the run that its values go to
        self._keys = keys
        self._encoder = Encoder(keys)
        self._answers: dict[int, NextSteps] = {}  # the latest for each run that it may yet enter
        self._held: deque[_Held] = deque()
        self._held_bytes = self._values_end = 0
        self._is_open = self._has_asked = self._has_given_up = False
        self._rewound_to = math.inf
        self._answered_to: float | None = None  # as in `NextSteps`
        self._warn = warn
        self.outbox.put(Join(socket.gethostname(), node_name(), own_process()))

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    @property
    def last_step(self) -> int | None:
        return self._encoder.last_step

    @property
    def waits_for_next_steps(self) -> bool:
        return self._is_open and self.is_holding

    @property
    def has_unconfirmed_values(self) -> bool:
        is_held = any(held.calls for held in self._held)
        return is_held or self._has_given_up or self.outbox.confirmed < self._values_end

    @property
    def welcome(self) -> Welcome | None:
        """What the coordinator has said of the run that this rank is in."""
        return self._welcomes.get(self.starts or self.latest_run)

    @property
    def is_welcomed(self) -> bool:
        return bool(self._welcomes)

    def put(self, message: Message) -> None:
        if self._is_open or not (is_record(message) or isinstance(message, NewRun | Relabel)):
            self.outbox.put(message)
        else:
            self._before_open.append(message)

    def open(self) -> None:
        self._is_open = True
        while self._before_open:
            self.outbox.put(self._before_open.pop(0))
        self._release()

    def continue_from(self, next_steps: Mapping[str, int], rewound_to: float = -math.inf) -> None:
        self._encoder.continue_from(next_steps)
        self._answered_to = rewound_to
        self._has_asked = True
        self._release()

    def take_answer(self, answer: Welcome | NextSteps | LookUpAnswer) -> None:
        if isinstance(answer, Welcome):
            self._welcomes[answer.run] = answer
            self.latest_run = max(self.latest_run, answer.run)
            return
        if isinstance(answer, LookUpAnswer):
            self.found[answer.question] = answer
            return
        if answer.run > self.starts:
            self._answers[answer.run] = answer
        if answer.run == self._run:
            self.continue_from(answer.steps, answer.rewound_to)

    def start_run(self, message: NewRun) -> None:
        self._enter(self.starts + 1, message)
        self.starts += 1
        self._answers.pop(self.starts, None)

    def follow(self) -> bool:
        """Until its first `start_run`, a rank goes on to each new run. Returns whether it has just now."""
        goes_on = not self.starts and self.latest_run > self._run and not self.waits_for_next_steps
        if goes_on:
            self._enter(self.latest_run, Follow(self.latest_run))
        return goes_on

    def rewind(self, step: int) -> None:
        """The automatic steps that are logged from now on wait for rank 0 to say what survives."""

        def wait_for_answer() -> None:
            self._rewound_to = min(self._rewound_to, step)

        self.put(RewindEntry(step, time.time()))
        self._hold(_Held(wait_for_answer))

    def add_calls(self, calls: Calls, round: int, *, is_dropped: bool = False) -> None:
        send = self._drop_calls if is_dropped else self._send_calls
        if not self._hold(_Held(lambda: send(calls, round), calls)):
            self.dropped_values += len(calls.value)
            self._warn_of_dropping()

    def start_round(self, round: int) -> None:
        self._hold(_Held(lambda: self._put_all(self._encoder.start_round(round))))

    def release_points(self, *, for_good: bool = False) -> None:
        self._hold(_Held(lambda: self._put_all(self._encoder.release_points(for_good=for_good))))

    def write_now(self) -> None:
        self._hold(_Held(lambda: self.outbox.put(WriteNow())))

    def finish(self, *, is_awaited: bool = False) -> None:
        """What is still held is given up. `is_awaited` says that there is a coordinator to miss it."""
        self._give_up_held()
        if self._has_given_up and self._is_open and not self._has_next_steps and is_awaited:
            self._warn(
                "rank 0 is still reading the run's earlier attempts, and what this rank logged is dropped: "
                "raise RANKTRACK_FINISH_TIMEOUT",
                "not reduced",
            )
        self._put_all([*self._encoder.leave(), Finished()])

    @property
    def _has_next_steps(self) -> bool:
        return self._answered_to is not None and self._answered_to <= self._rewound_to

    def _enter(self, run: int, message: NewRun | Follow) -> None:
        """What is still held for another run is given up."""
        is_another = run != self._run
        self._run = run
        if is_another:
            self._give_up_held()
            self._put_all(self._encoder.leave())
            self._encoder, self._rewound_to = Encoder(self._keys), math.inf
            self._answered_to = None
            self._has_asked = False
        self.put(message)
        if is_another and (answer := self._answers.get(run)):
            self.take_answer(answer)

    def _give_up_held(self) -> None:
        self._has_given_up |= any(held.calls for held in self._held)
        self._held.clear()
        self._held_bytes = 0

    def _hold(self, held: _Held) -> bool:
        if not self._has_asked and held.needs_next_steps:
            self._has_asked = True
            self.outbox.put(StepsWanted())
        if self._held_bytes >= outboxes.MAX_BYTES:
            return False
        self._held.append(held)
        self._held_bytes += held.size
        self._release()
        return True

    def _release(self) -> None:
        while self._held and self._is_open and (self._has_next_steps or not self._held[0].needs_next_steps):
            held = self._held.popleft()
            self._held_bytes -= held.size
            held.send()

    def _send_calls(self, calls: Calls, round: int) -> None:
        if self.outbox.fullness >= (0.5 if self._encoder.is_dropping else 1):  # few long gaps, not many short
            self._drop_calls(calls, round)
            self._warn_of_dropping()
        else:
            self._put_all(self._encoder.encode(calls, round))
            self._values_end = self.outbox.end

    def _put_all(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.outbox.put(message)

    def _drop_calls(self, calls: Calls, round: int) -> None:
        self.dropped_values += len(calls.value)
        self._put_all(self._encoder.drop(calls, round))

    def _warn_of_dropping(self) -> None:
        self._warn(
            f"over {outboxes.MAX_BYTES >> 20} MiB of values wait for rank 0; newer ones are dropped", "outbox"
        )
