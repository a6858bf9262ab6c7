"""Everything that a rank sends to one coordinator, in order.

A channel turns the calls of `log_metrics` into messages, by its encoder, and puts them into its outbox. Two
things can hold them back. A remote channel is *open* only once the process is in a group. And a value without
a step cannot be encoded until the coordinator has said where a resumed run's automatic steps go on. Console
output and causes overtake what is held, so that a traceback gets out in any case.
"""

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
from ranktrack._model.arrays import Floats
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

_HELD_OVERHEAD = 512
"""A held action without values counts as this many bytes."""
_RESUME_BELOW = 0.5
"""Once values are dropped, the outbox must empty to this share. A few long gaps beat many short ones."""


class _Held(NamedTuple):
    """An action that waits its turn in a channel. `calls` are the values that it sends, if any."""

    send: Callable[[], None]
    calls: Calls | None = None

    @property
    def size(self) -> int:
        return self.calls.nbytes if self.calls else _HELD_OVERHEAD

    @property
    def needs_next_steps(self) -> bool:
        """Whether any of its calls has no step, which the buffer notes as NaN."""
        return self.calls is not None and bool(np.isnan(self.calls.step).any())


class Channel:
    """Owns an outbox, the encoder of the present run, and the coordinator's answers.

    The worker's thread calls the methods, and any thread may read the attributes. Runs are numbered as the
    coordinator numbers them: a rank is in run N after its Nth `start_run`.
    """

    def __init__(self, keys: Keys, warn: Callable[[str, str], None]) -> None:
        self.outbox = Outbox(warn)
        self.join = Join(socket.gethostname(), node_name(), own_process())
        self.is_open = False
        self.dropped_values = 0
        self.starts = 0
        """This rank has called `start_run` this many times."""
        self.look_up_answers: dict[str, LookUpAnswer] = {}
        """It maps the question of each `LookUp` to the answer."""
        self._keys = keys
        self._warn = warn

        self._run = 1  # The values go to the run with this number.
        self._latest_run = 0  # The coordinator has told of no later run.
        self._welcomes: dict[int, Welcome] = {}
        self._encoder = Encoder(keys)

        self._before_open: list[Message] = []
        self._held: deque[_Held] = deque()
        self._held_bytes = 0
        self._has_given_up_values = False
        self._values_end = 0  # The last values that were encoded end at this offset of the outbox.

        self._has_asked_for_steps = False
        self._rewound_to = math.inf  # This is the lowest step that this rank has rewound to.
        self._steps_allow_for: float | None = None  # The last `NextSteps` allows for rewinds to this step.
        self._steps_of_later_runs: dict[int, NextSteps] = {}

        self.outbox.put(self.join)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    @property
    def waits_for_next_steps(self) -> bool:
        return self.is_open and self.is_holding

    @property
    def last_step(self) -> int | None:
        return self._encoder.last_step

    @property
    def last_steps(self) -> Floats:
        return self._encoder.last_steps

    @property
    def has_unconfirmed_values(self) -> bool:
        """Whether any values are held, were given up, or have yet to reach rank 0."""
        holds_values = any(held.calls for held in self._held)
        return holds_values or self._has_given_up_values or self.outbox.confirmed < self._values_end

    @property
    def welcome(self) -> Welcome | None:
        """What the coordinator has said of the run that this rank is in."""
        return self._welcomes.get(self.starts or self._latest_run)

    @property
    def is_welcomed(self) -> bool:
        """Whether the coordinator has told of any run, which shows that it has opened one."""
        return bool(self._welcomes)

    def open(self) -> None:
        """Sends what has waited for the process group."""
        self.is_open = True
        while self._before_open:
            self.outbox.put(self._before_open.pop(0))
        self._send_held()

    def put(self, message: Message) -> None:
        """Sends a message that is no metric. What belongs to the run waits until the channel is open."""
        if self.is_open or not (is_record(message) or isinstance(message, NewRun | Relabel)):
            self.outbox.put(message)
        else:
            self._before_open.append(message)

    def add_calls(self, calls: Calls, round: int, *, is_dropped: bool = False) -> None:
        """Sends calls of `log_metrics`. With `is_dropped`, it only tells rank 0 which values are missing."""
        send = self._drop_calls if is_dropped else self._send_calls
        if not self._send_in_order(_Held(lambda: send(calls, round), calls)):
            self.dropped_values += len(calls.value)
            self._warn_of_dropping()

    def start_round(self, round: int) -> None:
        self._send_in_order(_Held(lambda: self._put_all(self._encoder.start_round(round))))

    def let_points_complete(self, *, ends_points: bool = False) -> None:
        """Lets the open points complete without this rank. With `ends_points`, later values make others."""
        self._send_in_order(
            _Held(lambda: self._put_all(self._encoder.let_points_complete(ends_points=ends_points)))
        )

    def write_now(self) -> None:
        """Asks rank 0 to put all that came before on disk at once."""
        self._send_in_order(_Held(lambda: self.outbox.put(WriteNow())))

    def rewind(self, step: int) -> None:
        """Sends a rewind. Later values without a step are held until rank 0 says which steps are left."""

        def require_new_steps() -> None:
            self._rewound_to = min(self._rewound_to, step)

        self.put(RewindEntry(step, time.time()))
        self._send_in_order(_Held(require_new_steps))

    def take_answer(self, answer: Welcome | NextSteps | LookUpAnswer) -> None:
        """Takes note of what the coordinator has told all ranks."""
        if isinstance(answer, Welcome):
            self._welcomes[answer.run] = answer
            self._latest_run = max(self._latest_run, answer.run)
        elif isinstance(answer, LookUpAnswer):
            self.look_up_answers[answer.question] = answer
        else:
            if answer.run > self.starts:
                self._steps_of_later_runs[answer.run] = answer
            if answer.run == self._run:
                self.continue_from(answer.steps, answer.rewound_to)

    def continue_from(self, next_steps: Mapping[str, int], rewound_to: float = -math.inf) -> None:
        """Sets where each key's automatic steps go on, and sends the values that have waited for that."""
        self._encoder.continue_from(next_steps)
        self._steps_allow_for = rewound_to
        self._has_asked_for_steps = True
        self._send_held()

    def start_run(self, message: NewRun) -> None:
        self._enter_run(self.starts + 1, message)
        self.starts += 1
        self._steps_of_later_runs.pop(self.starts, None)

    def follow(self) -> bool:
        """Moves a rank that has never called `start_run` on to the latest run. Returns whether it did."""
        if self.starts or self._latest_run <= self._run or self.waits_for_next_steps:
            return False
        self._enter_run(self._latest_run, Follow(self._latest_run))
        return True

    def finish(self, *, is_awaited: bool = False) -> None:
        """Gives up what is still held, and sends `Finished`. `is_awaited` says that rank 0 is in reach."""
        self._give_up_held()
        if self._has_given_up_values and self.is_open and not self._has_next_steps and is_awaited:
            self._warn(
                "rank 0 is still reading the run's earlier attempts, and what this rank logged is dropped: "
                "raise RANKTRACK_FINISH_TIMEOUT",
                "not reduced",
            )
        self._put_all([*self._encoder.leave(), Finished()])

    @property
    def _has_next_steps(self) -> bool:
        """Whether the coordinator has told the next steps, and has allowed for this rank's rewinds."""
        return self._steps_allow_for is not None and self._steps_allow_for <= self._rewound_to

    def _enter_run(self, run: int, message: NewRun | Follow) -> None:
        """Sends `message`. If that changes the run, what is held is given up, and the steps start anew."""
        if run == self._run:
            self.put(message)
            return
        self._run = run
        self._give_up_held()
        self._put_all(self._encoder.leave())
        self._encoder = Encoder(self._keys)
        self._rewound_to = math.inf
        self._steps_allow_for = None
        self._has_asked_for_steps = False
        self.put(message)
        if run in self._steps_of_later_runs:
            self.take_answer(self._steps_of_later_runs[run])

    def _send_in_order(self, held: _Held) -> bool:
        """Does an action now, or once all before it are done. Returns False if there is no room for it."""
        if not self._has_asked_for_steps and held.needs_next_steps:
            self._has_asked_for_steps = True
            self.outbox.put(StepsWanted())
        if self._held_bytes >= outboxes.MAX_BYTES:
            return False
        self._held.append(held)
        self._held_bytes += held.size
        self._send_held()
        return True

    def _send_held(self) -> None:
        while self._held and self.is_open and (self._has_next_steps or not self._held[0].needs_next_steps):
            held = self._held.popleft()
            self._held_bytes -= held.size
            held.send()

    def _give_up_held(self) -> None:
        self._has_given_up_values |= any(held.calls for held in self._held)
        self._held.clear()
        self._held_bytes = 0

    def _send_calls(self, calls: Calls, round: int) -> None:
        full = _RESUME_BELOW if self._encoder.is_dropping else 1
        if self.outbox.fullness >= full:
            self._drop_calls(calls, round)
            self._warn_of_dropping()
        else:
            self._put_all(self._encoder.encode(calls, round))
            self._values_end = self.outbox.end

    def _drop_calls(self, calls: Calls, round: int) -> None:
        self.dropped_values += len(calls.value)
        self._put_all(self._encoder.drop(calls, round))

    def _put_all(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.outbox.put(message)

    def _warn_of_dropping(self) -> None:
        self._warn(
            f"over {outboxes.MAX_BYTES >> 20} MiB of values wait for rank 0; newer ones are dropped", "outbox"
        )


def is_record(message: Message) -> bool:
    """Returns whether the program logged the message into its run.

    A rank's console, its cause and its findings are no records, since they concern the job in any case.
    """
    is_logged = isinstance(message, Logged | FileChunk | SentFile | OpenRow)
    return is_logged and not isinstance(message, ConsoleEntry | CauseEntry | FindingEntry)
