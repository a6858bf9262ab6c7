"""A declared axis of whole numbers is the step on a backend that has no axes."""

import random
from pathlib import Path

import numpy as np
import pytest

from ranktrack import make_tracker, read_run
from ranktrack._api.sources import WandbSource, WriterSource
from ranktrack._delivery import axes
from ranktrack.testing import MemoryBackend
from tests.delivery.syncing import sync_to
from tests.support.jobs import until

FOLDER = Path("runs/r")


class WithoutAxes(MemoryBackend):
    takes_axes_as_steps = True

    def __init__(self):
        super().__init__()
        self.indexes = []

    def write(self, records):
        self.indexes += [record.index for record in records if hasattr(record, "index")]
        super().write(records)

    def steps(self, key):
        return [step for step, _ in self.metrics[key]]


def sync(backend):
    assert sync_to(lambda: backend, "plain")
    return backend


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([5, 10, 15, 20], [5, 10, 15, 20]),
        ([0, 0, 1, 1], [0, 0, 1, 1]),
        ([7, 7, 7, 7], [7, 7, 7, 7]),
        ([0.0, 0.1, 1.0, 1.1], [100, 101, 102, 103]),
        ([1.0, 1.0, 1.5, 2.0], [100, 101, 102, 103]),
        ([0.5, 1.0, 2.0, 3.0], [100, 101, 102, 103]),
        ([1, 2, 2.5, 3], [1, 2, 2, 3]),
        ([None, 4, None, 8], [0, 4, 4, 8]),
        ([4, float("nan"), 1e300, 3.0000000000000004], [4, 4, 4, 3]),
        ([None] * 4, [100, 101, 102, 103]),
    ],
)
def test_the_first_two_distinct_values_decide_and_the_folder_keeps_its_steps(values, expected):
    with make_tracker(run_id="r") as tracker:
        tracker.define_metric("val/*", x="axis")
        for step, value in enumerate(values, 100):
            tracker.log_metrics({"val/loss": 1, "other": 1}, step)
            tracker.flush()
            tracker.log_metrics({"axis": value}, step)
    backend = sync(WithoutAxes())
    assert backend.steps("val/loss") == expected
    assert (
        backend.steps("other") == read_run(FOLDER).series("val/loss").steps.tolist() == [100, 101, 102, 103]
    )
    assert [step for step, _ in sync(MemoryBackend()).metrics["val/loss"]] == [100, 101, 102, 103]


def test_tables_histograms_and_images_take_the_axis_too_and_no_image_hides_another():
    with make_tracker(run_id="r") as tracker:
        tracker.define_metric("*", x="epoch")
        for step, epoch in enumerate([3, 3, 4]):
            tracker.log_table("rows", {"n": [step]}, step)
            tracker.log_histogram("weights", [1.0], step)
            tracker.log_image("picture", np.zeros((2, 2), np.uint8), step)
            tracker.flush()
            tracker.log_metrics({"epoch": epoch}, step)
    backend = sync(WithoutAxes())
    assert [row["step"] for row in backend.tables["rows"]] == [3, 3, 4]
    assert list(backend.histograms["weights"]) == [3, 4]
    assert ([step for step, _ in backend.images["picture"]], backend.indexes) == ([3, 3, 4], [0, 1, 0])


