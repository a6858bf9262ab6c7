"""A text that is logged with `alert` calls a person, once."""

from dataclasses import replace

import pytest

from ranktrack import Text, make_tracker, read_run
from ranktrack.backends.webhook import WebhookBackend
from tests.backends.places import NOW, Place, at
from tests.support.readback import wandb_records
from tests.support.standin import Webhook

LOW = Text(name="low <acc>", text="@channel it is 0.1", time=NOW, alert="warn")
TEXTS = [
    Text(name="plain", text="calls nobody", time=NOW),
    LOW,
    replace(LOW, time=NOW + 1, alert="error"),
    Text(name="n" * 100, text="", time=NOW + 1, alert="info"),
]
ESCAPED = "low &lt;acc&gt;", "@\u200bchannel it is 0.1"


def wandb_alerts(place):
    if place.server:
        asked = [r.json for r in place.server.seen if b"notifyScriptableRunAlert" in r.body]
        return [tuple(each["variables"][name] for name in ("title", "text", "severity")) for each in asked]
    records = (record for path in place.folder.rglob("run-*.wandb") for record in wandb_records(path))
    return [(r.alert.title, r.alert.text, r.alert.level) for r in records if r.HasField("alert")]


@pytest.mark.slow
@at("wandb-offline", "wandb-online")
def test_wandb_raises_each_alert_once_with_its_title_and_level(place):
    place.deliver(*([text] for text in TEXTS), status="running")
    place.deliver(*([text] for text in TEXTS))  # as after a lost cursor
    assert wandb_alerts(place) == [(*ESCAPED, "WARN"), (*ESCAPED, "ERROR"), ("n" * 60 + "...", "", "INFO")]
    assert LOW.text in place.run.texts.values()


def test_the_webhook_posts_each_alert_once_with_its_title_and_level(tmp_path):
    place = Place("webhook", None, tmp_path)
    with Webhook() as server:
        for _ in range(2):  # as after a lost cursor
            (backend := WebhookBackend()).open(place.info(id="a", options={"url": server.address}))
            backend.write(TEXTS)
    low = "\n".join(ESCAPED)
    texts = f"WARN: {low}", f"ERROR: {low}", f"INFO: {'n' * 100}\n"
    assert server.texts == [f"project/a: {text}" for text in texts]


def test_neither_a_resume_nor_a_fork_alerts_again(monkeypatch):
    with Webhook() as server:
        monkeypatch.setenv("RANKTRACK_WEBHOOK_URL", server.address)
        with make_tracker(WebhookBackend(), run_id="a") as tracker:
            tracker.log_metrics({"loss": 1})
            tracker.log_text("diverged", "loss is 1", alert="error")
        make_tracker(WebhookBackend(), run_id="a").finish()
        with make_tracker(WebhookBackend(), run_id="b", fork="a@0") as tracker:
            tracker.log_text("own", "text", alert="info")
    alerts = [text for text in server.texts if "The run has" not in text]
    assert alerts == ["a: ERROR: diverged\nloss is 1", "b: INFO: own\ntext"]
    assert read_run("runs/b").texts == {"diverged": "loss is 1", "own": "text"}
