"""The ranks' curves, from their messages to the run folder and back."""

import errno
import math
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from ranktrack._diagnosis.rules.values import ValueWatch
from ranktrack._journal import layout, rank_curves
from ranktrack._journal.diagnosis_files import read_ranks
from ranktrack._journal.rank_curves import curve_files
from ranktrack._model.records import Finding
from tests.diagnosis.rules.training.steps import message
from tests.diagnosis.rules.training.stored import Training
from tests.support.jobs import until

NAN = math.nan
INF = math.inf


def read(folder, points=1000):
    (file,) = curve_files(folder)
    return file.read(folder, points)


def losses(folder):
    """Returns rank 0's losses in each file."""
    return [file.read(folder, 1000).values[0, 0].tolist() for file in curve_files(folder)]


def assert_equal(found, expected):
    np.testing.assert_array_equal(found, np.float32(expected))


def test_a_small_job_is_kept_whole_and_an_unknown_loss_is_no_nan(tmp_path):
    job = Training(tmp_path, 3)
    job.add(0, message([1, 2, 3], loss=[0.1, NAN, 1e300], logged_step=[NAN, 7, 8]))
    job.add(1, message([1, 2, 3], loss=[0.3, 2, -INF], seconds=[NAN, 5, 6]))
    job.add(2, message([1, 2], has_loss=0))
    job.end()
    curves = read(tmp_path)
    assert_equal(curves.values[0], [[0.1, INF, np.finfo("f4").max], [0.3, 2, INF], [NAN, NAN, NAN]])
    assert_equal(curves.values[1], [[0.1, 0.1, 0.1], [NAN, 5, 6], [0.1, 0.1, NAN]])
    assert_equal(curves.logged_steps, [NAN, 7, 8])
    assert (curves.steps.tolist(), curves.times.tolist()) == ([1, 2, 3], [1000.1, 1000.2, 1000.3])
    watched = read_ranks(tmp_path).watched
    assert list(map(watched.latest_of, range(3))) == [(3, 1e300, 0.1), (3, -INF, 6), (2, None, 0.1)]
    assert (watched.steps, watched.loss_ranks, watched.gradient_ranks) == (3, 2, 3)


def test_a_large_job_keeps_the_range_the_odd_ranks_and_the_suspects_at_a_fixed_cost(tmp_path):
    job = Training(tmp_path, 201)
    job.report(Finding(kind="straggler", ranks=(100,), text="slow", time=0))
    loss = np.tile(np.arange(201.0), (3, 1))
    loss[1, 90] = 1000
    loss[2, 95] = NAN
    seconds = np.ones_like(loss)
    seconds[0, 77] = 9
    job.train(loss, seconds)
    job.end()
    curves = read(tmp_path)
    assert_equal(
        [curves.low[0], curves.median[0], curves.high[0]], [[0] * 3, [100, 101, 101], [200, 1000, INF]]
    )
    assert_equal(curves.values[0, [0, 90, 100]], [[0] * 3, [NAN, 1000, NAN], [100] * 3])
    assert (curves.values[0, 95, 2], curves.values[1, 77, 0]) == (INF, 9)
    assert curve_files(tmp_path)[0].path(tmp_path).stat().st_size == 3 * 304


@pytest.mark.parametrize("world_size", [2, 40])
def test_thinning_hides_no_spike(tmp_path, monkeypatch, world_size):
    monkeypatch.setattr(rank_curves, "_CHUNK_BYTES", 1000)
    loss = np.ones((500, world_size))
    loss[123, 1] = 50
    loss[499, 0] = 0.5
    job = Training(tmp_path, world_size)
    job.train(loss)
    job.end()
    curves = read(tmp_path, points=5)
    assert curves.steps.tolist() == [1, 101, 201, 301, 401]
    assert curves.values[0, 1, 1] == 50
    assert_equal([curves.high[0], curves.low[0]], [[1, 50, 1, 1, 1], [1, 1, 1, 1, 0.5]])


def test_a_late_rank_joins_its_steps_and_leaves_their_median_alone(tmp_path):
    job = Training(tmp_path, 3)
    job.train([[1, 1, 1]])
    for rank in range(2):
        job.add(rank, message([2]))
    job.check()
    job.check(after=20)
    job.add(2, message([2], loss=9))
    job.end()
    curves = read(tmp_path)
    assert_equal([curves.values[0, 2], curves.median[0], curves.high[0]], [[1, 9], [1, 1], [1, 9]])


