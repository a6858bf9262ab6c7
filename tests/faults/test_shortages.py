"""Too few threads or descriptors, and errors inside our own threads: training goes on, and the run closes."""

import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from ranktrack import make_tracker
from tests.support.runs import the_run
from tests.support.threads import internal_threads, raise_in, warnings_in

pytestmark = pytest.mark.slow

POINTS = [(step, step) for step in range(20)]
TRAIN = """
tracker = ranktrack.make_tracker(params={"lr": 0.1})
reach("started")
for step in range(20):
    tracker.log_metrics({"a": step}, step)
    time.sleep(0.02)
    if step % 5 == 4:
        tracker.flush()
        assert tracker.all_reduce() == {"a": step - 2}
        reach(f"step {step}")
tracker.finish()
reach("finished")
"""
FEW_THREADS = """
import threading, time, ranktrack
left, start = {left}, threading.Thread.start

def start_if_allowed(thread):
    global left
    left -= 1
    if left < 0:
        print("refused", thread.name)
        raise RuntimeError("can't start new thread")
    start(thread)

threading.Thread.start = start_if_allowed  # Root is exempt from RLIMIT_NPROC.
reach = lambda moment: None
"""
FEW_DESCRIPTORS = """
import contextlib, os, resource, time, ranktrack
from ranktrack import make_tracker  # Its code is loaded on first use.
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
taken = []

def reach(moment):
    if moment == {start!r}:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range({left}):
            os.close(taken.pop())
    while moment == {end!r} and taken:
        os.close(taken.pop())

reach("imported")
"""


def assert_closed_with_its_points(output):
    run = the_run()
    assert (run.status, run.params, run.metrics) == ("finished", {"lr": 0.1}, {"a": POINTS}), output
    assert "Traceback" not in output


@pytest.mark.parametrize("left", range(5))
def test_too_few_threads_give_one_warning_and_a_complete_run(jobs, left):
    output = jobs.python(FEW_THREADS.format(left=left) + TRAIN).output
    assert_closed_with_its_points(output)
    assert ["thread" in warning for warning in warnings_in(output)] == [True] * ("refused" in output)


@pytest.mark.parametrize("starved", [0, 1])
def test_a_rank_without_threads_holds_up_nobody(ranks, monkeypatch, starved):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "3")

    def work(rank):
        if rank == starved:
            threading.stack_size(1 << 60)  # No thread can have such a stack.
        with make_tracker() as tracker:
            tracker.log_metrics({"a": 1 + rank, f"own{rank}": 1}, 0)
            return tracker.all_reduce(timeout=60)

    assert ranks(work) == [{"a": 1.5, "own0": 1, "own1": 1}] * 2
    assert (the_run().status, the_run().metrics["own0"]) == ("finished", [(0, 1)])
    assert sum("thread" in warning for warning in warnings_in(ranks.output(starved))) == 1


@pytest.mark.parametrize("left", [0, 1, 3])
@pytest.mark.parametrize(
    ("start", "end"),
    [("imported", "step 9"), ("step 4", "step 14"), ("step 19", "finished")],
    ids=["at the start", "in mid-run", "at finish"],
)
def test_too_few_descriptors_give_at_most_one_warning_and_a_complete_run(jobs, start, end, left):
    output = jobs.python(FEW_DESCRIPTORS.format(start=start, end=end, left=left) + TRAIN).output
    assert_closed_with_its_points(output)
    warned = ["descriptors" in warning for warning in warnings_in(output)]
    # A run that is open may need no further descriptor, and then there is nothing to report.
    assert warned == [True] or (warned == [] and (start, left) != ("imported", 0)), output


@pytest.mark.parametrize("victim", [0, 1])
def test_an_error_in_any_of_our_threads_gives_one_warning_and_a_complete_run(
    ranks, ledger, monkeypatch, victim
):
    monkeypatch.setenv("RANKTRACK_SYSTEM_METRICS", "1")

    def train(rank, name):
        with make_tracker("ledger", dir=name, console="native") as tracker:
            for step in range(20):
                tracker.log_metrics({"a": step + 10 * rank}, step)
                if step == 9:  # The ranks pause, since values that a failing thread holds may be lost.
                    tracker.all_reduce()
                    tracker.flush()
                    time.sleep(0.5)
                    threads = internal_threads()
                    for thread in threads:
                        if (rank, thread.name) == (victim, name):
                            raise_in(thread, f"raised in {name}")
                    time.sleep(0.5)
                    dist.barrier()
            assert tracker.all_reduce(timeout=30) == {"a": 19.5}
        return {thread.name for thread in threads}

    def check(name):
        lengths = [len(ranks.output(rank)) for rank in (0, 1)]
        delivered = len(ledger.points("a"))
        ranks(lambda rank: train(rank, name))
        output = "".join(ranks.output(rank)[length:] for rank, length in enumerate(lengths))
        run = the_run(name)
        points = [(step, step + 5) for step in range(20)]
        assert (run.status, ledger.statuses[-1]) == ("finished", "finished"), (name, output)
        assert run.metrics["a"] == ledger.points("a")[delivered:] == points, (name, output)
        assert len(warnings_in(output)) == Path(f"raised in {name}").exists(), (name, output)
        assert "Traceback" not in output, (name, output)

    for name in sorted(ranks(lambda rank: train(rank, "nobody"))[victim]):
        check(name)
    assert list(Path().glob("raised in *"))
