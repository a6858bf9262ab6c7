"""`all_reduce` gives every rank the same totals, and either all ranks enter its collective or none does."""

import math
import os
import random
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ranktrack import TrackerError, make_tracker
from ranktrack._transport.store import default_store
from ranktrack._worker.all_reduce import MAX_PACKINGS, agreement
from tests.support.jobs import until
from tests.support.runs import the_run

modes = pytest.mark.parametrize("mode", ["online", "disabled"])


def gradient(rank):
    tensor = torch.full((3,), rank + 1.0)
    dist.all_reduce(tensor)
    return tensor.tolist()


@modes
@pytest.mark.slow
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


def test_nan_and_infinity_stay_within_their_key_under_every_reduction(ranks):
    def work(rank):
        with make_tracker(mode="disabled") as tracker, torch.inference_mode():
            for reduce in ("mean", "sum", "min", "max"):
                values = {f"nan{r}": math.nan if r == rank else 1 for r in range(3)}
                values |= {
                    "inf": -math.inf if rank == 1 else -1,
                    "plain": rank - 4,
                    "last": -2 if rank == 2 else None,
                }
                tracker.log_metrics({reduce: values}, reduce=reduce)
            return {key: repr(value) for key, value in tracker.all_reduce().items()}

    expected = {}
    for reduce, plain in {"mean": "-3.0", "sum": "-9.0", "min": "-4.0", "max": "-2.0"}.items():
        its = {"nan0": "nan", "nan1": "nan", "nan2": "nan", "plain": plain, "last": "-2.0"}
        its["inf"] = "-1.0" if reduce == "max" else "-inf"
        expected |= {f"{reduce}/{key}": value for key, value in its.items()}
    assert ranks(work, 3) == [expected] * 3


def test_keys_come_in_the_order_of_first_logging_from_rank_zero_up(ranks):
    def work(rank):
        with make_tracker(mode="disabled") as tracker:
            for key in ("zyx", "wxyz")[rank]:
                tracker.log_metrics({key: 1}, reduce="max" if key == "y" else "mean")
            return list(tracker.all_reduce())

    assert ranks(work) == [list("zyxw")] * 2


def test_a_key_that_has_anothers_suffixed_name_is_merged_with_it():
    with make_tracker(mode="disabled") as tracker:
        tracker.log_metrics({"a": 1})
        tracker.log_metrics({"a": 2, "a:sum": 3}, reduce="sum")
        assert tracker.all_reduce() == {"a": 1, "a:sum": 5}


def test_keys_may_change_at_each_call_and_nothing_piles_up(ranks):
    def logged(rank, step):
        """Every other step has one of three sets of keys, and the rest have any."""
        rng = random.Random(f"{rank} {step if step % 2 else step % 3}")
        return {f"k{key}": step + rank for key in rng.sample(range(12), rng.randrange(6))}

    def work(rank):
        results = []
        stored = []
        with make_tracker(mode="disabled") as tracker:
            for step in range(60):
                tracker.log_metrics(logged(rank, step), reduce="sum")
                results.append(tracker.all_reduce())
                stored.append(default_store(dist).num_keys())
            assert max(stored) <= stored[0] + 6
            assert len(tracker._session.all_reduce._packings) <= MAX_PACKINGS
        return results

    rounds = [(logged(0, step), logged(1, step)) for step in range(60)]
    assert ranks(work) == [[{key: a.get(key, 0) + b.get(key, 0) for key in a | b} for a, b in rounds]] * 2


def test_known_keys_take_one_float64_collective_and_a_second_for_extremes(ranks):
    def work(rank):
        calls = []
        with make_tracker() as tracker, mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            for has_extremes in (False, True, False, True):
                for reduce in ("mean", "sum", "min", "max")[: 2 + 2 * has_extremes]:
                    tracker.log_metrics({reduce: 1, f"{reduce}{rank}": 1}, reduce=reduce)
                spy.reset_mock()
                tracker.all_reduce()
                calls.append([call.args[0].dtype for call in spy.call_args_list])
        return calls[2:]

    assert ranks(work) == [[[torch.float64], [torch.float64] * 2]] * 2


