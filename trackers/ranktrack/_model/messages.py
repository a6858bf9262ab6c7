"""The *messages* that a rank sends to the coordinator, and the *requests* that the coordinator sends to all.

The records in `entries.py` and the evidence in `evidence.py` are messages too. The unions at the end of each
half list all kinds. `_coordinator/dispatcher.py` receives the messages, and the worker answers the requests.

Each rank's messages arrive once and in order. None of this is stored, and all ranks run the same release, so
the encoding may change freely.
"""

from __future__ import annotations

import hashlib
import math

import msgspec

from ranktrack._model.aggregations import Reduce
from ranktrack._model.earlier import EarlierRun
from ranktrack._model.entries import CauseEntry, FileChunk, Logged, SentFile, Tagged
from ranktrack._model.evidence import ConsistencyReport, Evidence, EvidenceRequest, ProcessId
from ranktrack._model.run_config import RunConfig

# These are the columns of `Values.rows`. `Block` says what laps and visits are.
STEP = 0
TIME = 1
WEIGHT = 2
LAP = 3
VISIT = 4
VALUE_COLUMNS = range(VISIT + 1)

POSITION_SIZE = 5
"""A rank's position in a key is sent as this many floats, in the order in which positions are compared.

They are the round, the visit, the step, 1 if the rank has flushed there and otherwise 0, and the lap.
"""


def key_id(key: str, reduce: Reduce) -> bytes:
    """Returns eight bytes that stand for a key on every rank, so that its name travels only once."""
    return hashlib.blake2b(f"{reduce} {key}".encode(), digest_size=8).digest()


class Join(Tagged, frozen=True):
    """A rank's first message, which says where it runs."""

    host: str
    node: str
    process: ProcessId


class NewKeys(Tagged, frozen=True):
    """Gives keys with their reductions, before the first message that uses their ids."""

    keys: tuple[tuple[str, Reduce], ...]


class Values(Tagged, frozen=True):
    """Logged values of one reduction and round. Those with a weight of 0 are not sent.

    The arrays travel as bytes, so that rank 0 can join many ranks' messages without a look at each value.
    """

    reduce: Reduce
    round: int
    is_table: bool
    """If it is True, each row has a value for every key. Otherwise each value has its own row and key."""
    key_ids: bytes
    """The keys' `key_id`s, joined."""
    rows: bytes
    """Rows of float64, with the `VALUE_COLUMNS`."""
    values: bytes
    """The values as float64, row by row."""


class Moves(Tagged, frozen=True):
    """The rank has left one position with each of these keys and is at another, after the values so far.

    This is how rank 0 knows that a point is complete. `moves` is rows of float64. Each has the number of
    consecutive keys for which it holds, their old position and their new one. A position of -inf means none.
    """

    key_ids: bytes
    moves: bytes


class Dropped(Tagged, frozen=True):
    """The rank's outbox was full, and it has dropped values of these keys.

    `spans` is float64. It has the round, visit and step of each key's first dropped value, and then its last.
    """

    key_ids: bytes
    spans: bytes


class NewRound(Tagged, frozen=True):
    """The rank has returned from this many `all_reduce` calls, and sent all that it logged before."""

    round: int


class OpenRow(Tagged, frozen=True):
    """A row that W&B has yet to commit. Its points are provisional, and the finished row replaces them."""

    values: dict[str, float]
    step: int
    time: float


class WriteNow(Tagged, frozen=True):
    """Asks for what came before to be put on disk at once."""


class SystemSample(Tagged, frozen=True):
    """A reading of a node's hardware, or of a GPU that only this rank can see."""

    values: dict[str, float]


class Secrets(Tagged, frozen=True):
    """The secrets that the rank has newly learnt, so that rank 0 can mask them. They are never stored."""

    values: list[str]


class PollAnswer(Tagged, frozen=True):
    """Answers the `Poll` with the number `request`, after all that the rank had logged by then."""

    request: int
    waits_for_others: bool
    """Whether the rank is inside a collective."""
    stack: str
    """Where its main thread is, if the poll asked and no stack was sent before."""


class NewRun(Tagged, frozen=True):
    """The rank has called `start_run`, and what follows belongs to its next run."""

    config: RunConfig
    failure: CauseEntry | None
    """Why the rank's last run ended, unless it went well."""


class Relabel(Tagged, frozen=True):
    """The rank's run gets another name, or other tags in place of all that it has."""

    name: str | None
    tags: list[str] | None


class LookUp(Tagged, frozen=True):
    """Asks what the rank's next `start_run` would continue. The answer is a `LookUpAnswer`."""

    config: RunConfig
    up_to_step: int | None
    question: str
    """It is equal for ranks that ask the same, so that one answer serves them all."""


class Follow(Tagged, frozen=True):
    """The rank has never called `start_run`. What follows belongs to this run, which another has started."""

    run: int


class Finished(Tagged, frozen=True):
    """The rank has sent all of its values."""


MetricMessage = NewKeys | Values | Moves | Dropped | NewRound
ControlMessage = (
    Join
    | OpenRow
    | FileChunk
    | SentFile
    | WriteNow
    | SystemSample
    | Secrets
    | PollAnswer
    | NewRun
    | Relabel
    | LookUp
    | Follow
    | Finished
)
Message = MetricMessage | ControlMessage | Evidence | ConsistencyReport | Logged


class Welcome(Tagged, frozen=True):
    """Tells the ranks the id of a run. Another `Welcome` follows whenever any of its fields changes."""

    run_id: str
    run: int = 0
    """The run's number, which is how often a rank in it has called `start_run`."""
    is_followed: bool = True
    """Whether the ranks that never call `start_run` have moved on to it."""
    urls: dict[str, str] = msgspec.field(default_factory=dict)
    folder: bytes = b""
    """Where rank 0 sees the run folder."""
    attempt: float = 0.0
    """When the attempt began, which names it in the files of `_journal/causes.py`."""


class NextSteps(Tagged, frozen=True):
    """Where each key's automatic steps go on, after the run's earlier attempts."""

    steps: dict[str, int]
    rewound_to: float = -math.inf
    """The steps allow for every rewind to this step or a higher one."""
    run: int = 1
    """The run's number as in `Welcome`, except that 0 counts as 1."""


class LookUpAnswer(Tagged, frozen=True):
    """Answers a `LookUp`. `earlier` is None if the run would be new."""

    question: str
    earlier: EarlierRun | None


class Poll(Tagged, frozen=True):
    """Asks each rank for a `PollAnswer`. Rank 0 sends it at shutdown, to learn who is still there."""

    wants_stack: bool


Request = Welcome | NextSteps | LookUpAnswer | Poll | EvidenceRequest

encode = msgspec.msgpack.encode
decode_messages = msgspec.msgpack.Decoder(list[Message]).decode
decode_request = msgspec.msgpack.Decoder(Request).decode
