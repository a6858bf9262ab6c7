"""The two parts of `all_reduce` in which a rank waits for the others: the decision, and the collectives.

`RoundRunner` waits for the decision, and after a `Go` makes the rank enter, even through Ctrl-C.
`exchange` and `combine` then make the collectives, on the user's thread and in the default group. Diagnosis
counts a thread that is in this module as waiting for other ranks.
"""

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
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport.store import ProcessGroup, Store, StoreLoop
from ranktrack._worker.all_reduce.agreement import Agreement, CheckIn, Decision, Go, Missing, Round, go_alone

Enter = Callable[[Go], dict[str, float]]
"""It makes a round's collectives, by `exchange` and `combine`. It is called on all ranks or on none."""
TakePart = Callable[[CheckIn, float, Enter], dict[str, float]]
"""It checks in, waits for the decision for that many seconds, and then enters or raises."""

# The caller supervises the store's thread at these intervals, in seconds: before its timeout, and after it.
_SUPERVISE_INTERVAL = 0.2
_OVERDUE_INTERVAL = 0.05
_SIGNS: dict[np.ufunc, float] = {np.minimum: -1.0, np.maximum: 1.0}
"""A minimum travels as the maximum of the negated values, so that both fit into one collective."""
_recent_tensors: deque[Any] = deque(maxlen=4)
"""It keeps a round's tensors alive. If one of gloo's threads frees a tensor while its group is being
destroyed, torch 2.6 deadlocks on the GIL."""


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
        self._world: Callable[[], object] = lambda: None  # It refers weakly to the group that `_loop` is for.

    @contextlib.contextmanager
    def round(self, group: ProcessGroup | None) -> Iterator[TakePart]:
        """Begins a round, and gives the function by which to take part in it.

        The round is counted however the block ends, so that the ranks' counts stay equal.
        """
        if group is None or group.size == 1:
            yield lambda check_in, timeout, enter: enter(go_alone(check_in))
            return
        round = Round(next(self._rounds))
        try:
            yield functools.partial(self._take_part, group, round)
        finally:
            if round.check_in is None:  # The block has raised, and the others need not wait for this rank.
                self._leave(group, round)

    def close(self) -> None:
        """Closes the connection to the store. A later round connects anew."""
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
            decision = self._agree(group, round, timeouts.ALL_REDUCE_STORE)
            if isinstance(decision, Missing):
                raise TrackerError(
                    f"all_reduce gave up waiting for {rank_ranges(decision.ranks)}: every rank must call it, "
                    "equally often. The values are kept for the next call"
                )
            with ctrl_c_postponed():
                has_entered = True
                return enter(decision)
        except TrackerError:
            raise
        except BaseException:
            # This is Ctrl-C. If it is too late to withdraw, the others are waiting in the collective.
            if not has_entered:
                final_decision = self._leave(group, round)
                if isinstance(final_decision, Go):
                    enter(final_decision)
            raise

    def _leave(self, group: ProcessGroup, round: Round) -> Decision | None:
        """Ends the round early. Returns the decision that stands, or None if the store is out of reach."""
        round.end = time.monotonic()
        with contextlib.suppress(TrackerError):
            return self._agree(group, round, timeouts.ALL_REDUCE_WITHDRAWAL)
        return None

    def _agree(self, group: ProcessGroup, round: Round, grace: float) -> Decision:
        """Returns the round's decision. It raises if the store gives none until `grace` after the end."""
        loop = self._connected_loop()
        caller = threading.get_ident()
        answers: queue.SimpleQueue[Decision] = queue.SimpleQueue()

        def reach(store: Store) -> None:
            # Nothing could end a blocking wait on the user's thread, not even Ctrl-C.
            decision = self._agreement.reach(store, group, round, may_block=threading.get_ident() != caller)
            answers.put(decision)
            if group.rank == 0 and isinstance(decision, Go):
                self._agreement.delete_before(store, round)

        loop.run(group.store, reach)
        while not loop.server_has_ended:
            left = round.end - time.monotonic()
            if left <= -grace:
                break
            if self._threaded:
                # When the time is up, a blocked thread is replaced, and its successor proposes `Missing`.
                loop.supervise(at_once=left <= 0 and round.is_blocked)
            loop.run_tick_if_no_thread()
            with contextlib.suppress(queue.Empty):
                return answers.get(timeout=min(left, _SUPERVISE_INTERVAL) if left > 0 else _OVERDUE_INTERVAL)
        why = loop.error or "no answer"
        round.end = 0
        self.close()
        raise TrackerError(f"all_reduce cannot reach the store, which rank 0 or its launcher hosts: {why}")

    def _connected_loop(self) -> StoreLoop:
        """Returns the loop for the default group's store. A new group gets a new loop."""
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
    """Gives every rank the messages of the `senders`, each of which is a rank and its message's size.

    Each sender fills its part of an array of zeros, and the ranks sum that. Unlike in a gather, the other
    ranks take no room.
    """
    own_rank = group.rank if group else 0
    parts = [message if rank == own_rank else bytes(size) for rank, size in senders]
    joined = np.frombuffer(bytearray().join(parts), np.uint8)
    _all_reduce(group, {"SUM": joined}, device)
    return [part.tobytes() for part in _split(joined, [size for _, size in senders])]


def combine(
    group: ProcessGroup | None, arrays: Sequence[tuple[np.ufunc, Floats]], device: Any
) -> list[Floats]:
    """Returns each array combined over all ranks, by its `np.add`, `np.minimum` or `np.maximum`.

    The sums share one collective, and the extremes another.
    """
    operands: dict[str, list[Floats]] = {}
    for function, array in arrays:
        if function is np.add:
            operands.setdefault("SUM", []).append(array)
        else:  # What a backend's MAX does with NaN is undefined, so NaN travels as a flag.
            is_nan = np.isnan(array)
            signed = np.where(is_nan, 0, _SIGNS[function] * array)
            operands.setdefault("MAX", []).extend([signed, is_nan.astype(float)])
    joined = {operation: np.concatenate(parts) for operation, parts in operands.items()}
    # Even without keys there is a collective, or rank 0 might end the store before all know the decision.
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
    """Cuts an array into consecutive parts of these sizes."""
    offsets = itertools.accumulate(sizes, initial=0)
    return (array[start:end] for start, end in itertools.pairwise(offsets))


def _all_reduce(group: ProcessGroup | None, arrays: Mapping[str, NDArray[Any]], device: Any) -> None:
    """Reduces the arrays over the ranks, in place, each by the `ReduceOp` that its key names."""
    if group is None or group.size == 1 or not any(map(len, arrays.values())):
        return
    import torch
    import torch.distributed as dist

    # Gloo's threads are not in inference mode, and could not write to a tensor that was made in it.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        backends = dist.get_backend_config()  # It is a text such as "cpu:gloo,cuda:nccl".
        for operation, array in arrays.items():
            tensor = torch.from_numpy(array)
            op = getattr(dist.ReduceOp, operation)
            if "cpu" in backends:
                _recent_tensors.append(tensor)
                dist.all_reduce(tensor, op)
                continue
            # The group's bound device comes first, then that of the last logged tensor, then the current one.
            kind = backends.partition(":")[0]
            module = torch.get_device_module(kind)
            bound = getattr(dist.group.WORLD, "bound_device_id", None)
            device = bound or device or torch.device(kind, module.current_device())
            with module.device(device):
                on_device = tensor.to(device)
                dist.all_reduce(on_device, op)
                tensor.copy_(on_device)
