"""A value's source is part of its identity: the tracker, W&B, each writer, and ranktrack's own series."""

import itertools
import json
import math
import socket
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch.distributed as dist
from click.testing import CliRunner
from msgspec.structs import replace

from ranktrack import TrackerError, list_runs, make_tracker, read_run, search_runs
from ranktrack._api.sources import WandbSource, WriterSource
from ranktrack._cli.arguments import ranktrack
from ranktrack._journal import lines
from ranktrack._journal.layout import JOURNAL
from ranktrack._journal.read.earlier import read_earlier
from ranktrack._journal.read.replay import Replay
from ranktrack._model import sources as source_model
from ranktrack._model.records import Annotation, Distribution, Params, Point, Rows, Text
from ranktrack._model.sources import OWN_PREFIXES
from ranktrack.testing import MemoryBackend
from tests.support.jobs import until
from tests.support.runs import the_run


def wandb(tracker, syncs=False, beside=False):
    return WandbSource(tracker, syncs_tensorboard=syncs, is_beside_own_tracker=beside)


def writer(tracker, folder, beside=False):
    return WriterSource(tracker, str(Path(folder).absolute()), str(Path.cwd()), is_beside_own_tracker=beside)


def log(source, steps, **values):
    for step in steps:
        source.tracker.log_metrics({source.key(tag): value for tag, value in values.items()}, step)


def metrics(run):
    return {key: points for key, points in run.metrics.items() if not key.startswith(OWN_PREFIXES)}