def test_the_latest_values_are_of_the_first_optimizer_that_is_still_in_use(tmp_path):
    job = Training(tmp_path, 1)
    job.add(0, message([1, 1, 1], optimizer=[0, 1, 2], loss=[5, 6, 7], time=[0, 500, 501]))
    job.end()
    assert losses(tmp_path) == [[5], [6], [7]]
    assert read_ranks(tmp_path).watched.latest_of(0).loss == 6


def test_rows_are_written_while_the_job_runs_and_a_torn_one_spoils_no_later_attempt(tmp_path):
    job = Training(tmp_path, 1)
    job.train([[1], [2]])
    until(lambda: losses(tmp_path) == [[1, 2]])
    job.end()
    (file,) = curve_files(tmp_path)
    with file.path(tmp_path).open("ab") as stored:
        stored.write(bytes(file.row_type.itemsize) + b"torn")
    until(lambda: time.time() * 1000 > file.began + 1)
    resumed = Training(tmp_path, 2)
    resumed.train([[3, 4]])
    resumed.end()
    assert losses(tmp_path) == [[1, 2], [3]]


def test_the_curves_follow_a_run_that_is_renamed_and_then_copied_into_another(tmp_path):
    pending, renamed, continued = (tmp_path / name for name in ("pending", "renamed", "continued"))
    pending.mkdir()
    job = Training(pending, 1)
    job.train([[1]])
    until(lambda: losses(pending) == [[1]])
    job.folder = pending.rename(renamed)
    job.train([[2]])
    until(lambda: losses(renamed) == [[1, 2]] and read_ranks(renamed))
    assert layout.other_files(renamed) == []
    layout.remove_own(renamed)
    renamed.rmdir()
    continued.mkdir()
    job.folder = continued
    job.end()
    assert losses(continued) == [[1, 2]]


def test_each_run_of_a_deferred_tracker_has_its_own_curves(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    job = Training(first, 1)
    job.train([[1]])
    job.add(0, message([2], loss=2))
    job.diagnoser.begin_run(ValueWatch([], [], str), {0: "node0"}, job.now)
    job.folder = second
    job.add(0, message([1], optimizer=1, loss=3))
    job.end()
    until(lambda: read_ranks(first) and read_ranks(first).watched.steps == 2)
    assert (losses(first), losses(second)) == ([[1, 2]], [[3]])


def test_a_frozen_or_full_disk_holds_up_no_check_and_gets_the_rows_later(tmp_path, monkeypatch):
    thawed = threading.Event()
    refusals = []
    pwrite = os.pwrite

    def failing(descriptor, data, offset):
        assert threading.current_thread() is not threading.main_thread()
        thawed.wait(60)
        refusals.append(pwrite(descriptor, data[:5], offset))
        raise OSError(errno.ENOSPC, "No space left on device")

    job = Training(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", failing)
        job.train([[1]])
        job.train([[2]])
        thawed.set()
        until(lambda: refusals)
    job.train([[3]])
    job.end()
    assert losses(tmp_path) == [[1, 2, 3]]


SCRIPT = """
import os, sys, time, torch
from pathlib import Path

weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], lr=0)
for loss in sys.argv[2:]:
    (weight.sum() + float(loss)).backward()
    optimizer.step()
while sum(path.stat().st_size > 0 for path in Path("runs").glob("*/rank-curves/*.rows")) < int(sys.argv[1]):
    time.sleep(0.05)
"""


@pytest.mark.slow
@pytest.mark.preloaded("torch")
def test_a_script_that_logs_nothing_keeps_its_curve_through_a_kill_and_a_resume(jobs):
    Path("train.py").write_text(SCRIPT)
    folder = Path("runs/a")
    command = "ranktrack", "run", "--run-id", "a", "train.py"
    killed = jobs.start(*command, 99, 3, 2, 1)
    until(lambda: losses(folder) == [[3, 2, 1]])
    killed.process.kill()
    killed.wait(check=False)
    jobs.run(
        *command, 2, 5, 4
    )  # It stays pending, in another folder, until its curve has been written there.
    assert losses(folder) == [[3, 2, 1], [5, 4]]
    assert [path.name for path in Path("runs").glob("[!.]*")] == ["a"]
