"""Reading long and wide runs, and what a point costs in the journal.

The runs are written through the coordinator's `RunWriter`, with one flush for each step, as a slow job has.
Commands are timed in fresh processes, start-up included; library calls are timed alone.
"""

from __future__ import annotations

import json
import random
import shutil
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.measure import KEYS, command, show, spread, target, timed
from ranktrack import read_run
from ranktrack._model.blocks import Block
from tests.journal.storages import open_storage

SHORT, LONG, REPEATS = 100, 1_000_000, 7
MANY_KEYS = [f"layers/{index // 50}/norm{index % 50}" for index in range(50_000)]
NUMBERS = {key: index for keys in (KEYS, MANY_KEYS) for index, key in enumerate(keys)}


def table(keys: Sequence[str], steps: Iterable[int], complete: bool = True) -> Block:
    at = np.array(steps, float)
    values = (at[:, None] + 1) / 7 + [NUMBERS[key] for key in keys]
    return Block(0, 0, 0, tuple(keys), at, time.time() + 0 * at, values, complete)


def write(run_id: str, flushes: Iterable[Sequence[Block]]) -> tuple[Path, list[float]]:
    """Returns the folder, and the coordinator's CPU seconds for each flush."""
    storage, seconds = open_storage(run_id), []
    for blocks in flushes:
        began = time.thread_time()
        for block in blocks:
            storage.add_points(block)
        storage.flush()
        seconds.append(time.thread_time() - began)
        if len(seconds) % 1000 == 0 or len(blocks[0].keys) > 100:
            while not storage.is_written:
                time.sleep(0.001)
    storage.close()
    return storage.folder, seconds


def check(folder: Path, count: int) -> None:
    metrics = read_run(folder).metrics
    assert sum(map(len, metrics.values())) == count
    for key, pairs in metrics.items():
        assert all(value == (step + 1) / 7 + NUMBERS[key] for step, value in pairs)


def time_show(folder: Path, steps: int) -> float:
    return timed(command, "show", folder)


def time_summary(folder: Path, steps: int) -> float:
    assert read_run(folder).summary == {key: steps / 7 + NUMBERS[key] for key in KEYS}
    return timed(lambda: read_run(folder).summary)


def time_resume(folder: Path, steps: int) -> float:
    began = time.perf_counter()
    storage = open_storage(folder.name)
    next_steps, seconds = storage.read_history(), time.perf_counter() - began
    storage.close()
    assert next_steps == dict.fromkeys(KEYS, steps)
    return seconds


def long_run() -> None:
    runs = {n: write(str(n), ([table(KEYS, [step])] for step in range(n)))[0] for n in (SHORT, LONG)}
    for name, measure in (("show", time_show), ("Run.summary", time_summary), ("resume", time_resume)):
        short, long = zip(*([measure(runs[n], n) for n in runs] for _ in range(REPEATS)), strict=True)
        show(
            f"{name}: a thousand points; ten million",
            f"{spread(short, 1e3, ' ms')}; {spread(long, 1e3, ' ms')}",
        )
        target("  ratio", statistics.median(long) / statistics.median(short), at_most=2)
    folder, steps = runs[LONG], np.arange(LONG)
    for key, found in json.loads(command("show", folder, "--json"))["metrics"].items():
        assert (found["count"], found["max"]["value"]) == (LONG, LONG / 7 + NUMBERS[key])
        np.testing.assert_array_equal(
            read_run(folder).series(key)[:2], [steps, (steps + 1) / 7 + NUMBERS[key]]
        )
    seconds = [timed(lambda: read_run(folder).series(KEYS[0])) for _ in range(REPEATS)]
    target("Run.series of a million points, seconds", statistics.median(seconds), at_most=1)
    tracemalloc.start()
    size = sum(array.nbytes for array in read_run(folder).series(KEYS[0]))
    show("  peak memory; the arrays", f"{tracemalloc.get_traced_memory()[1] >> 20} MiB; {size >> 20} MiB")
    tracemalloc.stop()
    sizes = [sum(path.stat().st_size for path in folder.glob(name)) >> 20 for name in ("*.jsonl", "index/*")]
    show("the journal; the index", "{} MiB; {} MiB".format(*sizes))
    shutil.rmtree(folder / "index")
    show("rebuilding the index", f"{timed(read_run, folder):.1f} s")


def wide_run() -> None:
    folder, _ = write("wide", ([table(MANY_KEYS, [step])] for step in range(20)))
    seconds = [timed(command, "show", folder) for _ in range(REPEATS)]
    target("show on a million points in 50,000 keys, seconds", statistics.median(seconds), at_most=2)
    show("  with --json", spread([timed(command, "show", folder, "--json") for _ in range(3)], 1, " s"))
    shutil.rmtree(folder / "index")
    show("  without an index", f"{timed(command, 'show', folder):.2f} s")
    check(folder, 1_000_000)


def twice(groups: Callable[[], Sequence[Sequence[str]]]) -> Iterator[list[Block]]:
    """Each step's points as provisional, and in the next flush as complete."""
    for step in range(200):
        blocks = [table(keys, [step], complete=False) for keys in groups()]
        yield blocks
        yield [block._replace(complete=True) for block in blocks]


def tenths(size: int) -> list[list[str]]:
    """A random tenth of 10,000 keys, in blocks of `size`."""
    keys = random.sample(MANY_KEYS[:10_000], 1000)
    return [keys[start : start + size] for start in range(0, len(keys), size)]


def writing() -> None:
    shapes = {
        "ten keys, slow steps": (lambda: [KEYS], 10),
        "the same with a call for each key": (lambda: [[key] for key in KEYS], 10),
        "a random tenth of 10,000 keys": (lambda: tenths(1000), 1000),
        "the same in 250 blocks": (lambda: tenths(4), 1000),
    }
    for index, (name, (groups, width)) in enumerate(shapes.items()):
        folder, seconds = write(f"shape{index}", twice(groups))
        check(folder, 200 * width)
        target(
            f"bytes a point: {name}", (folder / "journal.jsonl").stat().st_size / (200 * width), at_most=40
        )
        show("  a flush", spread(seconds, 1e3, " ms"))
    folder, seconds = write("dense", ([table(MANY_KEYS[:5000], range(n, n + 12))] for n in range(0, 600, 12)))
    check(folder, 5000 * 600)
    show("a flush of 5,000 keys by 12 steps", spread(seconds, 1e3, " ms"))


def main() -> None:
    writing()
    wide_run()
    long_run()
