"""The collective behind `all_reduce`, and the wait for the verdict that lets a rank enter it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranktrack._model.arrays import Floats
from ranktrack._model.records import TrackerError
from ranktrack._model.text import rank_ranges
from ranktrack._runtime import Warnings
from ranktrack._transport.connection import StoreLoop
from ranktrack._transport.groups import ProcessGroup, Store
from ranktrack._transport.verdict import Agreement, CheckIn, Go, Missing, Round, Verdict, go_alone

Enter = Callable[[Go], dict[str, float]]
"""Makes a round's collectives, by `exchange` and `combine`. It is called on all ranks or on none."""

_STORE_GRACE = 5.0
_GRACE_WHEN_LEAVING = 2.0


class Collective:
    """Owns the count of rounds and a connection to the store. One of the user's threads calls it at a time.

    With `threaded`, the store is called from a thread of our own, which lets a call to a frozen one time out.
    """

    def __init__(self, prefix: str, warn: Warnings, *, threaded: bool) -> None:
        self._prefix, self._warn, self._threaded = f"{prefix}/collective", warn, threaded
        self._agreement = Agreement()
        self._rounds = itertools.count(1)
        self._loop: StoreLoop | None = None
        self._world: Callable[[], object] = lambda: None

    @contextlib.contextmanager
    def round(
        self, group: ProcessGroup | None
    ) -> Iterator[Callable[[CheckIn, float, Enter], dict[str, float]]]:
        """Gives the function by which to check in. However the block ends, the round is counted."""
        if group is None or group.size == 1:
            yield lambda check_in, timeout, enter: enter(go_alone(check_in))
            return
        round = Round(next(self._rounds))
        try:
            yield functools.partial(self._take_part, group, round)
        finally:
            if round.check_in is None:  # the others need not wait for their timeout
                self._leave(group, round)

    def close(self) -> None:
        """A later round connects anew."""
        loop, self._loop = self._loop, None
        if loop:
            loop.stop(wait=0.2)

    def _take_part(
        self, group: ProcessGroup, round: Round, check_in: CheckIn, timeout: float, enter: Enter
    ) -> dict[str, float]:
        try:
            round.end, round.check_in = time.monotonic() + timeout, check_in
            verdict = self._agree(group, round, _STORE_GRACE)
        except TrackerError:
            raise
        except (
            BaseException
        ):  # Ctrl-C: if it is too late to withdraw, the others are waiting in the collective
            if isinstance(last_word := self._leave(group, round), Go):
                enter(last_word)
            raise
        if isinstance(verdict, Missing):
            raise TrackerError(
                f"all_reduce gave up waiting for {rank_ranges(verdict.ranks)}: every rank must call it, "
                "equally often. The values are kept for the next call"
            )
        return enter(verdict)

    def _leave(self, group: ProcessGroup, round: Round) -> Verdict | None:
        round.end = time.monotonic()
        with contextlib.suppress(TrackerError):
            return self._agree(group, round, _GRACE_WHEN_LEAVING)
        return None

    def _agree(self, group: ProcessGroup, round: Round, grace: float) -> Verdict:
        loop, caller = self._connected_loop(), threading.get_ident()
        answers: queue.SimpleQueue[Verdict] = queue.SimpleQueue()

        def reach(store: Store) -> None:
            # Nothing could end a blocking wait on the user's thread, not even Ctrl-C.
            verdict = self._agreement.reach(store, group, round, may_block=threading.get_ident() != caller)
            answers.put(verdict)
            if group.rank == 0 and isinstance(verdict, Go):
                self._agreement.delete_before(store, round)

        loop.run(group.store, reach)
        while not loop.is_refused and (left := round.end - time.monotonic()) > -grace:
            if self._threaded:
                loop.supervise(at_once=left <= 0 and round.is_blocked)
            loop.assist()
            with contextlib.suppress(queue.Empty):
                return answers.get(timeout=min(left, 0.2) if left > 0 else 0.05)
        why = loop.error or "no answer"
        round.end = 0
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


def exchange(
    group: ProcessGroup | None, senders: Sequence[tuple[int, int]], message: bytes, device: Any
) -> list[bytes]:
    """The messages of the `senders`, each a rank and a size. Unlike in a gather, others take no room."""
    own = group.rank if group else 0
    joined = bytearray().join(message if rank == own else bytes(size) for rank, size in senders)
    (summed,) = _all_reduce(group, [("SUM", np.frombuffer(joined, np.uint8))], device)
    return [part.tobytes() for part in _split(summed, [size for _, size in senders])]


def combine(
    group: ProcessGroup | None, arrays: Sequence[tuple[np.ufunc, Floats]], device: Any
) -> list[Floats]:
    """Each array over all ranks, by its `np.add`, `np.minimum` or `np.maximum`.

    The sums share one collective, and the extremes another.
    """
    sums = [array for function, array in arrays if function is np.add]
    extremes = [_SIGNS[function] * array for function, array in arrays if function is not np.add]
    joined = [("SUM", np.concatenate(sums))] if sums else []
    if extremes:  # what a backend's MAX does with NaN is undefined, so it travels as a flag
        is_nan = np.isnan(values := np.concatenate(extremes))
        joined.append(("MAX", np.concatenate([np.where(is_nan, 0, values), is_nan])))
    results = _all_reduce(group, joined, device)
    summed = _split(results[0], map(len, sums)) if sums else iter(())
    largest: Iterator[Floats] = iter(())
    if extremes:
        values, flags = results[-1].reshape(2, -1)
        largest = _split(np.where(flags, np.nan, values), map(len, extremes))
    # Adding 0 turns -0.0 into 0.0, between which ranks might choose differently.
    return [next(summed) if f is np.add else _SIGNS[f] * next(largest) + 0.0 for f, _ in arrays]


_SIGNS: dict[np.ufunc, float] = {np.minimum: -1.0, np.maximum: 1.0}


def _split(array: NDArray[Any], sizes: Any) -> Iterator[NDArray[Any]]:
    return (array[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def _all_reduce(
    group: ProcessGroup | None, arrays: Sequence[tuple[str, NDArray[Any]]], device: Any
) -> list[NDArray[Any]]:
    """Each array by its operation. They may be overwritten."""
    if group is None or group.size == 1 or not any(len(array) for _, array in arrays):
        return [array for _, array in arrays]
    import torch
    import torch.distributed as dist

    on_device: Any = contextlib.nullcontext()
    if "cpu" in (backends := dist.get_backend_config()):
        device = "cpu"
    else:
        kind = backends.partition(":")[0]
        module = torch.get_device_module(kind)
        bound = getattr(dist.group.WORLD, "bound_device_id", None)
        device = bound or device or torch.device(kind, module.current_device())
        on_device = module.device(device)
    with on_device, torch.inference_mode(False):
        tensors = [(getattr(dist.ReduceOp, op), torch.from_numpy(array).to(device)) for op, array in arrays]
        # All are begun before any is waited for, so that a Ctrl-C in the wait does not come between them.
        for work in [dist.all_reduce(tensor, op, async_op=True) for op, tensor in tensors]:
            work.wait()
        return [tensor.cpu().numpy() for _, tensor in tensors]
