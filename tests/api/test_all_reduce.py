import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranktrack import TrackerError, make_tracker
from ranktrack._transport.groups import default_store
from ranktrack._transport.verdict import last_attempt
from tests.support.jobs import until
from tests.support.runs import the_run

modes = pytest.mark.parametrize("mode", ["online", "disabled"])


def gradient(rank):
    tensor = torch.full((3,), rank + 1.0)
    dist.all_reduce(tensor)
    return tensor.tolist()


@modes
def test_results_are_bit_identical_and_cover_only_what_is_new(ranks, mode):
    def work(rank):
        numbers = torch.rand(5000, generator=torch.Generator().manual_seed(rank), dtype=torch.float64)
        with make_tracker(mode=mode) as tracker:
            for number in numbers.tolist():
                tracker.log_metrics({"a": number, f"only{rank}": 1}, weight=number)
            return repr(tracker.all_reduce()), tracker.all_reduce(), tracker.run_id, numbers

    results = ranks(work, 3)
    assert len({(first, run_id) for first, _, run_id, _ in results}) == 1
    first, second, run_id, _ = results[0]
    numbers = torch.cat([result[3] for result in results])
    mean = (numbers.square().sum() / numbers.sum()).item()
    assert eval(first) == pytest.approx({"a": mean, "only0": 1, "only1": 1, "only2": 1}, rel=1e-12)
    assert (second, type(run_id)) == ({}, str)


@modes
def test_a_timeout_names_the_missing_rank_and_spares_the_gradient(ranks, mode):
    def work(rank):
        with make_tracker(mode=mode) as tracker:
            if rank != 1:
                with pytest.raises(TrackerError, match=r"waiting for (rank 1|ranks 0, 1|ranks 1, 2):"):
                    tracker.all_reduce(timeout=0.5)
            return gradient(rank)

    assert ranks(work, 3) == [[6, 6, 6]] * 3


@modes
def test_a_late_rank_raises_too_and_the_values_are_kept(ranks, mode):
    def work(rank):
        with make_tracker(mode=mode) as tracker:
            tracker.log_metrics({"a": rank}, 0)
            if rank:
                until(Path("gave-up").exists)
            with pytest.raises(TrackerError, match="waiting for rank 1"):
                tracker.all_reduce(timeout=600 if rank else 0.2)
            Path("gave-up").touch()
            return gradient(rank), tracker.all_reduce()

    assert ranks(work) == [([3, 3, 3], {"a": 0.5})] * 2
    assert mode == "disabled" or the_run().metrics == {"a": [(0, 0.5)]}


def test_all_ranks_enter_or_none_when_one_arrives_at_the_last_moment(ranks):
    def work(rank):
        outcomes = []
        with make_tracker() as tracker:
            for attempt in range(40):
                time.sleep(rank * attempt * 0.0005)
                try:
                    outcomes.append(tracker.all_reduce(timeout=0.01))
                except TrackerError:
                    outcomes.append(None)
                assert gradient(rank) == [3, 3, 3]
            tracker.log_metrics({"a": rank})
            return outcomes, tracker.all_reduce()

    first, second = ranks(work)
    assert first == second and first[1] == {"a": 0.5}


@pytest.mark.slow
def test_a_frozen_store_bounds_all_reduce_and_finish(ranks, monkeypatch):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "1")

    def work(rank):
        tracker = make_tracker()
        tracker.all_reduce()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        until(Path("frozen").exists)
        tracker.log_metrics({"a": 1})
        with pytest.raises(TrackerError, match="cannot reach the store"):
            tracker.all_reduce(timeout=0.1)
        tracker.finish()
        Path("returned").touch()

    host = ranks.start(work).processes[0]
    until(lambda: "State:\tT" in Path(f"/proc/{host.pid}/status").read_text())
    Path("frozen").touch()
    until(Path("returned").exists)
    assert "nobody collects the values of rank 1" in ranks.output(1)


@modes
def test_several_ranks_without_a_group_raise(monkeypatch, mode):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with make_tracker(mode=mode) as tracker, pytest.raises(TrackerError, match="needs a process group"):
        tracker.all_reduce()


def test_torchs_private_default_store_is_still_there(ranks):
    assert ranks(lambda rank: isinstance(default_store(dist).clone(), dist.Store), 1) == [True]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (["0 0 a", "1 0 b"], (0, ["0 0 a", "1 0 b"])),
        (["0 0 a", "1 0 b", "1 0 c"], (1, ["1 0 c"])),
        (["0 0 a", "1 1 b", "0 0 c"], (1, ["1 1 b", "0 0 c"])),
    ],
)
def test_a_restart_is_told_by_a_repeated_rank_or_a_higher_count(log, expected):
    assert last_attempt(log) == expected
