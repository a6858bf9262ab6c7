"""What the benchmarks share."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from tests.support.jobs import free_port

KEYS = [f"train/metric{index}" for index in range(10)]
BACKENDS = ("wandb", "comet", "mlflow", "tensorboard")


def metrics(step: int, rank: int = 0) -> dict[str, float]:
    """Full-length floats, since short ones are cheaper to store."""
    return {key: (step + 1) / 7 + index + rank for index, key in enumerate(KEYS)}


def timed(work: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def spread(samples: Sequence[float], scale: float = 1, unit: str = "") -> str:
    """The median, and the least and the most."""
    middle, low, high = (scale * pick(samples) for pick in (statistics.median, min, max))
    digits = 0 if abs(middle) >= 100 else 1 if abs(middle) >= 10 else 2
    return f"{middle:,.{digits}f}{unit} ({low:,.{digits}f} to {high:,.{digits}f})"


def show(label: str, text: str) -> None:
    print(f"  {label:<52} {text}", flush=True)


def target(label: str, found: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    met = found >= at_least if at_least is not None else at_most is not None and found <= at_most
    wanted = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}"
    show(label, f"{found:,.2f}: {'met' if met else 'MISSED'} ({wanted})")


def _main(work: Callable[..., Any], rank: int, size: int, port: int, arguments: Sequence[Any]) -> None:
    with Path("output").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if size > 1:
        import torch.distributed as dist

        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    Path(f"result{rank}").write_bytes(pickle.dumps(work(*([rank] if size > 1 else []), *arguments)))
    if size > 1:
        dist.destroy_process_group()


def in_processes(work: Callable[..., Any], *arguments: Any, ranks: int = 1) -> Any:
    """Run `work` in a fresh process, or `work(rank, ...)` in a gloo group. Returns rank 0's result."""
    context, port = multiprocessing.get_context("spawn"), free_port()
    processes = [context.Process(target=_main, args=(work, r, ranks, port, arguments)) for r in range(ranks)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(1800)
            assert process.exitcode == 0, Path("output").read_text()[-3000:]
    finally:
        for process in processes:
            process.kill()
    return pickle.loads(Path("result0").read_bytes())


def settle(rank: int | None = None) -> None:
    """Wait up to ten seconds for the machine to be idle; with a `rank`, all ranks go on together."""
    for _ in range(0 if rank else 50):
        if psutil.cpu_percent(0.2) <= 25:
            break
    if rank is not None:
        sys.modules["torch.distributed"].barrier()


def own_cpu() -> float:
    """CPU seconds so far of this process, less gloo's threads, which poll even when idle."""
    gloo = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            if "gloo" in (task / "comm").read_text():
                gloo += int((task / "schedstat").read_text().split()[0])
    return time.process_time() - gloo / 1e9


def helpers_cpu() -> float:
    """CPU seconds so far of this process's live descendants."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def command(*words: object) -> bytes:
    """What `ranktrack` prints, in a fresh process."""
    ranktrack = [sys.executable, "-m", "ranktrack"]
    return subprocess.run([*ranktrack, *map(str, words)], check=True, capture_output=True).stdout
