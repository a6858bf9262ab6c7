"""The collective behind `all_reduce`."""

from __future__ import annotations

import contextlib
import queue
import time
import weakref
from collections.abc import Callable
from typing import Any

from ranktrack._model.records import TrackerError
from ranktrack._model.text import rank_ranges
from ranktrack._runtime import Warnings
from ranktrack._transport.connection import StoreLoop
from ranktrack._transport.groups import ProcessGroup, Store
from ranktrack._transport.verdict import Agreement, Missing, Verdict

_STORE_GRACE = 5.0


class Collective:
    """Gathers bytes from all ranks, once they have agreed to. One of the user's threads calls it at a time.

    With `threaded`, the store is called from a thread of our own, which lets a call to a frozen one time out.
    """

    def __init__(self, prefix: str, warn: Warnings, *, threaded: bool) -> None:
        self._prefix, self._warn, self._threaded = f"{prefix}/collective", warn, threaded
        self._agreement = Agreement()
        self._round = 0
        self._loop: StoreLoop | None = None
        self._world: Callable[[], object] = lambda: None

    def gather(self, group: ProcessGroup, payload: bytes, timeout: float, device: Any) -> list[bytes]:
        """Every rank's payload, in rank order."""
        self._round += 1
        verdict = self._agree(group, len(payload), timeout)
        if isinstance(verdict, Missing):
            raise TrackerError(
                f"all_reduce gave up waiting for {rank_ranges(verdict.ranks)}: every rank must call it, "
                "equally often. The values are kept for the next call"
            )
        padded = (len(payload).to_bytes(8, "little") + payload).ljust(8 + verdict.largest)
        parts = all_gather(padded, group.size, device)
        return [part[8 : 8 + int.from_bytes(part[:8], "little")] for part in parts]

    def skip(self) -> None:
        """Count a call that this rank gave up before `gather`, as the other ranks will."""
        self._round += 1

    def close(self) -> None:
        """A later `gather` connects anew."""
        loop, self._loop = self._loop, None
        if loop:
            loop.stop(wait=0.2)

    def _agree(self, group: ProcessGroup, size: int, timeout: float) -> Verdict:
        loop, round, end = self._connected_loop(), self._round, time.monotonic() + timeout
        answers: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        has_left = False

        def reach(store: Store) -> None:
            answers.put(
                self._agreement.reach(store, group, round, size, lambda: has_left or time.monotonic() >= end)
            )

        loop.run(group.store, reach)
        try:
            while not loop.server_has_ended and time.monotonic() < end + _STORE_GRACE:
                if self._threaded:
                    loop.supervise()
                loop.assist()
                with contextlib.suppress(queue.Empty):
                    return answers.get(timeout=0.2)
        finally:
            has_left = True  # after Ctrl-C too: the others must not enter without this rank
        why = loop.error or "no answer"
        self.close()
        raise TrackerError(f"all_reduce cannot reach the store, which rank 0 or its launcher hosts: {why}")

    def _connected_loop(self) -> StoreLoop:
        import torch.distributed as dist

        if self._loop is None or self._world() is not dist.group.WORLD:
            self.close()
            self._loop = StoreLoop("all-reduce", self._prefix, self._warn)
            self._world = weakref.ref(dist.group.WORLD)
            if self._threaded:
                self._loop.start_thread()
        return self._loop


def all_gather(payload: bytes, world_size: int, device: Any) -> list[bytes]:
    """Every rank's `payload`, all of one size. It may be called only after a `gather` has returned."""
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
        mine = torch.frombuffer(bytearray(payload), dtype=torch.uint8).to(device)
        parts = [torch.empty_like(mine) for _ in range(world_size)]
        dist.all_gather(parts, mine)
        return [row.tobytes() for row in torch.stack(parts).cpu().numpy()]
