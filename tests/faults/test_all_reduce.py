"""Over many calls, `all_reduce` names its keys as the journal does, and its memory stays flat."""

import gc
import itertools
import time
import tracemalloc

import pytest
import torch.distributed as dist

from ranktrack import make_tracker
from ranktrack._diagnosis.rules import batches
from ranktrack._runtime import timeouts
from tests.support.runs import the_run

VALUES = (1, 4)
ROUNDS = {  # Each pair gives the reduction that each rank uses before one all_reduce, if it logs.
    "changes": [("mean", "mean"), ("sum", "sum"), ("mean", "mean"), ("max", "max")],
    "differs": [("mean", "sum"), ("mean", "sum")],
    "differs the other way": [("sum", "mean"), ("mean", "sum")],
    "changes on one rank": [("mean", "mean"), ("sum", "mean"), (None, "sum")],
    "changes with the rank": [(None, "sum"), ("mean", None), ("mean", "sum")],
}


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("rounds", ROUNDS.values(), ids=ROUNDS)
@pytest.mark.slow
def test_a_key_with_several_reductions_has_the_same_names_as_in_the_journal(ranks, rounds, ahead):
    def work(rank):
        results = []
        with make_tracker() as tracker:
            for step, reductions in enumerate(rounds):
                if rank != ahead:
                    dist.barrier()
                if reductions[rank]:
                    tracker.log_metrics({"a": VALUES[rank]}, step, reduce=reductions[rank])
                if rank == ahead:
                    tracker.flush()
                    if step == 0:
                        time.sleep(0.5)  # This lets rank 0 journal the value.
                    dist.barrier()
                results.append(tracker.all_reduce())
        return results

    first, second = ranks(work)
    stored = [{} for _ in rounds]
    for key, points in the_run().metrics.items():
        for step, value in points:
            stored[step][key] = value
    assert first == second == stored
    for reductions, result in zip(rounds, stored, strict=True):
        if reductions[0] == reductions[1]:
            expected = [{"mean": 2.5, "sum": 5, "max": 4}[reductions[0]]]
        else:
            expected = [value for value, reduce in zip(VALUES, reductions, strict=True) if reduce]
        assert sorted(result.values()) == expected


def test_a_changed_reduction_gets_its_suffix_in_a_world_of_one():
    with make_tracker() as tracker:
        tracker.log_metrics({"a": 1}, 0)
        assert tracker.all_reduce() == {"a": 1}
        tracker.log_metrics({"a": 2}, 1, reduce="sum")
        assert tracker.all_reduce() == {"a:sum": 2}
    assert the_run().metrics == {"a": [(0, 1)], "a:sum": [(1, 2)]}


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [{"rank": 0}, {}, {"rank": 0, "mode": "disabled"}], ids=str)
def test_memory_stays_flat_over_many_calls_without_a_group(ranks, arguments):
    def work(rank):
        def memory_after(steps):
            for step in steps:
                tracker.log_metrics({"a": 1}, step)
                assert tracker.all_reduce() == {"a": 1}
            tracker.flush()
            time.sleep(1.5)  # The diagnosis looks at values once a second.
            gc.collect()
            return tracemalloc.get_traced_memory()[0]

        # These two fill up to bounds of their own: the values before a NaN, and points not yet in the index.
        batches.MAX_HISTORY_BYTES = 0
        timeouts.JOURNAL_SYNOPSIS_INTERVAL = 1e9
        with make_tracker(**arguments) as tracker:
            tracemalloc.start()
            sizes = [memory_after(range(start, start + 500)) for start in range(0, 2000, 500)]
            # A leak shows in each stretch, and a module that is imported late in only one.
            return min(later - earlier for earlier, later in itertools.pairwise(sizes))

    (growth,) = ranks(work, 1, None)
    assert growth < 500 * 100, "bytes, for 500 calls"
