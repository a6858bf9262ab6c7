"""The values of real ranks are reduced to the right points."""

import math
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ranktrack import TrackerError, list_runs, make_tracker, read_run
from ranktrack._runtime import timeouts
from ranktrack._transport import outbox
from tests.support.jobs import until
from tests.support.runs import the_run


@pytest.fixture
def reduced(ranks):
    """Runs `log(tracker, rank)`; checks that all_reduce agrees everywhere, and with the stored points."""

    def run(log, size=2):
        def work(rank):
            with make_tracker() as tracker:
                log(tracker, rank)
                return tracker.all_reduce()

        results = ranks(work, size)
        assert len({repr(result) for result in results}) == 1
        stored = {key: value for key, ((_, value),) in the_run().metrics.items()}
        assert stored == pytest.approx(results[0], rel=1e-14, nan_ok=True)
        return stored

    return run


def test_a_mean_is_weighted(reduced):
    assert reduced(lambda t, rank: t.log_metrics({"a": [1.0, 5.0][rank]}, 0, weight=[30, 10][rank])) == {
        "a": 2
    }


@pytest.mark.parametrize("size", [2, 3])
def test_uneven_batches_equal_one_pass(reduced, size):
    scores = torch.rand(257, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def log(tracker, rank):
        for batch in scores[rank::size].split(64):
            tracker.log_metrics({"score": batch.mean()}, 9, weight=torch.tensor(len(batch)))

    assert reduced(log, size)["score"] == pytest.approx(scores.mean().item(), rel=1e-14)


def test_keys_pair_by_name(reduced):
    logged = [{"a": 1, "b": 10}, {"c": 100, "a": 3}]
    assert reduced(lambda tracker, rank: tracker.log_metrics(logged[rank], 0)) == {"a": 2, "b": 10, "c": 100}


def test_a_constant_stays_whatever_the_batch_counts(reduced):
    assert reduced(lambda t, rank: [t.log_metrics({"a": 100}, 0) for _ in range(3 - rank)]) == {"a": 100}


def test_ranks_without_a_value_count_for_nothing(reduced):
    def log(tracker, rank):
        if rank:
            tracker.log_metrics({"loss": [None, None, 2.0, 4.0][rank]}, 0)
        tracker.log_metrics({"loss": math.nan}, 0, weight=0)

    assert reduced(log, 4) == {"loss": 3}


def test_sums_are_in_float64_whatever_the_dtype(reduced):
    def log(tracker, rank):
        for _ in range(1000):
            tracker.log_metrics({"bf16": torch.tensor(1.0, dtype=torch.bfloat16)}, 0)
        tracker.log_metrics({"fp16": torch.tensor(40000, dtype=torch.float16)}, 0, reduce="sum")
        for _ in range(2):  # The second call takes the fast path.
            values = {"count": torch.tensor([16777217]), "numpy": np.float32(0.5), "flag": rank == 0}
            tracker.log_metrics({**values, "grad": torch.ones((), requires_grad=True) * 2}, np.int64(0))
        tracker.log_metrics({"least": rank + 1}, 0, reduce="min")
        tracker.log_metrics({"most": {"of": np.bool_(rank)}}, 0, reduce="max")

    expected = {"bf16": 1, "fp16": 80000, "count": 16777217, "numpy": 0.5, "flag": 0.5, "grad": 2}
    assert reduced(log) == {**expected, "least": 1, "most/of": 1}


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_nan_spreads_to_its_own_key_only(reduced, reduce):
    result = reduced(lambda t, rank: t.log_metrics({"loss": [1, math.nan][rank], "lr": 2}, 0, reduce=reduce))
    assert math.isnan(result["loss"])
    assert result["lr"] == 2


def test_two_reductions_for_one_key_are_reported_and_both_kept(ranks):
    def work(rank):
        with make_tracker() as tracker:
            tracker.log_metrics({"a": rank + 1}, 0, reduce=["mean", "sum"][rank])
            tracker.flush()
            return tracker.all_reduce()

    first, second = ranks(work)
    assert first == second and first in ({"a": 1, "a:sum": 2}, {"a": 2, "a:mean": 1})
    assert the_run().metrics == {name: [(0, value)] for name, value in first.items()}
    assert "'a' is logged with both" in ranks.output(0)


def test_all_reduce_starts_a_second_point_at_the_same_step(ranks):
    def work(rank):
        with make_tracker() as tracker:
            tracker.log_metrics({"score": 0.9}, 5)
            tracker.all_reduce()
            tracker.log_metrics({"score": 0.7}, 5)

    ranks(work)
    assert the_run().metrics == {"score": [(5, 0.9), (5, 0.7)]}


@pytest.mark.slow
def test_repeated_and_backward_steps_are_all_stored(ranks, ledger):
    def work(rank):
        with make_tracker("ledger") as tracker:
            tracker.log_metrics({"a": rank}, 7)
            tracker.log_metrics({"b": rank})
            tracker.log_metrics({"c": rank}, 7)
            for index, step in enumerate([50, 41, 42, 50, None]):
                tracker.log_metrics({"d": index + rank}, step)

    ranks(work)
    back = [(50, 0.5), (41, 1.5), (42, 2.5), (50, 3.5), (51, 4.5)]
    assert the_run().metrics == {"a": [(7, 0.5)], "b": [(0, 0.5)], "c": [(7, 0.5)], "d": back}
    assert sorted(ledger.points("d")) == sorted(back)


@pytest.mark.slow
def test_a_backend_gets_a_slowly_logged_point_once_and_complete(ranks, ledger):
    def work(rank):
        timeouts.COORDINATOR_NEW_KEY = 0.5
        with make_tracker("ledger") as tracker:
            for value in range(8):
                tracker.log_metrics({"loss": value + rank}, 0)
                dist.barrier()
                time.sleep(0.2)
            until(lambda: rank or read_run(tracker.run_dir).metrics == {"loss": [(0, 4)]})

    ranks(work)
    assert ledger.points("loss") == [(0, 4)]


@pytest.mark.slow
def test_a_straggler_corrects_its_point(ranks, ledger):
    def work(rank):
        timeouts.COORDINATOR_NEW_KEY = 0
        with make_tracker("ledger") as tracker:
            if rank:
                until(lambda: ledger.points("loss"))
            tracker.log_metrics({"loss": 1 + 2 * rank}, 0)
            tracker.flush()
            dist.barrier()

    ranks(work)
    assert the_run().metrics == {"loss": [(0, 2)]}
    assert ledger.points("loss") == [(0, 1), (0, 2)]


def test_a_rank_may_finish_early(ranks):
    def work(rank):
        tracker = make_tracker()
        tracker.log_metrics({"a": rank}, 0)
        if rank:
            tracker.finish()
        dist.barrier()
        tracker.log_metrics({"a": 5}, 1)
        tracker.finish()

    ranks(work)
    assert the_run().metrics == {"a": [(0, 0.5), (1, 5)]}
    assert "this tracker has finished" in ranks.output(1)


@pytest.mark.slow
def test_rank_zero_waits_for_a_rank_that_is_still_logging(ranks):
    def work(rank):
        with make_tracker() as tracker:
            for step in range(5):
                tracker.log_metrics({"a": rank}, step)
                time.sleep(0.3 * rank)

    ranks(work)
    assert the_run().metrics == {"a": [(step, 0.5) for step in range(5)]}


@pytest.mark.slow
@pytest.mark.parametrize("others", ["make no tracker", "never finish"])
def test_rank_zero_alone_finishes_and_names_the_silent_rank(ranks, others):
    def work(rank):
        tracker = make_tracker() if rank == 0 or others == "never finish" else None
        if rank == 0:
            tracker.log_metrics({"a": 1}, 0)
            tracker.finish()
        dist.barrier()

    ranks(work)
    assert (the_run().status, the_run().metrics) == ("finished", {"a": [(0, 1)]})
    assert "rank 1 did not finish" in ranks.output(0)


@pytest.mark.slow
def test_a_rank_that_nobody_collects_warns_once_and_keeps_its_memory_bounded(ranks):
    def work(rank):
        outbox.MAX_BYTES = 100_000
        if rank:
            with make_tracker() as tracker:
                for step in range(50_000):
                    tracker.log_metrics({"a": 1}, step)
        dist.barrier()

    ranks(work)
    assert ranks.output().count("nobody collects the values of rank 1") == 1
    assert "values in all" in ranks.output()
    assert not Path("runs").exists()


def test_trackers_side_by_side_and_in_turn_do_not_mix(ranks):
    def work(rank):
        projects = ["a", "b"][:: 1 - 2 * rank]
        both = {project: make_tracker(project=project) for project in projects}
        both["a"].log_metrics({"x": rank}, 0)
        both["b"].log_metrics({"x": 10 + rank}, 0)
        results = [both[project].all_reduce() for project in "ab"]
        for project in "ab":
            both[project].finish()
        with make_tracker(project="a") as tracker:
            tracker.log_metrics({"x": 20 + rank}, 0)
        return results

    assert ranks(work) == [[{"x": 0.5}, {"x": 10.5}]] * 2
    stored = [(run.project, run.metrics["x"]) for run in list_runs()]
    assert stored == [("a", [(0, 0.5)]), ("b", [(0, 10.5)]), ("a", [(0, 20.5)])]


def test_threads_lose_no_value(ranks):
    def work(rank):
        def log(index):
            for _ in range(5000):
                tracker.log_metrics({"all": 1, f"own{index}": 1}, 0, reduce="sum")

        with make_tracker() as tracker:
            threads = [threading.Thread(target=log, args=[index]) for index in range(4)]
            for thread in threads:
                thread.start()
            early = tracker.all_reduce()
            for thread in threads:
                thread.join()
            return early.get("all", 0) + tracker.all_reduce().get("all", 0)

    assert ranks(work) == [40_000] * 2
    assert sum(value for _, value in the_run().metrics["all"]) == 40_000


@pytest.mark.slow
def test_more_than_one_batch_of_wide_rows_arrives(ranks):
    def work(rank):
        with make_tracker() as tracker:
            for step in range(600):
                tracker.log_metrics({f"layer/{index}": step + rank for index in range(700)}, step)

    ranks(work)
    metrics = the_run().metrics
    assert len(metrics) == 700
    assert all(points == [(step, step + 0.5) for step in range(600)] for points in metrics.values())


@pytest.mark.slow
def test_a_dtensor_counts_as_its_local_value_unless_that_is_partial(reduced):
    def log(tracker, rank):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

        total = distribute_tensor(
            torch.tensor([3.0, 0, 0, 4]), init_device_mesh("cpu", (2,)), [Shard(0)]
        ).sum()
        with pytest.raises(TrackerError, match=r"'a' is a partial DTensor: call \.full_tensor"):
            tracker.log_metrics({"a": total}, 0)
        tracker.log_metrics({"a": total.full_tensor(), "b": total.redistribute(placements=[Replicate()])}, 0)

    assert reduced(log) == {"a": 7, "b": 7}


@pytest.mark.slow
@pytest.mark.parametrize(("count", "overtime_factor"), [(50, 1), (5000, 20)])
def test_the_time_limit_does_not_cut_what_rank_zero_already_has(monkeypatch, count, overtime_factor):
    """Shutdown has a few seconds of overtime, in which a crowded machine cannot store 5,000 laps."""
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "0")
    for name in ("TO_DRAIN", "FOR_COORDINATOR", "FOR_WORKER"):
        overtime = f"SHUTDOWN_OVERTIME_{name}"
        monkeypatch.setattr(timeouts, overtime, overtime_factor * getattr(timeouts, overtime))
    with make_tracker() as tracker:
        for step in range(count):
            tracker.log_metrics({"a": 1}, -step)
    assert (the_run().status, len(the_run().metrics["a"])) == ("finished", count)


