"""The agreement by which either all ranks enter the collective of `all_reduce`, or none does."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterable

import msgspec

from ranktrack._model import launchers
from ranktrack._model.entries import Tagged
from ranktrack._runtime import wait_until
from ranktrack._transport.groups import ProcessGroup, Store


class Go(Tagged, frozen=True):
    largest: int
    """The size of the largest payload."""


class Missing(Tagged, frozen=True):
    ranks: list[int]


Verdict = Go | Missing


class Agreement:
    """One rank's part in each round's verdict, which the first `compare_set` decides.

    With a plain check-in, a late rank would see everyone present and enter alone.
    """

    def __init__(self) -> None:
        self._member = f"{launchers.agent_restarts(os.environ)} {secrets.token_hex(6)}"
        self._attempt = None if launchers.agent_address(os.environ) else 0

    def reach(
        self, store: Store, group: ProcessGroup, round: int, size: int, is_over: Callable[[], bool]
    ) -> Verdict:
        """Wait for the other ranks until `is_over`. It can be repeated after a broken connection."""
        attempt = None
        while attempt != (latest := self._find_attempt(store, group.rank)):
            attempt, key = latest, f"{latest}/{round}"
            store.append(f"{key}/here", f"{group.rank} {size}\n")
            # A rank that repeats this counts twice, so the count only says when to look.
            if (
                store.add(f"{key}/count", 1) >= group.size
                and len(sizes := _arrivals(store, key)) == group.size
            ):
                _propose(store, key, Go(max(sizes.values())))
            while not _wait_for_verdict(store, key, is_over):
                if self._find_attempt(store, group.rank) != attempt:
                    break
        if not store.check([f"{key}/verdict"]):
            missing = set(range(group.size)) - set(_arrivals(store, key))
            _propose(store, key, Missing(sorted(missing or [group.rank])))
        verdict: Verdict = msgspec.json.decode(store.get(f"{key}/verdict"), type=Verdict)
        if isinstance(verdict, Go):
            self._attempt = attempt
            if group.rank == 0:  # all ranks are past the round before
                for name in ("here", "count", "verdict"):
                    store.delete_key(f"{attempt}/{round - 1}/{name}")
        return verdict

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
    attempt, restarts, members = 0, 0, dict[str, str]()
    for line in log:
        rank, count, _ = line.split()
        if members.get(rank, line) != line or (members and int(count) > restarts):
            attempt, restarts, members = attempt + 1, 0, {}
        members[rank], restarts = line, max(restarts, int(count))
    return attempt, list(members.values())


def _wait_for_verdict(store: Store, key: str, is_over: Callable[[], bool]) -> bool:
    return wait_until(lambda: store.check([f"{key}/verdict"]) or is_over(), 1)


def _propose(store: Store, key: str, verdict: Verdict) -> None:
    store.compare_set(f"{key}/verdict", "", msgspec.json.encode(verdict))


def _arrivals(store: Store, key: str) -> dict[int, int]:
    """Each present rank's payload size."""
    return {int(rank): int(size) for rank, size in map(bytes.split, store.get(f"{key}/here").splitlines())}
