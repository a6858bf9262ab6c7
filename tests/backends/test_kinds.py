"""Tables, histograms, media, summaries and findings, beyond what the contract covers."""

import json
import math
from dataclasses import replace

import PIL.Image
import pytest

from ranktrack import (
    Annotation,
    Distribution,
    Finding,
    Histogram,
    Image,
    Media,
    MetricDefinition,
    Notice,
    Point,
    Reference,
    Rows,
    make_tracker,
)
from ranktrack._model.backend import Incompatible, KindRefused
from ranktrack.backends import _tables
from ranktrack.backends.wandb import _media
from tests.backends.places import LOCAL, NOW, ONLINE, at
from tests.support.jobs import until

pytestmark = pytest.mark.slow


def rows(offset, count=2, key="t", **cells):
    found = [{"step": offset, "rank": 0, "n": n, **cells} for n in range(offset, offset + count)]
    return Rows(key=key, rows=found, offset=offset, time=NOW + offset)


def numbers(run):
    return [int(row["n"]) for row in run.tables["t"]]


def best(value, time):
    return Annotation(tags=(), notes=None, summary={"acc.best": value}, time=time)


@at(*LOCAL, *ONLINE)
def test_awkward_names_and_values_of_each_kind_arrive(place, tmp_path):
    keys = ["../../up", "é@1*", "step", "system/x", "k" * 1023 + "1", "k" * 1023 + "2"]
    PIL.Image.new("L", (2, 2)).save(png := tmp_path / "black.png")
    (page := tmp_path / "page.HTM").write_bytes(b"\xff<script>")
    (film := tmp_path / "film.mkv").write_bytes(b"film")
    edges = (-1e30, 0.0, *(1.01**n * 1e-20 for n in range(3000)))
    wide = Histogram(count=3001, sum=1.0, min=edges[0], max=edges[-1], edges=edges, counts=(1,) * 3001)
    flat = Histogram(count=5, sum=0.0, min=0.0, max=0.0, edges=(0.0, 0.0), counts=(5,), nans=2)
    records = [rows(0, key=key, cell=math.inf) for key in keys[:: 3 if place.server else 1]]
    tables = len(records)
    for key in keys:
        records += [
            Distribution(key=key, step=1, histogram=wide, time=NOW),
            Media(key=key, step=-1, path=page, kind="html", caption="<i>", time=NOW),
            MetricDefinition(pattern=key, x=key, best=None, time=NOW),
        ]
    odd = {key: [math.nan, False, True, 2**70, [1, "a"], ""][n] for n, key in enumerate(keys)}
    records += [
        Distribution(key="flat", step=1, histogram=flat, time=NOW),
        Media(key="film", step=0, path=film, kind="video", time=NOW),
        Image(key="pair", step=0, path=png, time=NOW),
        Image(key="pair", step=0, path=png, time=NOW, index=1, caption="only the second"),
        Reference(name="a b/c#d.pt", uri="store://bucket/a b", time=NOW),
        Annotation(
            tags=("t" * 300, "mlflow.user"), notes="", summary={f"{k}!": x for k, x in odd.items()}, time=NOW
        ),
    ]
    place.deliver(*([record] for record in records), group="g" * 300)
    run = place.run
    assert [[row["cell"] for row in table] for table in run.tables.values()] == [["inf"] * 2] * tables
    assert sorted(by_step[1].count for by_step in run.histograms.values()) == [5] + [3001] * len(keys)
    assert run.metrics == {"flat/histogram.nonfinite": [(1, 2)]}
    files = [content for series in run.media.values() for _, content in series] + [*run.artifacts.values()]
    assert sum(b"<script>" in content for content in files) == len(keys) and b"film" in files
    assert b"<i>" not in b"".join(files) and "<i>" not in run.html and "<script>" not in run.html
    assert run.html.count("<iframe") == len(keys) * (place.name == "comet")
    assert (len(run.images["pair"]), run.captions["pair"]) == (2, [(0, "only the second")])
    assert list(run.references.values()) == ["store://bucket/a b"]
    assert len(run.tags) == 2 and run.group.startswith("ggg")
    assert len(run.summary) == len(keys)
    assert not list(tmp_path.parent.glob("up*"))


