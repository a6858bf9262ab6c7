"""The index is only a cache: whatever happens to it, a reader gets what the journal says."""

import contextlib
import math
import pickle
import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrack import TrackerError, make_tracker, read_run
from ranktrack._cli.runs import RunDetails
from ranktrack._journal import lines, packing
from ranktrack._journal.layout import JOURNAL
from ranktrack._journal.locks import Lock
from ranktrack._journal.read import index, point_store, segments, series
from ranktrack._journal.read.replay import Replay
from tests.journal.storages import Journal, block, open_storage
from tests.journal.test_lines import FORMAT_1
from tests.support.jobs import require, until


@st.composite
def blocks(draw):
    keys = draw(st.lists(st.sampled_from("abc"), min_size=1, unique=True))
    steps = sorted(draw(st.sets(st.integers(-2, 9), min_size=1, max_size=5)))
    values = st.lists(st.sampled_from([0.0, 1.0]) | st.floats(), min_size=len(steps), max_size=len(steps))
    position = draw(st.just((0, 0, 0)) | st.tuples(st.integers(0, 1), st.integers(0, 1), st.integers(-1, 1)))
    return block({key: draw(values) for key in keys}, steps, position, draw(st.booleans()))


class Model:
    """Every point in a dict, by its name."""

    def __init__(self):
        self.attempt = 0
        self.points = {}

    def add(self, some):
        for step, row in zip(some.steps, some.values.tolist(), strict=True):
            for key, value in zip(some.keys, row, strict=True):
                sort_key = self.attempt, some.round, some.lap, int(step), some.visit
                self.points[sort_key, key] = value, some.complete

    def check(self, folder):
        expected = {}
        provisional = []
        for (sort_key, key), (value, complete) in sorted(self.points.items(), key=lambda item: item[0]):
            expected.setdefault(key, []).append((sort_key[3], value))
            if sort_key[0] == self.attempt and not complete:
                provisional.append((key, sort_key[3], value))
        run = read_run(folder)
        curves = RunDetails(folder).curves(list(expected))
        assert run.metrics.keys() == run.summary.keys() == expected.keys()
        for key, pairs in expected.items():
            steps, values, times = run.series(key)
            assert (
                repr(run.metrics[key])
                == repr(list(zip(steps.tolist(), values.tolist(), strict=True)))
                == repr(pairs)
            )
            assert (times.tolist(), repr(run.summary[key])) == (steps.tolist(), repr(pairs[-1][1]))
            curve = curves[key]
            numbers = [pair for pair in pairs if not math.isnan(pair[1])]
            assert (curve.count, repr(tuple(curve.last))) == (len(pairs), repr(pairs[-1]))
            assert curve.not_finite == sum(not math.isfinite(value) for _, value in pairs)
            assert curve.min == min(numbers, key=lambda pair: pair[1], default=None)
            assert curve.max == max(numbers, key=lambda pair: pair[1], default=None)
        found = Replay(folder).advance().metrics.provisional()
        assert repr([(point.key, point.step, point.value) for point in found]) == repr(provisional)


def harm(folder, how, name, share):
    for path in folder.glob(f"index/{name}*"):
        data = path.read_bytes()
        at = int(share * max(len(data) - 1, 0))
        if how == "delete":
            path.unlink()
        elif how == "cut":
            path.write_bytes(data[:at])
        elif data:
            path.write_bytes(data[:at] + bytes([data[at] ^ 0x11]) + data[at + 1 :])


COMMITS = st.lists(blocks(), min_size=1, max_size=4)
HARMS = st.tuples(
    st.sampled_from(["delete", "cut", "flip"]), st.sampled_from(["state", "segments"]), st.floats(0, 1)
)
EVENTS = st.one_of(COMMITS, st.sampled_from(["read", "read", "resume", "confirm"]), HARMS)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(EVENTS, min_size=4, max_size=20), st.integers(1, 200), st.integers(1, 4), st.integers(1, 400))
def test_any_history_reads_as_the_model_says(events, segment, small, update):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        for module, name, value in [
            (point_store, "SEGMENT_POINTS", segment),
            (segments, "PAGE_POINTS", small),
            (series, "BATCH", small),
            (packing, "VALUES_PER_LINE", 4 * small),
            (packing, "_RENUMBER_AFTER", small),
            (index, "SMALLEST_JOURNAL", update),
            (index, "SMALLEST_UPDATE", update),
            (index, "IN_MEMORY", 2 * update),
        ]:
            patch.setattr(module, name, value)
        journal = Journal(Path(scratch))
        model = Model()
        latest = []
        for event in events:
            if event == "read":
                model.check(journal.folder)
            elif event == "resume":
                journal.start()
                model.attempt += 1
            elif isinstance(event, tuple):
                harm(journal.folder, *event)
            else:
                latest = [some._replace(complete=True) for some in latest] if event == "confirm" else event
                journal.commit(*latest)
                for some in latest:
                    model.add(some)
        model.check(journal.folder)
        entries = list(lines.read(journal.folder, skipped=pytest.fail))
        for count, (_, begin, _) in enumerate(entries):  # as an uploader does, from its position
            assert list(lines.read(journal.folder, begin, pytest.fail)) == entries[count:]


