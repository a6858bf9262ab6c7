"""The reference trainer on two ranks with every step logged, against disabled mode.

The machine's speed drifts by more than the effect. So one `fit` changes its way of logging every few
epochs, and each turn is compared with the turns in disabled mode before and after it. A turn's first epochs
are not timed: they let the background work of this way start, and that of the last one end.
"""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import peers
from benchmarks.measure import BACKENDS, helpers_cpu, in_processes, own_cpu, show, spread, target
from ranktrack import make_tracker, read_run
from ranktrack_integrations import Batch, Hook, State, fit
from ranktrack_integrations._trainer.mnist_data import load_data
from ranktrack_integrations.mnist import make_model

# Rounds; untimed and timed epochs in a turn. An epoch takes most of a second, which is the uploader's tick.
JOURNAL, WITH_BACKEND = (120, 1, 1), (16, 2, 3)
Way = tuple[Callable[[Mapping[str, Any], int], object], Callable[[], object]]


class TakeTurns(Hook):
    """Logs every step in the way whose turn it is. A way is its call, and what to do when its turn ends."""

    def __init__(self, ways: Mapping[str, Way], order: list[str], untimed: int, timed: int) -> None:
        self._ways, self._order, self._untimed, self._timed = ways, order, untimed, timed
        self._in_call = 0.0
        self.steps = Counter[str]()
        self.turns: list[np.ndarray] = []

    def _clocks(self) -> np.ndarray:
        """Seconds: in all, in the call, of CPU in background threads, and of CPU in helper processes."""
        return np.array([time.perf_counter(), self._in_call, own_cpu() - time.thread_time(), helpers_cpu()])

    def on_epoch_start(self, state: State) -> None:
        turn, self._epoch = divmod(state.epoch, self._untimed + self._timed)
        self._name = self._order[turn]
        if self._epoch == self._untimed:
            self._began, self._first = self._clocks(), state.step

    def on_train_batch(self, state: State, batch: Batch) -> None:
        accuracy = batch.outputs.argmax(1).eq(batch.targets).mean(dtype=torch.float64)
        step, (log, _) = self.steps[self._name], self._ways[self._name]
        values = {"loss": batch.loss, "accuracy": accuracy, "lr": 0.1, "count": step}
        began = time.perf_counter()
        log(values, step)
        self._in_call += time.perf_counter() - began
        self.steps[self._name] += 1

    def on_epoch_end(self, state: State) -> None:
        if self._epoch + 1 == self._untimed + self._timed:
            self.turns.append((self._clocks() - self._began) / (state.step - self._first))
            self._ways[self._name][1]()


def work(rank: int, backend: str) -> tuple[list[str], np.ndarray, Path | None, int]:
    train_data, val_data = load_data("sample")
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rounds, untimed, timed = JOURNAL if backend == "local" else WITH_BACKEND
    peers.keep_local(Path("ours").absolute())
    with contextlib.ExitStack() as stack:
        tracker = stack.enter_context(make_tracker(backend))
        disabled: Way = make_tracker("disabled").log_metrics, lambda: None
        ways: dict[str, Way] = {"ranktrack": (tracker.log_metrics, lambda: None)}
        if backend != "local":
            peers.keep_local(Path("theirs").absolute())
            log, wait = stack.enter_context(peers.opened(backend)) if rank == 0 else disabled

            def directly(values: Mapping[str, Any], step: int) -> None:
                """Rank 0's own numbers only: reducing them would cost a collective more."""
                log({key: v.item() if torch.is_tensor(v) else v for key, v in values.items()}, step)

            ways["the SDK"] = directly if rank == 0 else log, wait
        order = [turn for name in ways for turn in (name, "disabled")] * (rounds + 1)
        hook = TakeTurns({**ways, "disabled": disabled}, order, untimed, timed)
        epochs = len(order) * (untimed + timed)
        fit(model, optimizer, train_data, [val_data[0]], epochs=epochs, batch_size=32, hooks=[hook])
        dist.barrier()
    warm = 2 * len(ways) - 1
    return order[warm:], np.array(hook.turns[warm:]), tracker.run_dir, hook.steps["ranktrack"]


def report(name: str, order: list[str], turns: np.ndarray) -> float:
    """Returns the median slowdown, in percent."""
    at = np.flatnonzero(np.array(order) == name)
    seconds = turns[:, 0]
    around = (seconds[at - 1] + seconds[at + 1]) / 2
    percents = 100 * (seconds[at] / around - 1)
    medians = np.median(np.random.default_rng(0).choice(percents, (10_000, len(at))), axis=1)
    low, high = np.percentile(medians, [2.5, 97.5])
    show(f"  slowdown with {name}", f"{spread(percents, 1, '%')}; 95% interval {low:.1f} to {high:.1f}")
    show_costs(turns[at])
    return float(np.median(percents))


def show_costs(turns: np.ndarray) -> None:
    costs = "; ".join(spread(column, 1e6) for column in turns.T[1:])
    show("    µs a step: the call; threads; helper processes", costs)


def main() -> None:
    for backend in ("local", *BACKENDS):
        order, turns, folder, steps = in_processes(work, backend, ranks=2)
        stored = journal = read_run(folder).metrics
        if backend != "local":
            stored = peers.stored(backend, Path("ours").absolute(), folder)
        assert stored["count"] == [(step, step) for step in range(steps)]
        torch.testing.assert_close(stored["loss"], journal["loss"], rtol=1e-6, atol=0)
        show(f"{backend}: a step in disabled mode", spread(turns[::2, 0], 1e3, " ms"))
        show_costs(turns[::2])
        ours = report("ranktrack", order, turns)
        limit = 3 if backend == "local" else round(report("the SDK", order, turns), 2)
        target("  percent", ours, at_most=limit)
