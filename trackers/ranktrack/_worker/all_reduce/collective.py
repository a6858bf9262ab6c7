"""The collective behind `all_reduce`, and the wait for the verdict that lets a rank enter it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranktrack._capture.signals import ctrl_c_postponed
from ranktrack._model.arrays import Floats
from ranktrack._model.records import TrackerError
from ranktrack._model.text import rank_ranges
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport.store import ProcessGroup, Store, StoreLoop
from ranktrack._worker.all_reduce.agreement import Agreement, CheckIn, Decision, Go, Missing, Round, go_alone

Enter = Callable[[Go], dict[str, float]]
"""Makes a round's collectives, by `exchange` and `combine`. It is called on all ranks or on none."""

_STORE_GRACE = 5.0
_GRACE_WHEN_LEAVING = 2.0
_SIGNS: dict[np.ufunc, float] = {np.minimum: -1.0, np.maximum: 1.0}
_recent_tensors: deque[Any] = deque(maxlen=4)
"""If a gloo thread frees a tensor while its group is being destroyed, torch 2.6 deadlocks on the GIL."""


class RoundRunner:
    """Owns the count of rounds and a connection to the store. One of the user's threads calls it at a time.

    With `threaded`, the store is called from a thread of our own, which lets a call to a frozen one time out.
    """

    def __init__(self, prefix: str, warn: Warnings, *, threaded: bool) -> None:
        self._prefix = f"{prefix}/collective"
        self._warn = warn
        self._threaded = threaded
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
        loop = self._loop
        self._loop = None
        if loop:
            loop.stop()

    def _take_part(
        self, group: ProcessGroup, round: Round, check_in: CheckIn, timeout: float, enter: Enter
    ) -> dict[str, float]:
        has_entered = False
        try:
            round.end = time.monotonic() + timeout
            round.check_in = check_in
            verdict = self._agree(group, round, _STORE_GRACE)
            if isinstance(verdict, Missing):
                raise TrackerError(
                    f"all_reduce gave up waiting for {rank_ranges(verdict.ranks)}: every rank must call it, "
                    "equally often. The values are kept for the next call"
                )
            with ctrl_c_postponed():
                has_entered = True
                return enter(verdict)
        except TrackerError:
            raise
        except BaseException:
            # Ctrl-C. If it is too late to withdraw, the others are waiting in the collective.
            if not has_entered and isinstance(last_word := self._leave(group, round), Go):
                enter(last_word)
            raise

    def _leave(self, group: ProcessGroup, round: Round) -> Decision | None:
        round.end = time.monotonic()
        with contextlib.suppress(TrackerError):
            return self._agree(group, round, _GRACE_WHEN_LEAVING)
        return None

    def _agree(self, group: ProcessGroup, round: Round, grace: float) -> Decision:
        loop = self._connected_loop()
        caller = threading.get_ident()
        answers: queue.SimpleQueue[Decision] = queue.SimpleQueue()

        def reach(store: Store) -> None:
            # Nothing could end a blocking wait on the user's thread, not even Ctrl-C.
            verdict = self._agreement.reach(store, group, round, may_block=threading.get_ident() != caller)
            answers.put(verdict)
            if group.rank == 0 and isinstance(verdict, Go):
                self._agreement.delete_before(store, round)

        loop.run(group.store, reach)
        while not loop.server_has_ended and (left := round.end - time.monotonic()) > -grace:
            if self._threaded:
                loop.supervise(at_once=left <= 0 and round.is_blocked)
            loop.run_tick_if_no_thread()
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
    joined = np.frombuffer(
        bytearray().join(message if r == own else bytes(size) for r, size in senders), np.uint8
    )
    _all_reduce(group, {"SUM": joined}, device)
    return [part.tobytes() for part in _split(joined, [size for _, size in senders])]


def combine(
    group: ProcessGroup | None, arrays: Sequence[tuple[np.ufunc, Floats]], device: Any
) -> list[Floats]:
    """Each array over all ranks, by its `np.add`, `np.minimum` or `np.maximum`.

    The sums share one collective, and the extremes another.
    """
    operands: dict[str, list[Floats]] = {}
    for function, array in arrays:
        if function is np.add:
            operands.setdefault("SUM", []).append(array)
        else:  # what a backend's MAX does with NaN is undefined, so NaN travels as a flag
            is_nan = np.isnan(array)
            operands.setdefault("MAX", []).extend(
                [np.where(is_nan, 0, _SIGNS[function] * array), 1.0 * is_nan]
            )
    joined = {operation: np.concatenate(parts) for operation, parts in operands.items()}
    # There is a collective even with no keys, or rank 0 might end the store before all have read the verdict.
    _all_reduce(group, joined or {"SUM": np.zeros(1)}, device)
    parts = {operation: _split(joined[operation], map(len, operands[operation])) for operation in joined}

    def result(function: np.ufunc) -> Floats:
        if function is np.add:
            return next(parts["SUM"])
        largest = next(parts["MAX"])
        is_nan = next(parts["MAX"])
        # Adding 0 turns -0.0 into 0.0, since ranks may choose differently between the two.
        return np.where(is_nan, np.nan, _SIGNS[function] * largest + 0.0)

    return [result(function) for function, _ in arrays]


def _split(array: NDArray[Any], sizes: Iterable[int]) -> Iterator[NDArray[Any]]:
    return (array[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def _all_reduce(group: ProcessGroup | None, arrays: Mapping[str, NDArray[Any]], device: Any) -> None:
    """In place, each by the `ReduceOp` that its key names."""
    if group is None or group.size == 1 or not any(map(len, arrays.values())):
        return
    import torch
    import torch.distributed as dist

    # gloo's threads are not in inference mode, and could not write to a tensor that was made in it.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        for operation, array in arrays.items():
            tensor, op = torch.from_numpy(array), getattr(dist.ReduceOp, operation)
            if "cpu" in (backends := dist.get_backend_config()):
                _recent_tensors.append(tensor)
                dist.all_reduce(tensor, op)
                continue
            kind = backends.partition(":")[0]
            module = torch.get_device_module(kind)
            bound = getattr(dist.group.WORLD, "bound_device_id", None)
            device = bound or device or torch.device(kind, module.current_device())
            with module.device(device):
                dist.all_reduce(on_device := tensor.to(device), op)
                tensor.copy_(on_device)