@at("tensorboard", *ONLINE)
def test_after_a_crash_rows_and_alerts_are_stored_once_and_the_last_best_value_shows(place, monkeypatch):
    monkeypatch.setattr(_tables, "PART_ROWS", 3)
    stall = Finding(kind="stall", ranks=(1,), text="<!channel> hangs", time=NOW)
    found = Notice(id="1", finding=stall, alerts=True, time=NOW)
    repeated = [rows(0)], [rows(2)], [best(0.9, NOW)], [best(0.5, NOW)], [found]
    place.deliver(*repeated, status="running")
    run = place.run
    assert (run.summary, run.finding_tags) == ({"acc.best": 0.5}, ["finding:stall"])

    resolved = replace(found, finding=replace(stall, resolved=True), alerts=False)
    slow_clock = best(0.25, NOW - 60)
    place.deliver(*repeated, [rows(4)], [slow_clock], [resolved], tags=("again",))
    run = place.run
    assert (numbers(run), [size for _, size in run.parts["t"]]) == (list(range(6)), [3, 1, 2])
    assert (run.summary, run.tags, run.finding_tags) == ({"acc.best": 0.25}, ["again"], [])
    assert run.findings == {stall.text: True}
    if place.name == "wandb":
        assert {name for name, _ in run.parts["t"]} == {"t"}
        assert run.alerts == ["&lt;!channel&gt; hangs"]


@at("comet-offline", "comet-online", "wandb-offline", "wandb-online")
def test_a_resolved_pause_leaves_no_alarm_also_on_a_run_without_other_tags(place):
    pause = Finding(kind="stall", ranks=(0,), text="no step", time=NOW)
    found = Notice(id="1", finding=pause, alerts=False, time=NOW)
    backend = place.open()
    backend.write([found])
    if place.server:
        until(lambda: place.run.finding_tags == ["finding:stall"])
    backend.write([replace(found, finding=replace(pause, resolved=True, text="over"))])
    backend.close("finished")
    run = place.run
    assert (run.finding_tags, run.alerts, run.findings) == ([], [], {"over": True})


@at("comet-online", "mlflow-online", "wandb-offline")
def test_rows_that_wait_are_not_confirmed_and_each_is_sent_once(place, monkeypatch):
    backend = place.open()
    backend.write([rows(0)])
    backend.write([rows(2)])
    assert backend.flush() is False
    monkeypatch.setattr(_tables, "LONGEST_WAIT", 0)
    for offset in (4, 6):
        backend.write([rows(offset)])
        until(lambda: backend.flush() or place.name == "wandb")  # wandb 0.28 writes its file in blocks
    backend.close("finished")
    assert [size for _, size in place.run.parts["t"]] == [6, 2]


@at("wandb-offline")
def test_a_wandb_table_goes_on_in_another_for_a_new_column_or_at_a_limit(place, monkeypatch):
    monkeypatch.setattr(_media, "MOST_INCREMENTS", 2)
    monkeypatch.setattr(_media, "MOST_ROWS", 10)
    monkeypatch.setattr(_tables, "LONGEST_WAIT", 0)
    backend = place.open()
    for record in (rows(0), rows(2), rows(4), rows(6, new=1), rows(8), rows(10, 8), rows(18, 3)):
        backend.write([record])
        backend.flush()
    backend.close("finished")
    firsts = [name.removeprefix("t-from-row-") for name, _ in place.run.parts["t"]]
    assert (firsts, numbers(place.run)) == (["t", "t", "4", "6", "6", "10", "18"], list(range(21)))


@at("wandb-offline")
def test_wandb_gets_a_batch_as_lists_that_it_does_not_cut(place, tmp_path):
    PIL.Image.new("L", (2, 2)).save(png := tmp_path / "black.png")
    place.deliver(
        *([Image(key="a", step=0, path=png, time=NOW, index=n, caption=f"{n}")] for n in range(110))
    )
    assert place.run.captions == {"a": [(0, str(n)) for n in range(110)]}
    assert len({file.name.split("_")[1] for file in tmp_path.rglob("media/images/*")}) == 2


