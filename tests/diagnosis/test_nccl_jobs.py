"""Stalls in real NCCL groups, on the stand-in for the GPUs. A stall counts sooner than for users."""

import time

import pytest
import torch
import torch.distributed as dist

from ranktrack import make_tracker, read_run
from ranktrack._diagnosis.rules import stalls
from ranktrack._journal.diagnosis_files import read_ranks
from tests.diagnosis.test_jobs import GO_ON, RUN, found
from tests.support import gpu
from tests.support.jobs import until

pytestmark = pytest.mark.slow
SIZE = 4


def read_shard():
    while not GO_ON.exists():
        time.sleep(0.3)


def training(step, hang=read_shard):
    """Rank 2 hangs in the middle of the ninth step."""

    def work(rank):
        stalls.SHORTEST_STALL = 5
        values = torch.ones(4, device="cuda")
        dist.all_reduce(values)
        take_step = step(rank, values)
        with make_tracker(run_id="run") as tracker:
            until(lambda: (snapshot := read_ranks(RUN)) and len(snapshot.states) == SIZE)
            for number in range(12):
                take_step(hang if (rank, number) == (2, 8) else lambda: None)
                tracker.log_metrics({"loss": values[0]}, number)
            torch.cuda.synchronize()
        assert gpu.background_calls() == {}

    return work


def is_about_the_hang(finding):
    """On a crowded machine, the ranks may also keep each other waiting while they start."""
    return finding.ranks and finding.step is not None


def reduces(reader=0, read=lambda values, index: values[0].item()):
    def step(rank, values):
        index = torch.tensor(0, device="cuda")

        def take_step(fault):
            fault()
            gpu.work(0.15)
            dist.all_reduce(values, dist.ReduceOp.MAX)
            if rank == reader:
                read(values, index)

        return take_step

    return step


def holds_the_gil(values, index):
    return values[index]


def ring(rank, values):
    received = torch.empty_like(values)

    def take_step(fault):
        for _ in range(3):
            send = dist.P2POp(dist.isend, values, (rank + 1) % SIZE)
            for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (rank - 1) % SIZE)]):
                work.wait()
            fault()
        gpu.work(0.15)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        values[0].item()

    return take_step


def graph(rank, values):
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        gpu.work(0.15)
        dist.all_reduce(values, dist.ReduceOp.MAX)

    def take_step(fault):
        fault()
        captured.replay()
        values[0].item()

    return take_step


def mesh(rank, values):
    pairs = [dist.new_subgroups_by_enumeration(axis)[0] for axis in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])]

    def take_step(fault):
        fault()
        for pair in pairs:
            gpu.work(0.07)
            dist.all_reduce(values, dist.ReduceOp.MAX, pair)
        values[0].item()

    return take_step


@pytest.mark.parametrize(
    "step", [reduces(), reduces(1, holds_the_gil), reduces(0, holds_the_gil), ring, graph]
)
def test_a_stuck_host_is_named_whatever_the_others_wait_in(ranks, step):
    ranks.start(training(step), SIZE, "nccl")
    finding = found(is_about_the_hang)
    assert finding.ranks == (2,) and finding.where.endswith(" in read_shard")
    assert "is stuck on its host" in finding.text

    GO_ON.touch()
    assert ranks.exit_codes() == [0] * SIZE, ranks.output()
    assert read_run(RUN).metrics["loss"] == [(number, SIZE) for number in range(12)]
    assert all(finding.resolved for finding in read_run(RUN).findings)


@pytest.mark.parametrize("step", [reduces(), mesh])
def test_a_hung_gpu_is_named_and_not_the_rank_that_reads_the_loss(ranks, step):
    ranks.start(training(step, gpu.hang), SIZE, "nccl")
    finding = found(is_about_the_hang)
    assert finding.ranks == (2,) and "is stuck on its GPU" in finding.text


def test_a_host_that_runs_far_ahead_of_its_gpu_has_not_stalled(ranks):
    def work(rank):
        stalls.SHORTEST_STALL = 5
        values = torch.ones(4, device="cuda")
        with make_tracker(run_id="run") as tracker:
            for number in range(40):
                gpu.work(0.2)
                dist.all_reduce(values)
                tracker.log_metrics({"lr": 1}, number)
            values[0].item()

    ranks(work, 2, "nccl")
    assert read_run(RUN).findings == []


def test_the_suspect_stays_when_the_ranks_that_wait_are_aborted(ranks):
    ranks.start(training(reduces()), SIZE, "nccl")
    found(is_about_the_hang)
    for victim in (1, 3):
        ranks.processes[victim].kill()
    until(lambda: all(f"[rank {victim}] " in read_run(RUN).console for victim in (1, 3)))
    heard = time.time()
    until(lambda: read_ranks(RUN).time > heard)
    assert [finding.ranks for finding in read_run(RUN).findings if not finding.resolved] == [(2,)]
