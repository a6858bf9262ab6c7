"""What counts as a sign of work, in real threads."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from ranktrack._diagnosis.evidence import motion
from ranktrack._diagnosis.evidence.sampling import StackSampler
from tests.support.jobs import until

pytestmark = pytest.mark.slow


def evaluates(is_over):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 4))
    while not is_over:
        model(torch.ones(64, 256))


def writes(is_over):
    while not is_over:
        Path("shard").write_bytes(bytes(100_000))
        time.sleep(0.05)


def runs_a_program(is_over):
    with subprocess.Popen(
        ["sh", "-c", "while sleep 0.05; do head -c 100000 /dev/zero >shard; done"]
    ) as child:
        sleeps(is_over)
        child.kill()


def sleeps(is_over):
    while not is_over:
        time.sleep(0.05)


def polls(is_over):
    while not (is_over or Path("flag").exists()):
        print("waiting", file=sys.stderr)
        time.sleep(0.1)


def spins(is_over):
    while not is_over:
        pass


@pytest.fixture
def shows_work(monkeypatch):
    """Runs an activity on a thread, and gives a function that looks at it once."""
    monkeypatch.setattr(motion, "_MEASURE_INTERVAL", 0.5)
    is_over = []
    threads = []

    def start(activity):
        threads.append(threading.Thread(target=activity, args=(is_over,)))
        threads[0].start()
        sampler = StackSampler(lambda: 0)
        sampler.thread = threads[0].ident
        watch = motion.Motion(sampler.thread)

        def look():
            watch.look(sampler.sample(time.monotonic()), idle=10)
            return watch.worked_at > 0

        return look

    # A test's own thread would count as one of the program's.
    monkeypatch.setattr(threading.current_thread(), "name", "ranktrack-observer")
    yield start
    is_over.append(True)
    threads[0].join()


@pytest.mark.parametrize("activity", [evaluates, writes, runs_a_program])
def test_work_shows(shows_work, activity):
    assert until(shows_work(activity))


@pytest.mark.parametrize("activity", [sleeps, polls, spins])
def test_a_hang_shows_no_work(shows_work, activity, monkeypatch):
    monkeypatch.setattr(threading, "enumerate", lambda every=threading.enumerate: every()[-1:])
    look = shows_work(activity)
    for _ in range(12):
        time.sleep(0.1)
        assert not look()