@at("wandb-offline", "wandb-online")
def test_wandbs_axes_follow_shell_patterns_and_outlast_the_uploader(place):
    def point(key, step, value, later=0):
        return Point(key=key, step=step, value=value, time=NOW + step + later)

    definitions = [[MetricDefinition(pattern=p, x=x, best=None, time=NOW)] for p, x in [("*/l?ss", "tokens")]]
    first = [point("train/loss", 1, 2.0), point("tokens", 1, 64.0, later=0.5), point("lr", 1, 0.1)]
    place.deliver([point("early/loss", 0, 1.0)], *definitions, first, status="running")
    assert place.run.axes == {"early/loss": "tokens", "train/loss": "tokens"}
    place.deliver([point("tokens", 2, 128.0)], [point("val/loss", 3, 1.0)])
    run = place.run
    assert run.axes["val/loss"] == "tokens"
    assert run.metrics["tokens"] == [(1, 64), (1, 64), (2, 128), (3, 128)]


@at("wandb-online")
def test_wandb_keeps_other_records_apart_from_the_metric_whose_key_they_have(place):
    flat = Histogram(count=5, sum=0.0, min=0.0, max=0.0, edges=(0.0, 0.0), counts=(5,))
    histogram = Distribution(key="t", step=0, histogram=flat, time=NOW)
    place.deliver([Point(key="t", step=0, value=1.0, time=NOW)], [histogram])
    place.deliver([rows(0)])
    run = place.run
    assert [*run.metrics, *run.histograms, *run.tables] == ["t", "t (histogram)", "t (table)"]


@at("wandb-offline")
def test_wandb_gives_an_axis_to_a_key_with_brackets(place):
    definition = MetricDefinition(pattern="recall[cat]", x="epoch", best=None, time=NOW)
    place.deliver([definition], [Point(key=k, step=0, value=1.0, time=NOW) for k in ("recall[cat]", "epoch")])
    assert list(place.run.axes.values()) == ["epoch"]


@at("mlflow-online")
def test_mlflow_loads_a_part_as_its_own_table_and_rows_that_its_store_refuses_are_not_confirmed(place):
    backend = place.open(project=place.id)
    place.server.fail = lambda request: 403 if request.method == "PUT" else None
    with pytest.raises(KindRefused):
        backend.write([rows(0)])
    refuse, place.server.fail = place.server.fail, lambda request: None
    backend.write([rows(0)])
    place.server.fail = refuse
    with pytest.raises(Incompatible, match="last rows"):
        backend.close("finished")
    assert place.run.status == "finished"
    place.server.fail = lambda request: None
    backend.close("finished")
    run = backend.client.get_run(backend.run_id)
    (listed,) = json.loads(run.data.tags["mlflow.loggedArtifacts"])
    assert backend.client.load_table(run.info.experiment_id, listed["path"])["n"].tolist() == [0, 1]


@at("mlflow-online")
def test_the_sdks_object_can_be_waited_for(place):
    backend = place.make()
    with make_tracker(backend):
        backend.wait_until_open()
        backend.client.set_tag(backend.run_id, "by hand", "")
    assert place.run.tags == ["by hand"]


@at("comet-online", "mlflow-online", "tensorboard", "wandb-offline")
def test_a_declared_axis_is_the_step_where_there_are_no_axes_and_mlflow_ends_with_the_last_value(place):
    backend = place.make()
    with make_tracker(backend) as tracker:
        tracker.define_metric("train/*", x="global_step")
        tracker.define_metric("by_epoch", x="epoch")
        for row, step in enumerate([10, 20, 30, 20]):  # It goes back to a checkpoint.
            values = {"train/loss": 4 - row, "by_epoch": 4 - row, "global_step": step, "epoch": min(row, 1)}
            tracker.log_metrics(values, row)
    metrics = place.run.metrics
    if place.name == "wandb":
        assert metrics["train/loss"] == [(0, 4), (1, 3), (2, 2), (3, 1)]
        return
    assert metrics["by_epoch"] == [(0, 4), (1, 3), (1, 2), (1, 1)]
    repeated = [(30, 1)] if place.name == "mlflow" else []
    assert sorted(metrics["train/loss"]) == sorted([(10, 4), (20, 3), (30, 2), (20, 1), *repeated])
    if place.name == "mlflow":
        shown = backend.client.get_run(backend.run_id).data.metrics
        assert (shown["train/loss"], shown["by_epoch"]) == (1, 1)
