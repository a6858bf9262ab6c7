"""What a server rejects holds up nothing else, and what would exceed its limits goes another way."""

from dataclasses import replace
from pathlib import Path

import PIL.Image
import pytest

from ranktrack import Image, Media, Rows, Text, make_tracker, read_run
from ranktrack._delivery import destination
from ranktrack.backends.comet import _assets
from ranktrack.backends.mlflow import MlflowBackend
from tests.backends.places import NOW, at
from tests.delivery.syncing import sync_to
from tests.support.readback import read_mlflow
from tests.support.servers import postgresql

pytestmark = pytest.mark.slow


def sync(name, make):
    return sync_to(make, name)


def test_nul_characters_in_any_text_reach_mlflow_on_postgresql(monkeypatch):
    nul = "a\0b"
    with make_tracker(run_id="r", project=nul, name=nul, group=nul, notes=nul, tags=[nul]) as tracker:
        tracker.log_params({"text": nul, nul: [nul]})
        tracker.log_params({"text": nul + "c"})
        tracker.define_metric(nul, x=nul + "x")
        tracker.annotate(tags=[nul + "c"], notes=nul, summary={"verdict": nul, nul: 1})
        tracker.log_text("notes", nul)
        tracker.log_table("rows", {nul: [nul]})
        for step in range(3):
            tracker.log_metrics({"loss": step, nul: step}, step)
    with postgresql() as uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        assert sync("mlflow", MlflowBackend)
        (run,) = read_mlflow(uri)
    assert list(run.metrics.values()) == [[(0, 0), (1, 1), (2, 2)]] * 2
    assert (run.status, run.params["text"], run.summary["verdict"]) == ("finished", "a\\x00bc", "a\\x00b")
    assert (len(run.params), len(run.tags), len(run.tables["rows"])) == (2, 2, 1)


@pytest.mark.parametrize(
    ("place", "status"),
    [("mlflow-online", 500), ("mlflow-online", 403), ("comet-online", 503)],
    indirect=["place"],
)
def test_records_that_a_server_rejects_with_any_status_hold_up_no_others(place, status, monkeypatch):
    monkeypatch.setattr(destination.Retrier, "_back_off", lambda self, failures: None)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with make_tracker(run_id="r", notes="poison" if place.name == "mlflow" else None) as tracker:
        for word in ("poison", "fine"):
            Path(word).write_text(word)
            tracker.log_params({word: word})
            tracker.log_artifact(word)
            tracker.log_text(word, word)
            tracker.flush()
        for step in range(4):
            tracker.log_metrics({"poison": step, "fine": step}, step)

    def rejects(request):
        body = str(request.json) if request.body[:2] == b"\x1f\x8b" else str(request.body)
        return status if "poison" in body and "command" not in body else None

    place.server.fail = rejects
    assert not sync(place.name, place.make)
    run, series = place.run, [(step, step) for step in range(4)]
    assert (run.status, run.metrics, run.params) == ("finished", {"fine": series}, {"fine": "fine"})
    assert (run.artifacts, run.texts) == ({"fine": b"fine"}, {"fine": "fine"})

    place.server.fail = lambda request: None
    assert sync(place.name, place.make)
    run = place.run
    assert run.metrics == {"fine": series, "poison": series}
    assert run.params.keys() == run.artifacts.keys() == run.texts.keys() == {"fine", "poison"}


@at("comet-online")
def test_a_watched_model_takes_no_rest_requests_from_comet_for_its_histograms(place):
    from torch import nn

    from ranktrack_integrations import WatchModel

    model = nn.ParameterList(nn.Parameter(nn.init.normal_(nn.Linear(2, 2).weight)) for _ in range(161))
    sum(parameter.sum() for parameter in model).backward()  # ResNet-50 has as many tensors.
    with make_tracker(run_id="r") as tracker:
        WatchModel(tracker).log(model, 100)
    assert sync("comet", place.make)
    assert len(place.run.histograms) == len(read_run("runs/r").histograms) == len(place.run.metrics) == 322
    assert place.server.submissions < 20 and not place.server.throttled


@at("comet-online")
def test_images_and_videos_beyond_comets_limits_become_plain_assets(place, tmp_path):
    place.server.most |= {"image": 1, "video": 1}
    PIL.Image.new("L", (2, 2)).save(png := tmp_path / "a.png")
    (film := tmp_path / "a.mp4").write_bytes(b"film")
    first = (
        Image(key="a", step=0, path=png, time=NOW),
        Media(key="b", step=0, path=film, kind="video", time=NOW),
    )
    place.deliver(*([replace(record, step=step)] for step in range(3) for record in first))
    steps = {key: [step for step, _ in series] for key, series in place.run.media.items()}
    assert (len(place.run.images["a"]), steps) == (1, {"a": [1, 2], "b": [0, 1, 2]})


@at("comet-offline")
def test_comets_limit_on_texts_counts_those_in_earlier_archives(place, monkeypatch):
    monkeypatch.setattr(_assets, "_TEXT_SAMPLES", 2)
    texts = [Text(name=name, text=name, time=NOW) for name in "abc"]
    place.deliver(texts[:1])
    place.deliver(texts[1:])
    assert (list(place.run.texts), list(place.run.artifacts)) == (["a", "b"], ["ranktrack-texts/c.txt"])


@at("mlflow-online")
def test_mlflow_can_load_a_table_whose_key_has_commas_and_brackets(place):
    backend = place.deliver([Rows(key="top[1,5]", rows=[{"step": 0, "n": 7}], offset=0, time=NOW)])
    client, run_id = backend.client, backend.run_id
    (folder,) = (file for file in client.list_artifacts(run_id, "ranktrack-tables") if file.is_dir)
    (part,) = client.list_artifacts(run_id, folder.path)
    table = client.load_table(client.get_run(run_id).info.experiment_id, part.path, [run_id])
    assert table["n"].tolist() == [7]


@at("wandb-online")
def test_wandb_drops_no_alert_for_a_long_or_repeated_title(place):
    place.deliver(*([Text(name="n" * 64, text=str(n), time=NOW + n, alert="warn")] for n in range(2)))
    assert place.run.alerts == ["0", "1"]