def test_a_group_without_the_cpu_reduces_on_its_device(ranks):
    def work(rank):
        """The CPU plays the device, so this shows the code path and nothing about NCCL."""
        device = torch.device("cpu", 0)
        module = mock.MagicMock()
        with make_tracker(mode="disabled") as tracker:
            tracker.log_metrics({"a": 2**40 + rank}, reduce="max")
            tracker._session.intake.buffer.device = device
            with (
                mock.patch.object(dist, "get_backend_config", lambda: "cuda:nccl"),
                mock.patch.object(torch, "get_device_module", {"cuda": module}.get),
            ):
                result = tracker.all_reduce()
        module.device.assert_called_with(device)
        return result

    assert ranks(work) == [{"a": 2**40 + 1}] * 2


@modes
@pytest.mark.parametrize("waiting_for", ["the GPU", "the other rank"])
def test_ctrl_c_counts_as_a_call_that_no_rank_enters(ranks, mode, waiting_for):
    def work(rank):
        with make_tracker(mode=mode) as tracker:
            tracker.all_reduce()
            tracker.log_metrics({"a": rank}, 0)
            if rank:
                until(Path("interrupted").exists)
                with pytest.raises(TrackerError, match="gave up waiting"):
                    tracker.all_reduce()
            else:
                buffer = type(tracker._session.intake.buffer)
                with (
                    mock.patch.object(buffer, "has_taken_all_before", lambda *_: waiting_for != "the GPU"),
                    pytest.raises(KeyboardInterrupt),
                ):
                    signal.signal(signal.SIGALRM, signal.default_int_handler)
                    signal.setitimer(signal.ITIMER_REAL, 0.3)
                    tracker.all_reduce()
                Path("interrupted").touch()
            return gradient(rank), tracker.all_reduce(timeout=60)

    assert ranks(work) == [([3, 3, 3], {"a": 0.5})] * 2


def test_a_ctrl_c_that_comes_too_late_to_withdraw_leaves_no_rank_alone_in_the_collective(ranks):
    def work(rank):
        def interrupt_after(*arguments, propose=agreement._propose):
            standing = propose(*arguments)
            if patch.stop() is not None:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
                time.sleep(0.3)
            return standing

        with make_tracker() as tracker:
            tracker.log_metrics({"a": rank}, 0)
            if rank:
                assert tracker.all_reduce(timeout=60) == {"a": 0.5}
            else:
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                patch = mock.patch.object(agreement, "_propose", interrupt_after)
                patch.start()
                with pytest.raises(KeyboardInterrupt):
                    tracker.all_reduce(timeout=60)
            return gradient(rank), tracker.all_reduce(timeout=60)

    assert ranks(work) == [([3, 3, 3], {})] * 2


def test_a_ctrl_c_between_the_collectives_is_raised_after_the_last(ranks):
    def work(rank):
        def interrupt_first(*arguments, all_reduce=dist.all_reduce):
            signal.raise_signal(signal.SIGINT)
            all_reduce(*arguments)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with make_tracker(mode="disabled") as tracker:
            tracker.log_metrics({"a": rank}, 0)
            if rank:
                assert tracker.all_reduce(timeout=60) == {"a": 0.5}
            else:
                with mock.patch.object(dist, "all_reduce", interrupt_first), pytest.raises(KeyboardInterrupt):
                    tracker.all_reduce(timeout=60)
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            return gradient(rank), tracker.all_reduce(timeout=60)

    assert ranks(work) == [([3, 3, 3], {})] * 2


def test_what_is_logged_right_after_a_call_starts_a_new_point():
    with make_tracker() as tracker:
        for value in range(200):
            tracker.log_metrics({"a": value}, 0)
            assert tracker.all_reduce() == {"a": value}
    assert the_run().metrics == {"a": [(0, value) for value in range(200)]}


@modes
def test_a_timeout_names_the_missing_rank_and_spares_the_gradient(ranks, mode):
    def work(rank):
        with make_tracker(mode=mode) as tracker:
            if rank != 1:
                with pytest.raises(TrackerError, match=r"waiting for (rank 1|ranks 0, 1|ranks 1, 2):"):
                    tracker.all_reduce(timeout=0.5)
            return gradient(rank)

    assert ranks(work, 3) == [[6, 6, 6]] * 3
    assert "timed out" not in ranks.output(), "torch prints that when one of its waits runs out"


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
    assert ranks(lambda rank: isinstance(default_store(dist), dist.Store), 1) == [True]
