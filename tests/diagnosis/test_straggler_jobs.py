"""Stragglers in real DDP jobs. Their rounds are shorter than they are for users."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranktrack import TrackerError, make_tracker, read_run
from ranktrack._diagnosis.rules.stragglers import rule
from ranktrack._runtime import timeouts
from tests.support import gpu
from tests.support.jobs import until

pytestmark = pytest.mark.slow
RUN = Path("runs/run")
ENOUGH = Path("enough")


def augment(seconds):
    time.sleep(seconds)


def train(step, device):
    rule._ROUND_SECONDS = 4
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
    is_over = torch.zeros((), device=device)
    with make_tracker(run_id="run") as tracker:
        while not is_over.item():
            step(model, tracker)
            tracker.log_metrics({"loss": 1})
            dist.all_reduce(is_over.fill_(ENOUGH.exists()))


def straggler():
    try:
        return next(
            (each for each in read_run(RUN).findings if each.kind == "straggler" and each.ranks), None
        )
    except TrackerError:
        return None


def test_a_straggler_is_named_in_a_ddp_loop_and_in_the_system_metrics(ranks, monkeypatch):
    monkeypatch.delenv("RANKTRACK_SYSTEM_METRICS")

    def work(rank):
        def step(model, tracker):
            time.sleep(0.05)
            augment(0.25 * (rank == 1))
            model(torch.ones(4)).sum().backward()

        timeouts.HARDWARE_TICK = 0.5
        train(step, "cpu")

    ranks.start(work, size=3)
    finding = until(straggler)
    assert finding.ranks == (1,) and finding.where.endswith(" in augment")
    until(lambda: read_run(RUN).summary.get("system/slowest_rank") == 1)
    ENOUGH.touch()
    assert ranks.exit_codes() == [0] * 3, ranks.output()
    assert read_run(RUN).summary["system/lag_seconds"] > 0.03


@pytest.mark.parametrize("fault", ["loader", "hook", "gpu"])
def test_on_nccl_a_slow_host_is_told_from_a_slow_gpu(ranks, fault):
    def work(rank):
        def delay(place):
            return 0.35 if (rank, place) == (1, fault) else 0

        def step(model, tracker):
            with tracker.phase("data"):
                augment(delay("loader"))
            with tracker.phase("forward"):
                gpu.work(0.08 + delay("gpu"))
                outputs = model(torch.ones(4, device="cuda"))
            outputs.register_hook(lambda gradient: time.sleep(delay("hook")))
            outputs.sum().backward()

        if delay("gpu"):
            gpu.set_state(rank, clock=600, reasons=0x40)
        train(step, "cuda")
        assert gpu.background_calls() == {}

    ranks.start(work, size=3, backend="nccl")
    finding = until(straggler)
    ENOUGH.touch()
    assert ranks.exit_codes() == [0] * 3, ranks.output()
    assert finding.ranks == (1,)
    assert finding.where.endswith({"loader": " in augment", "hook": " in <lambda>", "gpu": "forward"}[fault])
    assert ("on its GPU" in finding.text) == (fault == "gpu")
    assert ("600 MHz, where 1755 MHz is usual, because of heat" in finding.text) == (fault == "gpu")
    assert "power" not in finding.text
