"""The agreement by which either all ranks enter the collective of `all_reduce`, or none does.

It would not do for the ranks only to check in. One that arrived after the others had timed out would see them
all present, enter the collective alone, and pair with their next gradient. So each round has one *decision*.
The last rank to arrive proposes `Go`, a rank whose time is up proposes `Missing`, and whichever proposal
reaches the store first stands, by `compare_set`.

A round has three keys in the store: "here" collects the check-ins, "count" counts them, and "decision" holds
the result.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import os
import secrets
import struct
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ranktrack._model import launchers
from ranktrack._model.arrays import groups
from ranktrack._model.entries import Tagged
from ranktrack._runtime.threads import wait_until
from ranktrack._transport.store import ProcessGroup, Store

_CHECK_IN = struct.Struct("<4Q")
"""In the store, a check-in is these four numbers, of which the last stands for all of `CheckIn.known`."""
_RANK = 0
_DIGEST = 1
_SIZE = 2
_KNOWN = 3

_NEVER = timedelta(days=7)  # Torch prints two warnings for each wait that times out.
_LONGEST_POLL = 1.0  # A rank that polls looks for a newer attempt after this many seconds.


class CheckIn(NamedTuple):
    """What a rank says of itself. It takes the same room in the store whatever the keys."""

    digest: int
    """This is the digest of the rank's keys."""
    size: int
    """The message in which it would send them has this many bytes."""
    known: tuple[int, ...]
    """These are the digests of the earlier decisions for which it still has the keys of all ranks."""


class Go(Tagged, frozen=True):
    """The decision that all ranks enter the collective."""

    digest: int
    """This is the digest of every rank's keys, in the order of the ranks."""
    senders: list[tuple[int, int]]
    """The first rank with each set of keys must send it, in a message of this size. The list is empty if all
    ranks know `digest`."""
    know_the_same: bool
    """Whether all ranks remember the same decisions. If not, as after an interrupt, all must forget them."""


class Missing(Tagged, frozen=True):
    """The decision that no rank enters the collective, since these had not arrived in time."""

    ranks: list[int]


Decision = Go | Missing
_decode = msgspec.msgpack.Decoder(Decision).decode


@dataclass
class Round:
    """One rank's part in one call. The store's thread sets the last two fields, and the user's the others."""

    number: int
    check_in: CheckIn | None = None
    """It is None if the rank has given up before it could check in."""
    end: float = 0.0
    """The rank waits for the others until this time of the monotonic clock."""
    checked_in_to: int | None = None
    """This attempt has the rank's check-in for certain."""
    is_blocked: bool = False
    """Whether the store's thread is in a wait that only a decision ends."""

    def is_over(self) -> bool:
        return time.monotonic() >= self.end


class Agreement:
    """One rank's side of the agreement, through all rounds.

    Only the store's thread calls it, and each method is safe to repeat after a broken connection.

    Torchrun's store outlives a restart, and keeps the rounds of earlier attempts. So under torchrun the keys
    begin with the number of the attempt, which the ranks work out from a list of members in the store.
    """

    def __init__(self) -> None:
        self._member = f"{launchers.agent_restarts(os.environ)} {secrets.token_hex(6)}"
        # Under torchrun, the attempt is certain only once a round has ended with `Go`.
        self._attempt = None if launchers.agent_address(os.environ) else 0
        self._oldest_stored_round = 1

    def reach(self, store: Store, group: ProcessGroup, round: Round, *, may_block: bool) -> Decision:
        """Checks in, waits for the other ranks until the round is over, and returns the decision.

        With `may_block` it does not poll. To give up, the caller must then repeat it on another connection.
        """
        round.is_blocked = False
        while True:
            attempt = self._find_attempt(store, group.rank)
            key = f"{attempt}/{round.number}"
            decision = None
            if round.check_in and round.checked_in_to != attempt:
                decision = _check_in(store, key, group, round.check_in)
                round.checked_in_to = attempt
            # While the attempt is uncertain, the rank must poll, to look out for a newer one.
            blocks = may_block and self._attempt is not None
            is_decided = decision is not None or _wait(store, key, round, may_block=blocks)
            if (is_decided or round.is_over()) and self._find_attempt(store, group.rank) == attempt:
                break
        if decision is None:
            # If another rank has decided, this proposal is refused, and only serves to read that decision.
            is_decided = is_decided or store.check([f"{key}/decision"])
            absent = [] if is_decided else _absent(_arrivals(store, key, group.size))
            decision = _propose(store, key, Missing(absent or [group.rank]))
        if isinstance(decision, Go):
            self._attempt = attempt
        return decision

    def delete_before(self, store: Store, round: Round) -> None:
        """Deletes the earlier rounds. One rank calls it after a `Go`, which shows that all are past them."""
        while self._oldest_stored_round < round.number:
            for name in ("here", "count", "decision"):
                store.delete_key(f"{self._attempt}/{self._oldest_stored_round}/{name}")
            self._oldest_stored_round += 1

    def _find_attempt(self, store: Store, rank: int) -> int:
        """Returns the number of the present attempt, and adds this rank to its members if it is not one."""
        me = f"{rank} {self._member}"
        while self._attempt is None:
            log = store.get("members").decode().splitlines() if store.check(["members"]) else []
            attempt, members = last_attempt(log)
            if me in members:
                return attempt
            store.append("members", f"{me}\n")
        return self._attempt