SOURCES = {
    "tracker": lambda tracker: tracker.log_metrics({"loss": 0}, 0),
    "wandb": lambda tracker: log(wandb(tracker), [0], loss=1),
    "syncing": lambda tracker: log(wandb(tracker, syncs=True), [0], loss=1),
    "silent": wandb,
    "beside": lambda tracker: log(wandb(tracker, beside=True), [0], loss=1, lr=1),
    "train": lambda tracker: log(writer(tracker, "tb/train/0"), [0], loss=2, acc=2),
    "val": lambda tracker: log(writer(tracker, "tb/val/0"), [0], loss=3),
    "odd": lambda tracker: log(writer(tracker, "other"), [0], **{"val/loss": 4}),
}
NAMES = {
    "train": {"loss": 2, "acc": 2},
    "train val": {"train/loss": 2, "val/loss": 3, "acc": 2},
    "train val odd": {"train/loss": 2, "val/loss#2": 3, "val/loss": 4, "acc": 2},
    "silent train": {"tensorboard/loss": 2, "tensorboard/acc": 2},
    "syncing train": {"loss": 1, "tensorboard/loss": 2, "acc": 2},
    "wandb train val": {
        "loss": 1,
        "tensorboard/train/loss": 2,
        "tensorboard/val/loss": 3,
        "tensorboard/acc": 2,
    },
    "tracker beside val": {"loss": 0, "wandb/loss": 1, "wandb/lr": 1, "tensorboard/loss": 3},
    "tracker wandb": {"loss": 0, "wandb/loss": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("sources", NAMES)
def test_names_depend_on_no_order_of_sources_or_attempts(sources):
    for number, order in enumerate(itertools.permutations(sources.split())):
        for attempt in [order] if number % 2 else [order[:1], order[1:]]:
            with make_tracker(run_id=str(number)) as tracker:
                for name in attempt:
                    SOURCES[name](tracker)
                    tracker.flush()
        assert metrics(read_run(f"runs/{number}")) == {key: [(0, x)] for key, x in NAMES[sources].items()}


class Recording(MemoryBackend):
    def __init__(self):
        super().__init__()
        self.records = []

    def write(self, records):
        super().write(records)
        self.records += records


def delivered(backend, kind):
    return [record for record in backend.records if isinstance(record, kind)]


@pytest.mark.slow
def test_a_new_name_holds_for_all_that_came_before_and_backends_get_that_again():
    live = Recording()
    late = Recording()
    with make_tracker(live, run_id="a") as tracker:
        train = writer(tracker, "train")
        tracker.define_metric(train.key("loss"), best="min")
        for step, loss in enumerate([3, 1, math.nan, 2]):
            log(train, [step], loss=loss)
        tracker.log_histogram(train.key("loss"), [1, 2], 0)
        tracker.log_table(train.key("note"), [{"text": "x"}], 0)
        tracker.log_image(train.key("note"), np.zeros((2, 2)), 0)
        tracker.log_text(train.key("note"), "first")
        tracker.log_params({train.key("lr"): 1})
        tracker.annotate(summary={train.key("note"): 5})
        tracker.flush()
        until(lambda: live.metrics.get("loss") and read_run("runs/a").findings)
        val = writer(tracker, "val")
        log(val, [0], loss=7)
        tracker.log_text(val.key("note"), "second")
        tracker.log_params({val.key("lr"): 2})
        log(train, [4], loss=2.5)
    run = the_run()
    assert metrics(run).keys() == {"train/loss", "val/loss"}
    assert (run.summary["train/loss.best"], run.summary["train/note"]) == (1, 5)
    assert run.params == {"train/lr": 1, "val/lr": 2}
    assert [*run.tables, *run.images.keys() - {"findings/ranks"}, *run.histograms] == ["train/note"] * 2 + [
        "train/loss"
    ]
    assert (run.texts["train/note"], run.texts["val/note"]) == ("first", "second")
    (finding,) = run.findings
    assert (finding.key, finding.text[:32]) == ("train/loss", "'train/loss' is NaN at step 2\n  ")

    with make_tracker(late, run_id="a"):
        pass
    assert "loss" not in late.metrics
    for backend in (live, late):
        assert [p.step for p in delivered(backend, Point) if p.key == "train/loss"] == [0, 1, 2, 3, 4]
        assert [p.value for p in delivered(backend, Point) if p.key == "val/loss"] == [7]
        assert [each.key for each in delivered(backend, Rows | Distribution)].count("train/note") == 1
        assert "train/loss" in [each.key for each in delivered(backend, Distribution)]
        assert {"train/note", "val/note"} <= {text.name for text in delivered(backend, Text)}
        assert {"train/lr", "val/lr"} <= {name for each in delivered(backend, Params) for name in each.values}
        assert any(each.summary.get("train/loss.best") == 1 for each in delivered(backend, Annotation))


@pytest.mark.parametrize(
    ("first", "second", "are_one"),
    [
        ("tb/0", "tb/13", True),
        ("tb", "tb/rank_1", True),
        ("logs/exp1_gpu0", "logs/exp1_gpu1", True),
        ("runs/Dec31_23-59-58_alder", "runs/Jan01_00-00-01_birch.example.org", True),
        ("runs/Dec31_23-59-58_alderlr", "runs/Jan01_00-00-01_birch.example.orglr", True),
        ("lightning_logs/version_9", "lightning_logs/version_10", True),
        ("out/2026-12-31/23-59-58/tb", "out/2027-01-01/00-00-01/tb", True),
        ("wandb/run-20261231_235958-abcdefgh/files", "wandb/run-20270101_000001-z1y2x3w4/files", True),
        ("tmp/tmpab_xk3qq/tb", "tmp/tmp0z9y8x7w/tb", True),
        ("train", "val", False),
        ("train/0", "val/0", False),
        ("runs/Dec31_23-59-58_alder_train", "runs/Dec31_23-59-58_birch_val", False),
        ("gpt2large", "gpt2small", False),
    ],
)
def test_folders_that_differ_only_by_rank_time_host_or_version_have_one_shape(first, second, are_one):
    shapes = (
        source_model.folder_shape(first, "alder"),
        source_model.folder_shape(second, "birch.example.org"),
    )
    assert (shapes[0].text == shapes[1].text) == are_one


@pytest.mark.slow
def test_a_writer_continues_the_one_of_an_earlier_attempt_and_rewinds_alone():
    host = socket.gethostname()
    with make_tracker(run_id="a") as tracker:
        log(wandb(tracker, syncs=True), range(6), lr=1)
        tracker.log_metrics({"own": 1}, 5)
        first = writer(tracker, f"logs/Dec31_23-59-58_{host}")
        log(first, range(6), loss=1)
        for source in (first, wandb(tracker, syncs=True)):
            tracker.log_table(source.key(type(source).__name__), [{"x": 1}], 5)
            tracker.log_image(source.key(type(source).__name__), np.zeros((2, 2)), 5)
        for fold in (0, 1):
            log(writer(tracker, f"fold_{fold}"), [5], acc=fold)
    backend = MemoryBackend()
    with make_tracker(run_id="a") as tracker:
        second = writer(tracker, f"logs/Jan01_00-00-01_{host}")
        second.rewind(2)
        log(second, [3], loss=2)
        for fold in (2, 1):
            log(writer(tracker, f"fold_{fold}"), [6], acc=fold)
    with make_tracker(backend, run_id="a"):
        pass
    with make_tracker(run_id="b", fork="a@6"):
        pass
    expected = {"loss": [0, 1, 2, 3], "lr": [0, 1, 2, 3, 4, 5], "own": [5]}
    expected |= {"fold_0/acc": [5], "fold_1/acc": [5, 6], "fold_2/acc": [6]}
    for run in list_runs():
        assert {key: run.series(key).steps.tolist() for key in metrics(run)} == expected
        assert [*run.tables] == [*run.images] == ["WandbSource"]
    assert {key: [step for step, _ in backend.metrics[key]] for key in expected} == expected
    saved = Replay(Path("runs/a")).advance().with_stored_keys().contents  # The index saves this form.
    assert msgspec.json.decode(msgspec.json.encode(saved), type=type(saved)).attempts == saved.attempts
    assert {source.folder for source in saved.sources.values()} >= {"fold_0", f"logs/Dec31_23-59-58_{host}"}


def _log_twice(rank):
    with make_tracker(run_id="a", mode="offline") as tracker:
        tensorboard = writer(tracker, f"tb/{rank}")
        for value, steps in ((9, range(5)), (1, [2, 3])):
            if value == 1:
                if rank == 0:
                    time.sleep(0.05)  # By then, rank 1 has logged its new values.
                tracker.log_image(tensorboard.key("image"), np.zeros((2, 2)), 5)
                tracker.log_table(tensorboard.key("table"), [{"value": 9}], 5)
                tensorboard.rewind(1)
            for step in steps:
                log(tensorboard, [step], loss=value)
                tracker.log_metrics({"own": value})
                tracker.log_histogram(tensorboard.key("weights"), [value], step)
                tracker.log_image(tensorboard.key("image"), np.zeros((2, 2)), step)
            dist.barrier()


@pytest.mark.slow
def test_a_writer_rewinds_within_an_attempt(ranks):
    ranks(_log_twice)
    backend = MemoryBackend()
    with make_tracker(backend, run_id="a"):
        pass
    with make_tracker(run_id="b", fork="a@6"):
        pass
    for run in list_runs():
        assert (run.series("loss").values.tolist(), run.summary["loss"]) == ([9, 9, 1, 1], 1)
        assert len(run.series("own").steps) == 7 and not run.tables
        assert [(step, found.sum) for step, found in run.histograms["weights"]] == [
            (0, 18),
            (1, 18),
            (2, 2),
            (3, 2),
        ]
        assert [step for step, _ in run.images["image"]] == [0, 1, 2, 3]
    assert (backend.metrics["loss"], backend.summary["loss.last"]) == ([(0, 9), (1, 9), (2, 1), (3, 1)], 1)


def test_a_writer_is_known_in_every_run_that_it_logs_to():
    with make_tracker(defer=True) as tracker:
        writers = writer(tracker, "train"), writer(tracker, "val")
        for name in "ab":
            tracker.start_run(run_id=name)
            for each in writers:
                log(each, [0], loss=1)
    assert [metrics(run).keys() for run in list_runs()] == [{"train/loss", "val/loss"}] * 2


def test_the_params_are_the_config_as_it_is_now_and_come_back_in_its_shape():
    final = {
        "opt": {"name": "adam"},
        "a.b": 1,
        "a": {"b": 2.0, "empty": {}, "text": "{}"},
        "layers": [{"width": 3}, [4, 5], 6],
        "sizes": [[1], []],
        "clip": math.inf,
        "flag": True,
    }
    with make_tracker(run_id="a", params={"shared": 1}) as tracker:
        source = wandb(tracker)
        source.set_config({"opt": {"name": "sgd", "momentum": 0.9}, "shared": 1, "flag": 1})
        for _ in range(3):
            source.set_config(final)
        source.keep({"nested": {"val": [math.inf]}, "api_key": "0123456789abcdef0123"})
    params = the_run().params
    assert (params["opt.name"], params["shared"], params["flag"] is True) == ("adam", 1, True)
    assert "opt.momentum" not in params
    assert Path("runs/a/journal.jsonl").read_text().count('"kind":"config"') == 2
    earlier = read_earlier(Path("runs/a"))
    assert (earlier.config, earlier.kept) == (final, {"nested": {"val": [math.inf]}, "api_key": "***"})
    backend = MemoryBackend()
    with make_tracker(backend, run_id="a") as tracker:
        wandb(tracker).set_config({"opt": {"name": "adam"}})
    assert the_run().params == backend.params == {"opt.name": "adam", "shared": 1}


def test_a_config_that_is_filled_after_init_keeps_its_params_in_a_continued_run():
    with make_tracker(run_id="a") as tracker:
        wandb(tracker).set_config({"lr": 0.1, "old": 1})
    with make_tracker(run_id="a") as tracker:
        source = wandb(tracker)
        source.set_config({})
        source.set_config({"lr": 0.1})
        source.log_row({"loss": 1}, 0, has_automatic_step=True)
        tracker.flush()
        until(lambda: the_run().params == {"lr": 0.1})
    entries = map(json.loads, Path("runs/a/journal.jsonl").read_text().splitlines())
    assert [entry["dropped"] for entry in entries if entry.get("dropped")] == [["old"]]


def test_a_wandb_script_gets_back_only_its_own_keys():
    with make_tracker(run_id="a", params={"own": 1}) as tracker:
        source = wandb(tracker, beside=True)
        source.set_config({})
        for step, loss in enumerate([5, 3, 4, 1, 9]):
            source.log_row(
                {"loss": loss, "time/fps": step, **({"val": 1} if step == 4 else {})},
                step,
                has_automatic_step=True,
            )
        with pytest.raises(TrackerError, match="'bad'"):
            source.log_row({"bad": "text", "good": 1}, 5, has_automatic_step=True)
        tracker.log_table(source.key("table"), [{"x": 1}], 6)
        tracker.log_image(source.key("image"), np.zeros((2, 2)), 7)
        tracker.annotate(summary={source.key("score"): 1, "own": 2})
        tracker.log_metrics({"loss": 0}, 100)
        log(writer(tracker, "tb"), [200], loss=0)
        assert tracker.all_reduce() == {"loss": 0}
    now = read_earlier(Path("runs/a"))
    then = read_earlier(Path("runs/a"), 2)
    assert (now.next_step, now.config, now.annotated) == (8, {}, {"score": 1})
    assert now.last == {"loss": 9, "time/fps": 4, "val": 1, "good": 1}
    assert (then.next_step, then.last) == (3, {"loss": 4, "time/fps": 2})
    assert (then.lowest, then.highest) == ({"loss": 3, "time/fps": 0}, {"loss": 5, "time/fps": 2})
    with make_tracker(run_id="a") as tracker:
        wandb(tracker).rewind(3)
    assert read_earlier(Path("runs/a")).next_step == 4
    assert the_run().summary["loss"] == 0


def test_an_open_row_counts_until_the_finished_one_replaces_it():
    with make_tracker(run_id="a") as tracker:
        source = wandb(tracker)
        source.hold_row({"loss": 5}, 3)
        tracker.flush()
        until(lambda: metrics(the_run()) == {"loss": [(3, 5)]})
        source.hold_row({"loss": 6}, 3)
        source.log_row({"loss": 7}, 3, has_automatic_step=False)
    assert metrics(the_run()) == {"loss": [(3, 7)]}


@pytest.mark.slow
def test_the_users_keys_under_time_and_system_are_like_any_other():
    with make_tracker(run_id="a", system_metrics=True) as tracker:
        tracker.define_metric("time/*", best="min")
        for step in range(10):
            with tracker.phase("data"), tracker.phase("step"):
                tracker.log_metrics({"time/data": 50 - step, "system/nodes": -1}, step)
            tracker.log_metrics({"time/auto": 1})
        until(lambda: "system/cpu_percent" in the_run().summary)
        assert tracker.all_reduce() == {"time/data": 45.5, "system/nodes": -1, "time/auto": 1}
    backend = MemoryBackend()
    with make_tracker(run_id="a") as tracker:
        tracker.rewind(4)
        with tracker.phase("data"):
            tracker.log_metrics({"time/auto": 2})
    with make_tracker(backend, run_id="a"):
        pass
    with make_tracker(run_id="b", fork="a@2"):
        pass
    run, fork = list_runs()
    counts = {"time/data": 5, "system/nodes": 5, "time/auto": 6, "time/ranktrack/data": 11, "time/step": 10}
    for key, count in counts.items():
        assert (
            run.series(key).steps.tolist() == [step for step, _ in backend.metrics[key]] == list(range(count))
        )
    assert (run.summary["time/data.best"], run.summary["system/ranktrack/nodes"]) == (46, 1)
    assert backend.summary["time/data.best"] == 46
    assert fork.metrics["time/data"] == [(0, 50), (1, 49), (2, 48)]
    assert [found["last_step"] for found in search_runs() if found["id"] == "a"] == [5]
    shown = CliRunner().invoke(ranktrack, ["show", "a"]).output
    assert "system/nodes" in shown and "system/cpu_percent" not in shown


def test_sources_continue_the_keys_of_a_folder_from_before_there_were_any():
    with make_tracker(run_id="a", params={"opt": {"lr": 1}}) as tracker:
        for step in range(4):
            tracker.log_metrics({"loss": 1, "tensorboard/loss": 2}, step)
            with tracker.phase("fps"):  # Format 2 stored the user's own "time/fps" in the same way.
                pass
    set_format("runs/a", 2)
    earlier = read_earlier(Path("runs/a"))
    assert (earlier.next_step, earlier.last, earlier.config) == (4, {"loss": 1}, {"opt": {"lr": 1}})
    for step in (4, 5):
        with make_tracker(run_id="a") as tracker:
            wandb(tracker).log_row({"loss": 1}, step, has_automatic_step=True)
            tensorboard = writer(tracker, "tb")
            tensorboard.rewind(step - 3)
            log(tensorboard, [step - 2], loss=2)
            tracker.log_metrics({"time/fps": 3})
    run = the_run()
    assert metrics(run).keys() == {"loss", "tensorboard/loss"}
    steps = [run.series(key).steps.tolist() for key in ("loss", "tensorboard/loss", "time/fps")]
    assert steps == [list(range(6)), list(range(4)), list(range(6))]
    assert read_earlier(Path("runs/a")).next_step == 6


def set_format(folder, number):

    path = Path(folder, JOURNAL)
    start, _, end = next(lines.read(Path(folder)))
    path.write_bytes(lines.encode(replace(start, format=number)) + path.read_bytes()[end:])


def _log_everything(rank):
    with make_tracker(run_id="a") as tracker:
        tensorboard = writer(tracker, f"tb/{rank}")
        run = wandb(tracker) if rank else None
        if run:
            run.set_config({"kept": 1, "gone": 1})
        if rank == 1:
            run.set_config({"kept": 1})
        dist.barrier()
        for step in range(30):
            log(tensorboard, [step], loss=step + rank)
            if run:
                own_step = step + (step // 10 if rank == 1 else 0)
                tracker.log_histogram(run.histogram_key("weights", has_automatic_step=True), [step], own_step)
                run.log_row({"loss": step + rank}, own_step, has_automatic_step=True)
            if rank == 1 and step % 10 == 9:
                run.log_row({"val": step}, step + step // 10 + 1, has_automatic_step=True)
            dist.barrier()


@pytest.mark.slow
def test_ranks_average_one_source_at_one_iteration(ranks):
    ranks(_log_everything, 3)
    run = the_run()
    assert run.metrics["tensorboard/loss"] == [(step, step + 1) for step in range(30)]
    assert [value for _, value in run.metrics["loss"]] == [step + 1.5 for step in range(30)]
    assert run.metrics["val"] == [(10, 9), (21, 19), (32, 29)]
    assert [(found.count, found.sum) for _, found in run.histograms["weights"]] == [
        (2, 2 * step) for step in range(30)
    ]
    assert run.params == {"kept": 1}
