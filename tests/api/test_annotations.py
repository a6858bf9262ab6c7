"""Definitions, best values, annotations, groups, notes and URLs."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ranktrack import Annotation, MetricDefinition, Reference, TrackerError, make_tracker
from ranktrack._coordinator.mergers import Deduplicator
from ranktrack._coordinator.writer import summary_values
from ranktrack._coordinator.writer.keys import RunKeys
from ranktrack._coordinator.writer.summary_values import BestValues
from ranktrack._model.blocks import Block
from ranktrack._model.entries import DefinitionEntry
from ranktrack._model.names import best_of
from tests.support.collector import Collector
from tests.support.jobs import until
from tests.support.runs import the_run


def summary_on(backend):
    return {name: value for record in backend.of(Annotation) for name, value in record.summary.items()}


def block(keys, steps, values, visit=0):
    return Block(
        0, 0, visit, keys, np.array(steps, float), np.zeros(len(steps)), np.array(values, float), True
    )


@given(st.lists(st.tuples(st.sampled_from(["a", "b", "ab", "ba"]), st.lists(st.floats(), min_size=1))))
def test_best_values_are_those_of_all_points(calls):
    best = BestValues(RunKeys(pytest.fail))
    points = {"a": {}, "b": {}}
    found = {}
    step = 0
    best.define(DefinitionEntry("*", None, "min", 0))
    best.define(DefinitionEntry("b", None, "max", 0))
    for keys, values in calls:
        steps = range(step, step + len(values))
        step = step + len(values)
        best.add(block(tuple(keys), steps, [[value] * len(keys) for value in values]))
        for key in keys:
            points[key] |= {s: value for s, value in zip(steps, values, strict=True) if not math.isnan(value)}
        found |= best.take_changes()
    expected = {key: pick(points[key].values()) for key, pick in (("a", min), ("b", max)) if points[key]}
    assert {key: value for key, (_, value) in found.items()} == expected
    assert all(points[key][step] == value for key, (step, value) in found.items())


def test_a_best_point_that_a_late_rank_corrects_gives_way_but_a_second_visit_does_not_replace_it():
    best = BestValues(RunKeys(pytest.fail))
    best.define(DefinitionEntry("acc", None, "max", 0))
    best.add(block(("acc",), [0, 1], [[0.8], [0.9]]))
    best.add(block(("acc",), [1], [[0.1]], visit=1))
    assert best.take_changes() == {"acc": (1, 0.9)}
    best.add(block(("acc",), [1], [[0.7]]))
    assert (best.take_changes(), best.take_changes()) == ({"acc": (0, 0.8)}, {})


@pytest.mark.slow
def test_best_values_are_right_for_a_late_definition_after_a_resume_and_at_the_end(monkeypatch):
    monkeypatch.setattr(summary_values, "BEST_EVERY", 3600)
    backend = Collector()
    with make_tracker(backend, run_id="r") as tracker:
        for value in (3, math.nan, 1, 2):
            tracker.log_metrics({"val/loss": value, "acc": value, "nan": math.nan})
        tracker.flush()
        tracker.define_metric("val/*", best="min")
        tracker.define_metric("nan", best="min")
        until(lambda: summary_on(backend) == {"val/loss.best": 1})
        for value in range(0, -20, -1):
            tracker.log_metrics({"val/loss": value})
            tracker.flush()
    assert [record.summary for record in backend.of(Annotation)] == [{"val/loss.best": n} for n in (1, -19)]
    backend.records.clear()
    with make_tracker(backend, run_id="r") as tracker:
        until(lambda: summary_on(backend) == {"val/loss.best": -19})
        tracker.define_metric("acc", best="max")
        tracker.log_metrics({"val/loss": 5, "acc": 0})
    best = {"val/loss.best": -19, "acc.best": 3}
    assert summary_on(backend) == best
    assert {name: value for name, value in the_run().summary.items() if name != "nan"} == best | {
        "val/loss": 5,
        "acc": 0,
    }


@given(
    st.lists(st.tuples(st.sampled_from(["*", "val/*", "val/acc", "loss"]), st.sampled_from(["min", "max"]))),
    st.randoms(),
)
def test_the_latest_definition_wins_however_the_ranks_interleave(calls, random):
    made = [[DefinitionEntry(pattern, None, best, 0, rank) for pattern, best in calls] for rank in range(3)]
    senders = [0, 1, 2] * len(calls)
    queues = list(map(iter, made))
    deduplicator = Deduplicator(())
    random.shuffle(senders)
    arrived = [next(queues[rank]) for rank in senders]
    kept = list(filter(deduplicator.is_new_definition, arrived))
    assert len(kept) <= len(calls)
    for key in ("val/acc", "val/loss", "loss"):
        assert best_of(key, kept) == best_of(key, made[0])


def test_definitions_that_a_loop_repeats_count_once():
    entries = [DefinitionEntry("val/loss", None, "min", 0), DefinitionEntry("val/acc*", None, "max", 0)]
    assert list(filter(Deduplicator(()).is_new_definition, entries * 3)) == entries


def test_secrets_are_masked_in_labels_summaries_and_references():
    secret = "hunter2 hunter2"
    with make_tracker(
        params={"password": secret}, name=f"a {secret}", group=secret, tags=[secret]
    ) as tracker:
        tracker.annotate(tags=[f"b {secret}"], summary={"cmd": ["--password", "other"]})
        tracker.log_artifact(f"/data/{secret}/local", copy=False)
        tracker.log_artifact("s3://AKIAabc:wJalr/K7MDENG/bPxRfiCY@bucket/remote", copy=False)
    run = the_run()
    assert (run.name, run.group, run.tags) == ("a ***", "***", ("***", "b ***"))
    assert run.summary == {"cmd": ["--password", "***"]}
    assert run.references == {"local": "file:///data/***/local", "remote": "s3://AKIAabc:***@bucket/remote"}


def test_annotations_reach_the_run_and_the_backends_and_outlast_a_resume(monkeypatch):
    monkeypatch.setenv("RANKTRACK_GROUP", "seeds")
    monkeypatch.setenv("RANKTRACK_NOTES", "api_key='abcdefgh'")
    values = {"test": {"acc": torch.tensor(0.5)}, "loss": math.inf, "loss.best": 7, "password": "x"}
    backend = Collector()
    with make_tracker(backend, run_id="r", tags="a") as tracker:
        assert until(lambda: tracker.urls) == {"collector": Collector.url}
        assert (backend.info.group, backend.info.notes) == ("seeds", "api_key='***'")
        tracker.annotate(tags=["b", "a"], notes="diverged", summary=values)
        tracker.annotate(tags="c")
        tracker.define_metric("loss", best="min")
        tracker.log_metrics({"loss": 1})
    assert tracker.urls == {"collector": Collector.url}
    assert [(r.tags, r.notes) for r in backend.of(Annotation)] == [(("b",), "diverged"), (("c",), None)]
    expected = {"test/acc": 0.5, "loss": math.inf, "loss.best": 7, "password": "***"}
    monkeypatch.delenv("RANKTRACK_GROUP")
    monkeypatch.delenv("RANKTRACK_NOTES")
    for _ in range(2):
        Path("runs/r/run.json").unlink()
        assert (the_run().tags, the_run().group, the_run().notes) == (("a", "b", "c"), "seeds", "diverged")
        make_tracker(backend, run_id="r").finish()
        assert (the_run().tags, the_run().group, the_run().notes) == (("a", "b", "c"), "seeds", "diverged")
        assert the_run().summary == summary_on(backend) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda tracker: tracker.define_metric("a", best="lowest"),
        lambda tracker: tracker.define_metric("a", x=3),
        lambda tracker: tracker.annotate(notes=3),
        lambda tracker: tracker.annotate(summary=[1]),
        lambda tracker: tracker.annotate(summary={"a": object()}),
    ],
)
def test_bad_input_raises_also_in_disabled_mode(call):
    with pytest.raises(TrackerError):
        call(make_tracker("disabled"))


def log_everything(tracker):
    Path("a.gif").write_bytes(b"GIF")
    tracker.log_table("t", [{"a": 1}])
    tracker.log_histogram("h", [1])
    tracker.log_image("i", np.zeros((2, 1, 2, 2)), caption=["a", "b"], any_rank=True)
    tracker.log_media("m", "a.gif", any_rank=True)
    tracker.log_artifact("s3://bucket/a", copy=False)
    tracker.define_metric("*", best="min")
    tracker.annotate(tags="a", notes="b", summary={"c": 1})


def test_offline_keeps_all_and_a_disabled_copied_or_finished_tracker_keeps_nothing():
    def kept(run):
        return [run.tables, run.histograms, run.images, run.media, run.references, run.summary, run.notes]

    with make_tracker() as tracker:
        for other in (make_tracker("disabled"), copy.copy(tracker)):
            log_everything(other)
            assert other.urls == {}
    log_everything(tracker)
    assert not any(kept(the_run()))
    with make_tracker(mode="offline", dir="offline") as tracker:
        log_everything(tracker)
    assert all(kept(the_run("offline")))


@pytest.mark.slow
def test_what_all_ranks_annotate_counts_once_and_the_lowest_rank_wins(ranks):
    def work(rank):
        backend = Collector()
        with make_tracker(backend) as tracker:
            for _ in range(2):
                tracker.define_metric("val/*", x="epoch")
            tracker.annotate(tags=["all", f"rank{rank}"], notes=f"of {rank}", summary={"rank": rank})
            tracker.log_artifact("s3://bucket/all", copy=False)
            tracker.log_params({"plain": rank})
            if rank:
                tracker.define_metric("val/loss", best="min")
                tracker.log_params({"own": rank}, any_rank=True)
                tracker.log_text("own", "text", any_rank=True)
                tracker.log_text("plain", "text")
            tracker.log_metrics({"val/loss": rank})
        backend.info = None  # It cannot be pickled.
        return backend, tracker.urls

    (backend, urls), (_, no_urls) = ranks(work)
    run = the_run()
    assert [(r.pattern, r.x, r.best) for r in backend.of(MetricDefinition)] == [
        ("val/*", "epoch", None),
        ("val/loss", None, "min"),
    ]
    assert (sorted(run.tags), run.notes) == (["all", "rank0", "rank1"], "of 0")
    assert (
        summary_on(backend) | {"val/loss": 0.5}
        == run.summary
        == {"val/loss": 0.5, "val/loss.best": 0.5, "rank": 0}
    )
    assert (run.params, run.texts, len(backend.of(Reference))) == ({"plain": 0, "own": 1}, {"own": "text"}, 1)
    assert (urls, no_urls) == ({"collector": Collector.url}, {})
