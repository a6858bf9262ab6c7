"""What torch's private counters say, in real groups. These tests fail when torch moves or changes them."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranktrack._diagnosis.evidence import collectives
from ranktrack._diagnosis.evidence.collectives import CollectiveWatch
from ranktrack._model.evidence import GroupCounts, pack_ranks
from tests.support import gpu
from tests.support.jobs import until

GO_ON = Path("go-on")


def counts_once(watch, condition):
    def look():
        watch.read()
        counts = watch.counts(has_left=False)
        return counts if condition(counts) else None

    return until(look)


@pytest.mark.parametrize("members", [[3], [0, 1, 2], [9, 1, 5], [0, 1, 4, 5], [*range(9), *range(10, 999)]])
def test_packed_ranks_are_the_same_ranks(members):
    assert list(GroupCounts("0", pack_ranks(members)).ranks) == sorted(members)
    assert len(pack_ranks(members)) <= 2


@pytest.mark.slow
def test_gloo_shows_the_pending_collective_the_sends_and_the_destroyed_groups(ranks):
    def work(rank):
        watch = CollectiveWatch()
        pair = dist.new_group([0, 2])
        dist.all_reduce(torch.ones(3))
        if rank == 0:
            until(lambda: not collectives.has_pending_collective())  # gloo notes the end after it returns.
            pending = dist.broadcast(torch.ones(5), 2, pair, async_op=True)
            counts = counts_once(watch, lambda counts: counts.groups[-1].is_pending)
            assert collectives.has_pending_collective() and not watch.has_sends
            assert watch.read().cpu_is_pending and watch.read(is_working=True).cpu_is_pending is None
            assert watch.read(is_working=True).queued == watch.read().queued > 0
            GO_ON.touch()
            pending.wait()
            dist.send(torch.ones(1), 1)
            until(lambda: watch.read() and watch.has_sends and not collectives.has_pending_collective())
            dist.destroy_process_group()
            return counts, counts_once(watch, lambda counts: counts.has_left)
        until(GO_ON.exists)
        return dist.recv(torch.ones(1), 0) if rank == 1 else dist.broadcast(torch.ones(5), 2, pair)

    (waiting, left), *_ = ranks(work, 3)
    world, pair = waiting.groups
    assert (world.queued, world.is_pending, list(pair.ranks)) == (1, False, [0, 2])
    assert (pair.call.label, pair.sizes) == ("broadcast #1", "[[5]]")
    assert [(group.queued, group.is_pending) for group in left.groups] == [(1, False), (1, False)]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
@pytest.mark.parametrize(("timing", "starts"), [("", [True, False]), ("0", [None, None])])
def test_nccl_shows_whose_gpu_has_started_unless_timing_is_refused(
    ranks, monkeypatch, backend, timing, starts
):
    if timing:
        monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", timing)

    def work(rank):
        watch = CollectiveWatch()
        values = torch.ones(4, device="cuda")
        dist.all_reduce(values)
        counts_once(watch, lambda counts: counts.groups[0].completed == 1)
        if rank == 1:
            gpu.hang()
        dist.all_reduce(values)
        counts = counts_once(watch, lambda counts: counts.groups[0].has_started is starts[rank])
        Path(f"seen-{rank}").touch()
        until(Path(f"seen-{1 - rank}").exists)
        in_collective = watch.read().gpu_is_in_collective
        Path(f"read-{rank}").touch()
        until(Path(f"read-{1 - rank}").exists)
        gpu.resume()
        return counts.groups[0].call.label, in_collective, counts.uses_graphs

    assert ranks(work, 2, backend) == [("collective #2", start, False) for start in starts]


@pytest.mark.slow
def test_nccl_shows_sends_and_graphs(ranks):
    def work(rank):
        watch = CollectiveWatch()
        values = torch.ones(4, device="cuda")
        dist.all_reduce(values)
        assert not counts_once(watch, bool).uses_graphs and not watch.has_sends
        for _ in range(3):
            (dist.recv if rank else dist.send)(values, 1 - rank)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            values += 1
        graph.replay()
        assert watch.read().replays == 1
        counts = counts_once(watch, bool)
        return counts.uses_graphs, counts.groups[0].has_sends, counts.groups[0].completed

    assert ranks(work, 2, "nccl") == [(True, True, None)] * 2


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python specialises no bytecode")
def test_sends_are_noticed_although_their_numbers_equal_those_of_the_collectives(ranks):
    def work(rank):
        watch = CollectiveWatch()
        values = torch.ones(4, device="cuda")
        for _ in range(12):
            dist.all_reduce(values)
            (dist.recv if rank else dist.send)(values, 1 - rank)
        [group] = counts_once(watch, bool).groups
        return group.has_sends, group.has_started

    assert ranks(work, 2, "nccl") == [(True, None)] * 2
