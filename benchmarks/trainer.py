"""The reference trainer on two ranks with every step logged, against disabled mode.

The machine's speed drifts by more than the effect. So each way is run in many short turns, each between two
turns in disabled mode, and compared with their mean. A turn ends when the uploader has had time to catch up.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import peers
from benchmarks.measure import BACKENDS, helpers_cpu, in_processes, settle, show, spread, target
from ranktrack import make_tracker, read_run
from ranktrack_integrations import Batch, Hook, State, fit
from ranktrack_integrations._data import load_data
from ranktrack_integrations.mnist import make_model

EPOCHS, TURNS = 2, 7


class LogEveryStep(Hook):
    def __init__(self, log: Callable[[Mapping[str, Any], int], object]) -> None:
        self._log, self.steps = log, 0

    def on_train_batch(self, state: State, batch: Batch) -> None:
        accuracy = batch.outputs.argmax(1).eq(batch.targets).mean(dtype=torch.float64)
        self._log({"loss": batch.loss, "accuracy": accuracy, "lr": 0.1, "count": self.steps}, self.steps)
        self.steps += 1


def work(rank: int, backend: str) -> dict[str, Any]:
    train_data, val_data = load_data("sample")
    model, found = make_model(), {"ours": [], "theirs": [], "step": [], "uploader": []}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def turn(hook: LogEveryStep) -> float:
        settle(rank)
        steps, began = hook.steps, time.perf_counter()
        fit(model, optimizer, train_data, [val_data[0]], epochs=EPOCHS, batch_size=32, hooks=[hook])
        return (time.perf_counter() - began) / (hook.steps - steps)

    peers.keep_local(Path("ours").absolute())
    with contextlib.ExitStack() as stack:
        tracker = stack.enter_context(make_tracker(backend))
        peers.keep_local(Path("theirs").absolute())
        disabled, hooks = (
            LogEveryStep(make_tracker("disabled").log_metrics),
            {"ours": LogEveryStep(tracker.log_metrics)},
        )
        if backend != "local":
            log = stack.enter_context(peers.opened(backend))[0] if rank == 0 else None

            def directly(values: Mapping[str, Any], step: int) -> None:
                """Rank 0's own numbers only: reducing them would cost a collective more."""
                if log:
                    log({key: v.item() if torch.is_tensor(v) else v for key, v in values.items()}, step)

            hooks["theirs"] = LogEveryStep(directly)
        for hook in (*hooks.values(), disabled):
            before = turn(hook)
        for _ in range(TURNS * (3 if backend == "local" else 1)):
            for name, hook in hooks.items():
                cpu, steps = helpers_cpu(), hook.steps
                seconds = turn(hook)
                if name == "ours" and backend != "local":
                    time.sleep(1.3)
                after = turn(disabled)
                found[name].append(2 * seconds / (before + after) - 1)
                found["step"].append(before := after)
                if name == "ours":
                    found["uploader"].append((helpers_cpu() - cpu) / (hook.steps - steps))
        dist.barrier()
    return {**found, "folder": tracker.run_dir, "steps": hooks["ours"].steps}


def main() -> None:
    for backend in ("local", *BACKENDS):
        found = in_processes(work, backend, ranks=2)
        stored = journal = read_run(found["folder"]).metrics
        if backend != "local":
            stored = peers.stored(backend, Path("ours").absolute(), found["folder"])
        assert stored["count"] == [(step, step) for step in range(found["steps"])]
        torch.testing.assert_close(stored["loss"], journal["loss"], rtol=1e-6, atol=0)
        ours = 100 * statistics.median(found["ours"])
        show(f"{backend}: a step in disabled mode", spread(found["step"], 1e3, " ms"))
        show("  slowdown with ranktrack", spread(found["ours"], 100, "%"))
        if backend == "local":
            target("  percent", ours, at_most=3)
        else:
            show("  slowdown with the SDK used directly", spread(found["theirs"], 100, "%"))
            show("  the uploader's CPU per step", spread(found["uploader"], 1e6, " µs"))
            target("  percent", ours, at_most=round(100 * statistics.median(found["theirs"]), 2))
