"""The collective behind `all_reduce`, and the verdict by which either all ranks enter it or none."""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import time
import weakref
from collections.abc import Iterable
from typing import Any

from ranktrack._model import launchers
from ranktrack._model.records import TrackerError
from ranktrack._model.text import rank_ranges
from ranktrack._runtime import start_thread, wait_until
from ranktrack._transport.group import Group, Store, own_client

_STORE_GRACE = 5.0


class Exchange:
    def __init__(self, prefix: str, *, threaded: bool) -> None:
        self._prefix, self._threaded = f"{prefix}/exchange", threaded
        self._round = 0
        self._client: tuple[weakref.ref[Any], Store] | None = None
        self._member = f"{launchers.agent_restarts(os.environ)} {secrets.token_hex(6)}"
        self._generation = None if launchers.agent_address(os.environ) else 0

    def gather(self, group: Group, payload: bytes, timeout: float, device: Any) -> list[bytes]:
        """Every rank's payload, in rank order."""
        self._round += 1
        word, _, detail = self._ask(group, len(payload), timeout).partition(" ")
        if word == "missing":
            raise TrackerError(
                f"all_reduce gave up waiting for {detail}: every rank must call it, equally often. "
                "The values are kept for the next call"
            )
        if word != "go":
            raise TrackerError(
                f"all_reduce cannot reach the store, which rank 0 or its launcher hosts: {detail}"
            )
        return _all_gather(payload, int(detail), group.size, device)

    def skip(self) -> None:
        """Count a call that this rank gave up before `gather`, as the other ranks will."""
        self._round += 1

    def close(self) -> None:
        self._client = None

    def _ask(self, group: Group, size: int, timeout: float) -> str:
        """The verdict. Store timeouts do not bound a call to a frozen server, but a thread's join does."""
        answer: queue.SimpleQueue[str] = queue.SimpleQueue()
        end = [time.monotonic() + timeout]
        number = self._round

        def ask() -> None:
            try:
                answer.put(self._verdict(group, number, size, end))
            except RuntimeError as error:
                answer.put(f"error {str(error).splitlines()[0]}")

        if not (self._threaded and start_thread("all-reduce", ask).ident):
            ask()
        try:
            return answer.get(timeout=min(timeout, 1e6) + _STORE_GRACE)
        except queue.Empty:
            return "error no answer"
        finally:
            end[0] = 0  # after Ctrl-C too: the others must not enter without this rank

    def _verdict(self, group: Group, number: int, size: int, end: list[float]) -> str:
        import torch.distributed as dist

        if not self._client or self._client[0]() is not dist.group.WORLD:
            self._client = weakref.ref(dist.group.WORLD), own_client(group.store, self._prefix)
        store, generation = self._client[1], None
        # A plain check-in would let a late rank see everyone present, and enter alone.
        while generation != (latest := self._find_generation(store, group.rank)):
            generation, key = latest, f"{latest}/{number}"
            store.append(f"{key}/here", f"{group.rank} {size}\n")
            if store.add(f"{key}/count", 1) == group.size:
                store.compare_set(f"{key}/verdict", "", f"go {max(_arrivals(store, key).values())}")
            while not _is_decided(store, key, end) and time.monotonic() < end[0]:
                if self._find_generation(store, group.rank) != generation:
                    break
        if not store.check([f"{key}/verdict"]):
            missing = set(range(group.size)) - set(_arrivals(store, key))
            store.compare_set(f"{key}/verdict", "", f"missing {rank_ranges(missing or [group.rank])}")
        verdict: str = store.get(f"{key}/verdict").decode()
        if verdict.startswith("go"):
            self._generation = generation
            if group.rank == 0:  # all ranks are past the round before
                for name in ("here", "count", "verdict"):
                    store.delete_key(f"{generation}/{number - 1}/{name}")
        return verdict

    def _find_generation(self, store: Store, rank: int) -> int:
        """Which attempt's keys to use: torchrun's store keeps those of earlier ones."""
        me = f"{rank} {self._member}"
        while self._generation is None:
            log = store.get("members").decode().splitlines() if store.check(["members"]) else []
            generation, members = last_generation(log)
            if me in members:
                return generation
            store.append("members", f"{me}\n")
        return self._generation


def last_generation(log: Iterable[str]) -> tuple[int, list[str]]:
    """Split lines of "rank restarts nonce" into attempts; give the last one's number and lines.

    Each agent counts restarts for itself, so a rank that comes a second time also starts an attempt.
    """
    generation, restarts, members = 0, 0, dict[str, str]()
    for line in log:
        rank, count, _ = line.split()
        if rank in members or (members and int(count) > restarts):
            generation, restarts, members = generation + 1, 0, {}
        members[rank], restarts = line, max(restarts, int(count))
    return generation, list(members.values())


def _is_decided(store: Store, key: str, end: list[float]) -> bool:
    pause = min(1.0, end[0] - time.monotonic())
    return wait_until(lambda: store.check([f"{key}/verdict"]) or not end[0], pause) and bool(end[0])


def _arrivals(store: Store, key: str) -> dict[int, int]:
    """Each present rank's payload size."""
    return {int(rank): int(size) for rank, size in map(bytes.split, store.get(f"{key}/here").splitlines())}


def _all_gather(payload: bytes, size: int, world_size: int, device: Any) -> list[bytes]:
    """Gathering bytes lets every rank do the same sums in the same order, whatever keys each has."""
    import torch
    import torch.distributed as dist

    on_device: Any = contextlib.nullcontext()
    if "cpu" in dist.get_backend_config():
        device = "cpu"
    else:
        kind = dist.get_backend_config().partition(":")[0]
        module = torch.get_device_module(kind)
        bound = getattr(dist.group.WORLD, "bound_device_id", None)
        device = bound or device or torch.device(kind, module.current_device())
        on_device = module.device(device)
    with on_device, torch.inference_mode(False):
        mine = torch.frombuffer(bytearray(payload.ljust(size)), dtype=torch.uint8).to(device)
        parts = [torch.empty_like(mine) for _ in range(world_size)]
        dist.all_gather(parts, mine)
        return [row.tobytes() for row in torch.stack(parts).cpu().numpy()]
