"""W&B rows without a step, from ranks whose counters drift apart; and findings on a declared axis."""

import math
import random
from collections import Counter, defaultdict

import pytest

from ranktrack._coordinator.reducer import iterations
from ranktrack._model.entries import DefinitionEntry
from ranktrack._model.iterations import IterationCounter
from ranktrack._model.records import Finding
from ranktrack._model.sources import WANDB
from ranktrack._runtime import timeouts
from tests.support.world import World


class Job(World):
    """Each of `wandb_ranks` counts its rows, as W&B does."""

    def __init__(self, size, wandb_ranks=None):
        super().__init__(size)
        self.steps = Counter()
        self.counts = Counter()
        self.counters = defaultdict(IterationCounter)
        for rank in range(size) if wandb_ranks is None else wandb_ranks:
            self.reducer.iterations.expect(rank)

    def row(self, rank, **values):
        self.counts.update((rank, key) for key in values)
        row = {WANDB + key: value for key, value in values.items()}
        for weight, some in self.counters[rank].by_weight(row).items():
            self.log(rank, some, self.steps[rank], weight=weight)
        self.steps[rank] += 1

    def series(self, key):
        return sorted((point[-1], value) for point, value in self.points.items() if point[0] == WANDB + key)


@pytest.mark.parametrize("seed", range(40))
def test_timing_never_changes_which_values_are_averaged(seed):
    chance = random.Random(seed)
    job = Job(3)
    is_timely = seed % 2
    ranks_of = {"a": [0, 1, 2], "b": [0, 1, 2], "c": [1, 2], "d": [2]}
    steps = defaultdict(list)
    for _ in range(60):
        keys = chance.sample(list(ranks_of), chance.randint(1, 3))
        for rank in chance.sample(range(3), 3):
            if chance.random() < 0.2:
                job.row(rank, **{f"extra{rank}": 0})
            own = [key for key in keys if rank in ranks_of[key]]
            for row in [own] if chance.random() < 0.7 else [[key] for key in own]:
                for key in row:
                    steps[key] += [job.steps[rank]] if rank == ranks_of[key][0] else []
                if row:
                    job.row(rank, **{key: 100 * job.counts[rank, key] + rank for key in row})
            if chance.random() < 0.3:
                seconds = 0 if is_timely else chance.choice([0, 3, 40])
                job.tick(chance.sample(range(3), chance.randint(1, 2)), seconds)
        if is_timely and chance.random() < 0.2:
            job.tick()
            job.tick(seconds=timeouts.COORDINATOR_LOWER_RANKS)
    for rank in range(3):
        job.finish(rank)
    job.drain()
    assert not job.warnings
    for key, ranks in ranks_of.items():
        means = [100 * count + sum(ranks) / len(ranks) for count in range(len(steps[key]))]
        assert sorted(value for _, value in job.series(key)) == means
        assert len({step for step, _ in job.series(key)}) == len(means)
        if is_timely or len(ranks) == 1:
            assert job.series(key) == list(zip(steps[key], means, strict=True))


def test_a_point_is_complete_once_when_all_ranks_have_passed_its_iteration():
    job = Job(2)
    for iteration in range(5):
        job.row(1, extra=0)
        job.row(1, loss=iteration + 1)
        job.tick([1])
        job.row(0, loss=iteration - 1)
        job.tick(seconds=timeouts.COORDINATOR_LOWER_RANKS)
        job.tick(seconds=timeouts.COORDINATOR_LOWER_RANKS)
        complete = [(step, value) for key, step, value in job.delivered if key == WANDB + "loss"]
        assert complete == [(step, step) for step in range(iteration)]


@pytest.mark.parametrize("evaluating", [0, 1])
@pytest.mark.parametrize("axis", ["train/global_step", "epoch", "tokens"])
def test_an_axis_that_is_in_one_ranks_other_rows_too_goes_with_each_row(axis, evaluating):
    job = Job(2)
    for rank in (0, 1):
        job.counters[rank].declare_axis(WANDB + "tokens")
    for iteration in range(9):
        if iteration % 3 == 0:
            job.row(evaluating, **{axis: iteration - 0.25, "val": 1})
        for rank in (1, 0):
            job.row(rank, **{axis: iteration + rank, "loss": iteration + rank})
            job.tick([rank], seconds=0.5)
    job.drain()
    assert [value for _, value in job.series("loss")] == [iteration + 0.5 for iteration in range(9)]
    of_evaluations = [(0, -0.25), (4, 2.75), (8, 5.75)]
    assert job.series(axis) == sorted(job.series("loss") + of_evaluations)


def test_the_one_rank_with_a_run_waits_for_nobody():
    job = Job(3, wandb_ranks=[2])
    job.row(2, val=1)
    job.row(2, loss=2)
    job.tick()
    job.tick(seconds=0.2)
    assert job.series("loss") == [(1, 2)]


def test_a_value_whose_iteration_is_forgotten_is_kept_apart(monkeypatch):
    monkeypatch.setattr(iterations, "MAX_REMEMBERED", 4)
    job = Job(2)
    for rank in (0, 1):
        job.steps[rank] = rank
        for iteration in range(8):
            job.row(rank, loss=100 * iteration + 2 * rank)
        job.tick()
    job.drain()
    assert sorted(value for _, value in job.series("loss")) == [0, 2, 100, 102, *range(201, 801, 100)]


@pytest.mark.parametrize(("stride", "step"), [(5, 20), (0.3, 4)])
def test_findings_give_the_step_of_a_declared_axis_of_whole_numbers(stride, step):
    job = Job(2)
    job.reducer.observe(DefinitionEntry(WANDB + "*", WANDB + "global_step", None, 0))
    job.row(1, extra=0)
    for row in range(8):
        for rank in (0, 1):
            job.row(rank, loss=math.nan if rank and row >= 4 else 2.0, global_step=row * stride)
    job.drain()
    (finding,) = job.findings
    assert (finding.step, finding.ranks) == (step, (1,))
    assert finding.text.startswith(f"'loss' is NaN at step {step}, first on rank 1")
    assert f"\n{step},1,nan\n" in job.texts["nonfinite/loss.csv"]
    stall = Finding(kind="stall", ranks=(), step=4, text="no step for 3 min, at step 4", time=0)
    stall = job.reducer.values.on_common_axis(stall)
    assert (stall.step, stall.text) == (step, f"no step for 3 min, at step {step}")
