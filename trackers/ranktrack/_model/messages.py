"""What a rank tells rank 0, and what rank 0 asks of all ranks.

Each rank's messages arrive once and in order. All ranks run one release, so this encoding may change freely.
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

STEP, TIME, WEIGHT, LAP, VISIT = VALUE_COLUMNS = range(5)
"""The columns of `Values.rows`. `Block` says what laps and visits are."""

POSITION_SIZE = 5
"""Where a rank is with a key: the round, visit and step, 1 if it has flushed there or else 0, and the lap."""


def key_id(key: str, reduce: Reduce) -> bytes:
    """Eight bytes that stand for a key on every rank, so that its name travels only once."""
    return hashlib.blake2b(f"{reduce} {key}".encode(), digest_size=8).digest()


class Join(Tagged, frozen=True):
    """A rank's first message."""

    host: str
    node: str
    process: ProcessId


class NewKeys(Tagged, frozen=True):
    """Comes before the first use of these keys' ids."""

    keys: tuple[tuple[str, Reduce], ...]


class Values(Tagged, frozen=True):
    """Logged values of positive weight, as float64."""

    reduce: Reduce
    round: int
    is_table: bool
    """If so, every row has a value for each of the keys. If not, each value has its own row and key."""
    key_ids: bytes
    rows: bytes
    values: bytes


class Moves(Tagged, frozen=True):
    """The rank has left one position with each of these keys and is at another, after the values so far.

    `moves` is rows of float64: for how many keys in turn it holds, the old position and the new one.
    A position of -inf is none.
    """

    key_ids: bytes
    moves: bytes


class Dropped(Tagged, frozen=True):
    """The rank's outbox was full, and it has dropped values of these keys.

    `spans` is float64: the round, the visit and the step of each key's first one, and then of its last.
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
    values: dict[str, float]


class Secrets(Tagged, frozen=True):
    """Those that the rank has learnt of since its last such message. They are masked, and never stored."""

    values: list[str]


class PollAnswer(Tagged, frozen=True):
    """To the `Poll` with the number `request`, after all that the rank had logged by then."""

    request: int
    waits_for_others: bool
    """Whether the rank is inside a collective."""
    stack: str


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
    """Equal for ranks that ask the same, so that one answer serves them all."""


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
    """Names a run. For a deferred tracker there is another whenever any of this changes."""

    run_id: str
    run: int = 0
    """After how many `start_run` calls a rank is in it."""
    is_followed: bool = True
    """Whether the ranks that never call `start_run` have moved on to it."""
    urls: dict[str, str] = msgspec.field(default_factory=dict)


class NextSteps(Tagged, frozen=True):
    """Where each key's automatic steps go on, after the run's earlier attempts."""

    steps: dict[str, int]
    rewound_to: float = -math.inf
    """They allow for every rewind to this step or a higher one."""
    run: int = 1
    """As in `Welcome`, except that 0 counts as 1."""


class LookUpAnswer(Tagged, frozen=True):
    """Answers a `LookUp`. `earlier` is None if the run would be new."""

    question: str
    earlier: EarlierRun | None


class Poll(Tagged, frozen=True):
    """Asks each rank for an `PollAnswer`."""

    wants_stack: bool


Request = Welcome | NextSteps | LookUpAnswer | Poll | EvidenceRequest

encode = msgspec.msgpack.encode
decode_messages = msgspec.msgpack.Decoder(list[Message]).decode
decode_request = msgspec.msgpack.Decoder(Request).decode
