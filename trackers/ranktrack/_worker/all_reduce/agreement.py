"""The agreement by which either all ranks enter the collective of `all_reduce`, or none does."""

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

_RECORD = struct.Struct("<4Q")
_RANK, _DIGEST, _SIZE, _KNOWN = range(4)
_NEVER = timedelta(days=7)  # torch prints two warnings for each wait that times out


class CheckIn(NamedTuple):
    """What a rank says of itself. It takes the same room in the store whatever the keys."""

    digest: int
    """Of its keys."""
    size: int
    """Of the message in which it would send them."""
    known: tuple[int, ...]
    """The digests of earlier verdicts for which it still has the keys of all ranks."""


class Go(Tagged, frozen=True):
    digest: int
    """Of every rank's keys."""
    senders: list[tuple[int, int]]
    """The rank and message size of the first with each set of keys. Empty if all ranks know `digest`."""
    know_the_same: bool
    """If not, because one was interrupted, all are to forget what they know."""


class Missing(Tagged, frozen=True):
    ranks: list[int]


Decision = Go | Missing
_decode = msgspec.msgpack.Decoder(Decision).decode


@dataclass
class Round:
    """One rank's part in one call. The user's thread sets `end`, and the store's thread the last two."""

    number: int
    check_in: CheckIn | None = None
    """None if the rank has given up before it could check in."""
    end: float = 0.0
    checked_in_to: int | None = None
    """The attempt that has its check-in for certain."""
    is_blocked: bool = False
    """Whether it is in a wait that only a verdict ends."""

    def is_over(self) -> bool:
        return time.monotonic() >= self.end


class Agreement:
    """One rank's part in each round's verdict, which the first `compare_set` decides.

    With a plain check-in, a late rank would see everyone present and enter alone. Only the store's thread
    calls it, and each method can be repeated after a broken connection.
    """

    def __init__(self) -> None:
        self._member = f"{launchers.agent_restarts(os.environ)} {secrets.token_hex(6)}"
        self._attempt = None if launchers.agent_address(os.environ) else 0
        self._oldest_round = 1  # of those that are still in the store

    def reach(self, store: Store, group: ProcessGroup, round: Round, *, may_block: bool) -> Decision:
        """Wait for the other ranks until the round is over.

        With `may_block` it does not poll. To give up, the caller must then repeat it on another connection.
        """
        round.is_blocked = False
        while True:
            attempt = self._find_attempt(store, group.rank)
            key = f"{attempt}/{round.number}"
            verdict = None
            if round.check_in and round.checked_in_to != attempt:
                verdict = _check_in(store, key, group, round.check_in)
                round.checked_in_to = attempt
            is_settled = self._attempt is not None  # until then, it has to look out for a newer attempt
            has_verdict = verdict or _wait(store, key, round, may_block=may_block and is_settled)
            if (has_verdict or round.is_over()) and self._find_attempt(store, group.rank) == attempt:
                break
        if verdict is None:
            has_verdict = has_verdict or store.check([f"{key}/decision"])
            absent = [] if has_verdict else _absent(_arrivals(store, key, group.size))
            verdict = _propose(store, key, Missing(absent or [group.rank]))
        if isinstance(verdict, Go):
            self._attempt = attempt
        return verdict

    def delete_before(self, store: Store, round: Round) -> None:
        """For one rank to call after a `Go`, which shows that all are past the earlier rounds."""
        while self._oldest_round < round.number:
            for name in ("here", "count", "decision"):
                store.delete_key(f"{self._attempt}/{self._oldest_round}/{name}")
            self._oldest_round += 1

    def _find_attempt(self, store: Store, rank: int) -> int:
        """Which attempt's keys to use: torchrun's store keeps those of earlier ones."""
        me = f"{rank} {self._member}"
        while self._attempt is None:
            log = store.get("members").decode().splitlines() if store.check(["members"]) else []
            attempt, members = last_attempt(log)
            if me in members:
                return attempt
            store.append("members", f"{me}\n")
        return self._attempt


def last_attempt(log: Iterable[str]) -> tuple[int, list[str]]:
    """Split lines of "rank restarts nonce" into attempts; give the last one's number and lines.

    Each agent counts restarts for itself, so another process with a known rank also starts an attempt.
    """
    attempt = 0
    restarts = 0
    members = dict[str, str]()
    for line in log:
        rank, count, _ = line.split()
        if members.get(rank, line) != line or (members and int(count) > restarts):
            attempt = attempt + 1
            restarts = 0
            members = {}
        members[rank], restarts = line, max(restarts, int(count))
    return attempt, list(members.values())


def digest_of(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def encode_check_in(rank: int, check_in: CheckIn) -> bytes:
    known = functools.reduce(operator.xor, check_in.known, 0)
    return _RECORD.pack(rank, check_in.digest, check_in.size, known)


def go_alone(check_in: CheckIn) -> Go:
    """The verdict in a world of one."""
    return Go(check_in.digest, [] if check_in.digest in check_in.known else [(0, check_in.size)], True)


def _go(arrivals: NDArray[np.uint64], known: tuple[int, ...]) -> Go:
    digest = digest_of(arrivals[:, _DIGEST].tobytes())
    know_the_same = bool((arrivals[:, _KNOWN] == arrivals[0, _KNOWN]).all())
    if know_the_same and digest in known:
        return Go(digest, [], know_the_same)
    senders = sorted(groups([arrivals[:, _DIGEST]])[0].tolist())
    return Go(digest, list(zip(senders, arrivals[senders, _SIZE].tolist(), strict=True)), know_the_same)


def _check_in(store: Store, key: str, group: ProcessGroup, check_in: CheckIn) -> Decision | None:
    """The last rank to arrive gets the verdict at once, and is the only one to read the others' records."""
    store.append(f"{key}/here", encode_check_in(group.rank, check_in))
    # A rank that repeats this counts twice, so the count only says when to look.
    if store.add(f"{key}/count", 1) < group.size:
        return None
    arrivals = _arrivals(store, key, group.size)
    return None if _absent(arrivals) else _propose(store, key, _go(arrivals, check_in.known))


def _wait(store: Store, key: str, round: Round, *, may_block: bool) -> bool:
    """Returns whether a verdict came in time. When it polls, it returns after a second at the latest."""
    keys = [f"{key}/decision"]
    round.is_blocked = may_block  # before `is_over` is asked, so that whoever ends the round sees it
    if may_block and not round.is_over():
        store.wait(keys, _NEVER)
        round.is_blocked = False
        return True
    round.is_blocked = False
    return wait_until(lambda: store.check(keys) or round.is_over(), 1) and not round.is_over()


def _propose(store: Store, key: str, verdict: Decision) -> Decision:
    """Returns the verdict that stands."""
    standing: Decision = _decode(store.compare_set(f"{key}/decision", "", msgspec.msgpack.encode(verdict)))
    return standing


def _arrivals(store: Store, key: str, size: int) -> NDArray[np.uint64]:
    """Each rank's record in its row, or zeros."""
    # This never matches, so it only reads. `get` takes two round trips, and waits if nobody has checked in.
    data = store.compare_set(f"{key}/here", "?", "")
    records = np.ndarray((len(data) // _RECORD.size, 4), "<u8", data)
    records = records.compress(records[:, _RANK] < size, axis=0)
    arrivals = np.zeros((size, 4), np.uint64)
    arrivals[records[:, _RANK]] = records
    return arrivals


def _absent(arrivals: NDArray[np.uint64]) -> list[int]:
    """A message is never empty, so a size of 0 means no record."""
    ranks: list[int] = (arrivals[:, _SIZE] == 0).nonzero()[0].tolist()
    return ranks