def test_steps_that_begin_again_in_each_epoch_find_the_value_of_their_own_epoch():
    with make_tracker(run_id="r") as tracker:
        tracker.define_metric("loss", x="samples")
        for epoch in range(3):
            for batch in range(8):
                tracker.log_metrics({"loss": 1}, batch)
                if batch % 2 == 0:
                    tracker.log_metrics({"samples": 100 * epoch + batch}, batch)
            tracker.flush()
    expected = [100 * epoch + batch // 2 * 2 for epoch in range(3) for batch in range(8)]
    assert sync(WithoutAxes()).steps("loss") == expected


def test_a_key_keeps_the_kind_of_step_that_it_began_with():
    with make_tracker(run_id="r") as tracker:
        tracker.log_metrics({"early": 1, "tokens": 50}, 0)
        tracker.flush()
        tracker.define_metric("*", x="tokens")
        tracker.log_metrics({"early": 1, "late": 1}, 1)
        tracker.log_metrics({"early": 1, "late": 1, "tokens": 70}, 2)
    backend = sync(WithoutAxes())
    assert (backend.steps("early"), backend.steps("late")) == ([0, 1, 2], [50, 70])


def test_an_axis_counts_only_for_the_keys_of_its_own_source(tmp_path):
    with make_tracker(run_id="r") as tracker:
        wandb = WandbSource(tracker, syncs_tensorboard=False, is_beside_own_tracker=False)
        writer = WriterSource(tracker, str(tmp_path / "board"), str(tmp_path), is_beside_own_tracker=False)
        tracker.define_metric(wandb.key("*"), x=wandb.key("train/global_step"))
        for row in range(3):
            wandb.log_row(
                {"loss": 1, "time/step": 1, "train/global_step": 5 * row + 5}, row, has_automatic_step=True
            )
            tracker.log_metrics({writer.key("board"): 1, "own": 1}, row)
    backend = sync(WithoutAxes())
    steps = {key.rpartition("/")[2]: backend.steps(key) for key in backend.metrics}
    assert steps["loss"] == steps["step"] == [5, 10, 15]
    assert steps["board"] == steps["own"] == [0, 1, 2]


@pytest.mark.slow
def test_a_live_run_is_delivered_as_it_goes_and_a_resume_goes_on_with_the_axis():
    backend = WithoutAxes()
    with make_tracker(backend, run_id="r") as tracker:
        tracker.define_metric("*", x="global_step")
        for step in range(2):
            tracker.log_metrics({"loss": 1, "global_step": 5 * step + 5}, step)
        tracker.flush()
        until(lambda: len(backend.metrics.get("loss", ())) == 2)
    with make_tracker(backend, run_id="r") as tracker:
        tracker.log_metrics({"loss": 1}, 2)
        tracker.log_metrics({"loss": 1, "global_step": 15}, 3)
    assert backend.steps("loss") == [5, 10, 10, 15]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_steps_are_the_same_however_often_the_uploader_starts_again(seed, monkeypatch):
    chance, journal = random.Random(seed), FOLDER / "journal.jsonl"
    step = 0
    for attempt in range(3):
        with make_tracker(run_id="r") as tracker:
            tracker.define_metric("[ab]", x="x")
            for _ in range(12):
                step = chance.choice([step + 1] * 6 + [step + 3, 0])
                row = {key: chance.random() for key in "abc"} | {"x": chance.randrange(3) / (1 + seed // 4)}
                for key in chance.sample(sorted(row), 3):
                    tracker.log_metrics({key: row[key]}, step)
                    if chance.random() < 0.3:
                        tracker.flush()
                if chance.random() < 0.3:
                    tracker.log_table("a", {"n": [step]}, step)
        if attempt == 1:  # Its writer has died.
            journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-2]))
    # The horizons lie a few lines ahead, as if the run had taken hours.
    note = axes._AttemptClock.note
    monkeypatch.setattr(axes._AttemptClock, "note", lambda self, line, time: note(self, line, line))
    monkeypatch.setattr(axes._AttemptClock, "__init__", _with_offset_as_time(axes._AttemptClock.__init__))
    monkeypatch.setattr(axes, "AXIS_WAIT", chance.choice([200, 1500]))
    at_once, by_lines = sync(WithoutAxes()), WithoutAxes()

    lines = journal.read_bytes().splitlines(keepends=True)
    monkeypatch.setattr("ranktrack._journal.read.summary.writer_is_alive", lambda run, folder: True)
    for count in range(1, len(lines) + 1):
        journal.write_bytes(b"".join(lines[:count]))
        sync(by_lines)
    assert (by_lines.metrics, by_lines.tables) == (at_once.metrics, at_once.tables)


def _with_offset_as_time(init):
    return lambda self, begin, time: init(self, begin, begin)
