"""The ranks' values pair into the right points when steps come again, or in another order."""

import random
from collections import defaultdict
from statistics import mean

import pytest
import torch.distributed as dist

from ranktrack import list_runs, make_tracker
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

EPOCHS = (100, 10, 1)
STEPS = range(12)
_pairs = [(epoch, step) for epoch in range(len(EPOCHS)) for step in STEPS]
_random = random.Random(0)
LACKING = {  # Each list gives the (epoch, step) pairs that one rank leaves out.
    "a middle step": ([], [(0, 3)]),
    "a middle step on rank 0": ([(1, 3)], []),
    "the first step": ([], [(0, 0)]),
    "the first step of a later epoch": ([], [(1, 0)]),
    "the last steps": ([], [(0, 10), (0, 11), (1, 11)]),
    "random steps": (_random.sample(_pairs, 9), _random.sample(_pairs, 9)),
    "most steps": ([], [(epoch, step) for epoch, step in _pairs if (epoch + step) % 3]),
}


def by_step(points):
    values = defaultdict(list)
    for step, value in points:
        values[step].append(value)
    return values


@pytest.fixture
def stored(ranks):
    """The metrics that `log(tracker, rank)` gives, which must not depend on which rank is ahead."""

    def run(log):
        def work(rank):
            for ahead in (0, 1):
                with make_tracker() as tracker:
                    for turn in (ahead, 1 - ahead):
                        if rank == turn:
                            log(tracker, rank)
                            tracker.flush()
                        dist.barrier()

        ranks(work)
        first, second = ({key: by_step(points) for key, points in run.metrics.items()} for run in list_runs())
        assert first == second
        return first

    return run


@pytest.mark.parametrize("lacking", LACKING.values(), ids=LACKING)
def test_steps_that_restart_each_epoch_pair_within_their_epoch(stored, lacking):
    def log(tracker, rank):
        for epoch, step in _pairs:
            value = EPOCHS[epoch] + rank
            if (epoch, step) not in lacking[rank]:
                tracker.log_metrics({"alone": value}, step)
                tracker.log_metrics({"always": value, "sometimes": value}, step)
            else:
                tracker.log_metrics({"always": value}, step)

    def expected(lacking):
        for epoch, step in _pairs:
            values = [EPOCHS[epoch] + rank for rank in (0, 1) if (epoch, step) not in lacking[rank]]
            if values:
                yield step, mean(values)

    some = by_step(expected(lacking))
    assert stored(log) == {"alone": some, "sometimes": some, "always": by_step(expected(([], [])))}


@pytest.mark.parametrize(
    "order",
    [STEPS[::-1], [step ^ 1 for step in STEPS], [0, 1, 2, 4, 3, *STEPS[5:]]],
    ids=["reversed", "swapped in pairs", "swapped once"],
)
@pytest.mark.parametrize("odd_rank", [0, 1])
def test_steps_that_each_rank_logs_once_pair_in_any_order(stored, order, odd_rank):
    def log(tracker, rank):
        for step in order if rank == odd_rank else STEPS:
            tracker.log_metrics({"a": step + 10 * rank}, step)

    assert stored(log) == {"a": {step: [step + 5] for step in STEPS}}


@pytest.mark.parametrize(("odd_rank", "old_step"), [(0, 2), (1, 2), (1, 0)])
def test_a_rank_that_alone_logs_one_old_step_stays_paired_afterwards(stored, odd_rank, old_step):
    def log(tracker, rank):
        for step in STEPS:
            tracker.log_metrics({"a": step + 10 * rank}, step)
            if (rank, step) == (odd_rank, 6):
                tracker.log_metrics({"a": -1}, old_step)

    assert stored(log) == {"a": {step: [step + 5] for step in STEPS} | {old_step: [old_step + 5, -1]}}


def test_end_points_on_all_ranks_starts_new_points_at_the_same_step(stored):
    def log(tracker, rank):
        for value in EPOCHS:
            tracker.log_metrics({"given": value + rank}, 5)
            tracker.log_metrics({"automatic": value + rank})
            tracker.end_points()
            tracker.end_points()

    assert stored(log) == {"given": {5: [100.5, 10.5, 1.5]}, "automatic": {0: [100.5], 1: [10.5], 2: [1.5]}}


@pytest.mark.parametrize("caller", [0, 1])
def test_end_points_on_one_rank_leaves_the_ranks_paired(stored, caller):
    def log(tracker, rank):
        for step in STEPS:
            tracker.log_metrics({"a": step + 10 * rank}, step)
            if rank == caller:
                tracker.end_points()
            if (rank, step) == (caller, 6):
                tracker.log_metrics({"a": -1}, step)

    assert stored(log) == {"a": {step: [step + 5] for step in STEPS} | {6: [11, -1]}}


@pytest.mark.parametrize("mode", ["online", "disabled"])
def test_end_points_leaves_the_totals_of_all_reduce_alone(mode):
    with make_tracker(mode=mode) as tracker:
        tracker.log_metrics({"a": 1}, 0)
        tracker.end_points()
        tracker.log_metrics({"a": 3}, 0)
        assert tracker.all_reduce() == {"a": 2}
    assert mode == "disabled" or the_run().metrics == {"a": [(0, 1), (0, 3)]}
