"""Slowdowns in real processes."""

import itertools
import threading
import time

import pytest
import torch
import torch.distributed as dist

from ranktrack import make_tracker, read_run
from ranktrack._diagnosis.evidence.sampling import StackSampler
from ranktrack._diagnosis.rules import slowdowns
from ranktrack._model.profiles import GPU
from tests.diagnosis.test_straggler_jobs import RUN, augment
from tests.support import gpu
from tests.support.jobs import until

pytestmark = pytest.mark.slow


def test_the_line_that_grew_is_found_in_a_job_that_logs_nothing_and_stands_at_its_end(ranks):
    def work(rank):
        slowdowns._LOST_SECONDS = 0
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        is_over = torch.zeros(())
        with make_tracker(run_id="run"):
            for step in itertools.count():
                time.sleep(0.1)
                augment(0.5 * (step >= 50))
                model(torch.ones(4)).sum().backward()
                optimizer.step()
                dist.all_reduce(is_over.fill_(step >= 50 and rank == 0 and bool(found())))
                if is_over:
                    break

    def found():
        return [each for each in read_run(RUN).findings if each.kind == "slowdown" and each.where]

    ranks.start(work, size=2)
    assert ranks.exit_codes() == [0, 0], ranks.output()
    finding = found()[-1]
    assert finding.where.endswith(" in augment") and not finding.resolved


def test_a_launch_into_a_full_queue_counts_for_the_gpu_and_a_sleep_for_its_line(ranks):
    def work(rank):
        values = torch.ones(2, device="cuda")
        sampler = StackSampler(lambda: 0.0)
        has_seen_launch = threading.Event()

        def places():
            sampler.sample(time.monotonic())
            spending = sampler.heartbeat().spending
            return list(spending.places) if spending else [""]

        def watch():
            try:
                until(lambda: places()[0] == GPU)
                has_seen_launch.set()
            finally:
                gpu.resume()
            until(lambda: any(place.endswith(" in augment") for place in places()))
            seen.append(True)

        seen = []
        watcher = threading.Thread(target=watch, daemon=True)
        gpu.hang()
        watcher.start()
        while watcher.is_alive() and not has_seen_launch.is_set():
            values.add_(1)
        while watcher.is_alive():
            augment(0.05)
        assert seen

    ranks(work, size=1, backend="nccl")