STEPS = np.arange(120_000)


@pytest.fixture
def long_run():
    storage = open_storage()
    storage.add_points(block({"a": STEPS / 7, "b": -STEPS}))
    storage.close()
    # On a busy machine `close` does not wait for the index, which would then take in a test's edit.
    until(lambda: not any(thread.name.endswith("index") for thread in threading.enumerate()))
    return storage.folder


def assert_intact(folder):
    run = read_run(folder)
    assert run.summary == {"a": STEPS[-1] / 7, "b": -STEPS[-1]}
    np.testing.assert_array_equal(run.series("a"), [STEPS, STEPS / 7, STEPS])


@contextlib.contextmanager
def reading_at_most(limit):
    require(hasattr(psutil.Process, "io_counters"), "only Linux counts the bytes that a process reads")
    before = psutil.Process().io_counters().read_chars
    yield
    assert psutil.Process().io_counters().read_chars - before < limit


def test_the_summary_and_a_resume_read_next_to_nothing_of_a_long_run(long_run):
    Replay(long_run).update_index()  # a writer on a busy machine does not wait for it
    with reading_at_most(100_000):
        assert read_run(long_run).summary["b"] == -STEPS[-1]
        storage = open_storage()
        assert storage.read_history() == {"a": len(STEPS), "b": len(STEPS)}
    storage.close()


@pytest.mark.slow
def test_a_live_writer_keeps_the_index_up_to_date():
    storage = open_storage()
    storage.add_points(block({"a": STEPS / 7, "b": -STEPS}))
    storage.flush()
    until(Path("runs/r/index/state").exists)
    storage.close()
    assert_intact("runs/r")


@pytest.mark.parametrize("name", ["state", "segments"])
@pytest.mark.parametrize("how", ["delete", "cut", "flip"])
def test_a_harmed_index_is_rebuilt_once(long_run, how, name):
    harm(long_run, how, name, 0.3)
    assert_intact(long_run)
    with reading_at_most(100_000):
        assert len(read_run(long_run).summary) == 2
    assert len(list(long_run.glob("index/segments*"))) == 1


def test_an_index_is_not_believed_about_a_journal_that_was_edited_cut_or_exchanged(long_run, capsys):
    journal = long_run / JOURNAL
    whole = journal.read_bytes()
    journal.write_bytes(whole[:1_000_000] + b"?" + whole[1_000_001:])
    for _ in range(2):
        assert len(read_run(long_run).series("a").steps) == len(STEPS) - 5000
        assert capsys.readouterr().err.count("skipped a damaged line") == 1
    journal.write_bytes(whole[:-2000])
    assert read_run(long_run).summary["b"] == 1 + 5000 - len(STEPS)
    Journal(Path("other")).commit(block({"c": np.arange(400_000)}))
    shutil.copyfile("other/journal.jsonl", journal)
    assert read_run(long_run).summary == {"c": 399_999}


def test_a_run_opens_while_another_process_updates_its_index(long_run):
    (long_run / "index/state").unlink(missing_ok=True)
    with contextlib.closing(Lock(long_run / "index/lock")) as lock:
        assert lock.acquire()
        assert_intact(long_run)
    assert not (long_run / "index/state").exists()


@pytest.mark.slow
def test_a_read_only_folder_opens_without_an_index(long_run, jobs):
    require(
        jobs.run("unshare", "-m", "true", check=False).returncode == 0, "mount namespaces are not allowed"
    )
    shutil.rmtree(long_run / "index")
    jobs.script("import ranktrack; print(ranktrack.read_run('runs/r').series('b').values.sum())")
    output = jobs.run("unshare", "-m", "sh", "-c", "mount --bind -o ro runs runs && python script.py").output
    assert (output, (long_run / "index").exists()) == (f"{-STEPS.sum():.1f}\n", False)


def test_a_run_of_format_1_gets_an_index_too(monkeypatch):
    expected = repr(read_run(FORMAT_1).metrics)
    monkeypatch.setattr(index, "SMALLEST_JOURNAL", 1)
    folder = shutil.copytree(FORMAT_1, Path("copy"))
    assert repr(read_run(folder).metrics) == expected
    assert (folder / "index/state").exists()
    assert (repr(read_run(folder).metrics), read_run(folder).params["lr"]) == (expected, 0.2)


def test_a_short_run_is_held_whole_and_can_be_pickled():
    with make_tracker() as tracker:
        tracker.log_metrics({"a": 1.5}, 3)
        print("words")
    run = read_run(tracker.run_dir)
    assert {path.name for path in run.dir.iterdir()} <= {
        "journal.jsonl",
        "ranks.json",
        "rank-curves",
        "synopsis",
        "run.json",
        "writer.lock",
    }
    shutil.rmtree(run.dir)
    run = pickle.loads(pickle.dumps(run))
    assert (run.metrics, run.summary, run.console) == ({"a": [(3, 1.5)]}, {"a": 1.5}, "words\n")
    with pytest.raises(TrackerError, match="has no metric 'b'"):
        run.series("b")