def last_attempt(log: Iterable[str]) -> tuple[int, list[str]]:
    """Splits lines of "rank restarts nonce" into attempts, and returns the last one's number and lines.

    Each agent counts restarts for itself, so another process with a known rank also starts an attempt.
    """
    attempt = 0
    restarts = 0
    members = dict[str, str]()
    for line in log:
        rank, count, _ = line.split()
        is_other_process = members.get(rank, line) != line
        if is_other_process or (members and int(count) > restarts):
            attempt += 1
            restarts = 0
            members = {}
        members[rank] = line
        restarts = max(restarts, int(count))
    return attempt, list(members.values())


def digest_of(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def encode_check_in(rank: int, check_in: CheckIn) -> bytes:
    known = functools.reduce(operator.xor, check_in.known, 0)
    return _CHECK_IN.pack(rank, check_in.digest, check_in.size, known)


def go_alone(check_in: CheckIn) -> Go:
    """Returns the decision in a job of one rank."""
    senders = [] if check_in.digest in check_in.known else [(0, check_in.size)]
    return Go(check_in.digest, senders, know_the_same=True)


def _go(arrivals: NDArray[np.uint64], known: tuple[int, ...]) -> Go:
    """Returns the decision for when all ranks have arrived. `known` is from this rank's check-in."""
    digest = digest_of(arrivals[:, _DIGEST].tobytes())
    know_the_same = bool((arrivals[:, _KNOWN] == arrivals[0, _KNOWN]).all())
    if know_the_same and digest in known:
        return Go(digest, [], know_the_same)
    first_with_each_digest = groups([arrivals[:, _DIGEST]])[0]
    senders = sorted(first_with_each_digest.tolist())
    return Go(digest, list(zip(senders, arrivals[senders, _SIZE].tolist(), strict=True)), know_the_same)


def _check_in(store: Store, key: str, group: ProcessGroup, check_in: CheckIn) -> Decision | None:
    """Checks in. The last rank to arrive alone reads all check-ins, and gets the decision at once."""
    store.append(f"{key}/here", encode_check_in(group.rank, check_in))
    # A rank that repeats this counts twice, so the count only says when to look.
    if store.add(f"{key}/count", 1) < group.size:
        return None
    arrivals = _arrivals(store, key, group.size)
    return None if _absent(arrivals) else _propose(store, key, _go(arrivals, check_in.known))


def _wait(store: Store, key: str, round: Round, *, may_block: bool) -> bool:
    """Waits for a decision, and returns whether one came in time. When it polls, it may return early."""
    keys = [f"{key}/decision"]
    round.is_blocked = may_block  # It is set before `is_over` is asked, so whoever ends the round sees it.
    if may_block and not round.is_over():
        store.wait(keys, _NEVER)
        round.is_blocked = False
        return True
    round.is_blocked = False
    has_ended = wait_until(lambda: store.check(keys) or round.is_over(), _LONGEST_POLL)
    return has_ended and not round.is_over()


def _propose(store: Store, key: str, decision: Decision) -> Decision:
    """Proposes a decision, and returns the one that stands."""
    standing: Decision = _decode(store.compare_set(f"{key}/decision", "", msgspec.msgpack.encode(decision)))
    return standing


def _arrivals(store: Store, key: str, size: int) -> NDArray[np.uint64]:
    """Returns a row for each rank: its check-in, or zeros."""
    # This never matches, so it only reads. `get` takes two round trips, and waits if nobody has checked in.
    data = store.compare_set(f"{key}/here", "?", "")
    check_ins = np.ndarray((len(data) // _CHECK_IN.size, 4), "<u8", data)
    check_ins = check_ins.compress(check_ins[:, _RANK] < size, axis=0)
    arrivals = np.zeros((size, 4), np.uint64)
    arrivals[check_ins[:, _RANK]] = check_ins
    return arrivals


def _absent(arrivals: NDArray[np.uint64]) -> list[int]:
    """Returns the ranks that have not checked in. A message is never empty, so their size is 0."""
    ranks: list[int] = (arrivals[:, _SIZE] == 0).nonzero()[0].tolist()
    return ranks