def test_the_value_is_taken_at_the_call():
    tensor = torch.tensor(1.0)
    values = {}
    with make_tracker() as tracker:
        for step in range(2):
            values["a"] = tensor
            tracker.log_metrics(values, step)
            tensor += 1
    assert the_run().metrics == {"a": [(0, 1), (1, 2)]}


@pytest.mark.parametrize("mode", ["online", "disabled"])
@pytest.mark.parametrize(
    ("values", "arguments", "message"),
    [
        ({"a": "0.5"}, {}, "'a' is the str '0.5': use log_text"),
        ({"a": np.str_("1")}, {}, "'a' is the str"),
        ({"a": torch.ones(2)}, {}, r"'a' is a tensor of shape \(2,\)"),
        ({"a": np.ones(2)}, {}, "'a' is the ndarray"),
        ({"a": torch.tensor(1j)}, {}, "'a' is the complex"),
        ({"a": [1]}, {}, "'a' is the list"),
        ({"a": 10**400}, {}, "'a' is the int"),
        ({"a": 1}, {"weight": -1}, "weight of 'a' is -1"),
        ({"a": 1}, {"weight": torch.tensor(math.nan)}, "weight of 'a' is nan"),
        ({"a": 1}, {"step": 0.5}, "step of 'a' is 0.5"),
        ({"a": 1}, {"step": 2**60}, "step of 'a'"),
        ({"a": 1}, {"reduce": "avg"}, "'avg' for 'a': choose from mean, sum, min, max"),
        ({"a/b": 1, "a": {"b": 2}}, {}, "'a/b' is given twice"),
        ({"a" * 2000: 1}, {}, "over 1024 characters"),
        ({"": 1}, {}, "non-empty string"),
        (["a"], {}, "must be a mapping"),
    ],
)
def test_bad_metrics_raise_at_the_call_and_earlier_ones_are_kept(mode, values, arguments, message):
    with make_tracker(mode=mode) as tracker:
        tracker.log_metrics({"a": 3}, 0)
        with pytest.raises(TrackerError, match=message):
            tracker.log_metrics(values, **arguments)
        assert tracker.all_reduce() == {"a": 3}
