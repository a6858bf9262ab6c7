import sys
import traceback
from dataclasses import replace

import pytest

from ranktrack import Finding, Notice, RunInfo, TrackerError
from ranktrack._model.backend import Incompatible, Throttled
from ranktrack.backends.webhook import WebhookBackend
from tests.backends.places import NOW, points
from tests.support.standin import Webhook

STALL = Finding(
    kind="stall", ranks=(1,), text="no step\n  rank 1 is in <module> & <!here> @channel", time=NOW
)
ALERT = Notice(id="stall 1", finding=STALL, alerts=True, time=NOW)
RESOLVED = replace(ALERT, finding=replace(STALL, resolved=True), alerts=False, time=NOW + 1)
ESCAPED = "no step\n  rank 1 is in &lt;module&gt; &amp; &lt;!here&gt; @\u200bchannel"


@pytest.fixture
def server():
    with Webhook() as server:
        yield server


@pytest.fixture
def opened(server, tmp_path):
    def open_one(url=server.address):
        about = {"id": "a", "name": None, "project": "<p>", "tags": (), "time": NOW, "warn": print}
        (backend := WebhookBackend()).open(RunInfo(**about, dir=tmp_path, options={"url": url}))
        return backend

    return open_one


def test_alerts_their_resolutions_and_each_ending_are_posted_once(server, opened):
    quiet = [replace(notice, id="pause", alerts=False) for notice in (ALERT, RESOLVED)]
    attempts = [
        ([*quiet, ALERT], "running"),
        ([*quiet, ALERT, RESOLVED], "failed"),
        ([*quiet, ALERT, RESOLVED], "failed"),  # as after a lost cursor
        (points("loss", [5000]), "failed"),
    ]
    for records, status in attempts:
        backend = opened()
        backend.write(records)
        backend.close(status)
    texts = [ESCAPED, f"Resolved: {ESCAPED}", "The run has failed.", "The run has failed."]
    assert server.texts == [f"&lt;p&gt;/a: {text}" for text in texts]
    assert not any(request.json["mrkdwn"] for request in server.seen)


def test_each_failure_tells_the_uploader_what_to_do_and_never_the_url(server, opened):
    def failure(kind):
        with pytest.raises(kind) as caught:
            backend.write([ALERT])
        told = "".join(traceback.format_exception(caught.value))
        assert Webhook.SECRET not in told and "127.0.0.1" not in told
        return caught.value

    backend = opened()
    server.refusal_headers = {"Retry-After": "7", "Location": server.address}
    server.fail_next(429, 503, 404, 302)
    assert failure(Throttled).seconds == 7
    assert "503" in str(failure(ConnectionError))
    assert "RANKTRACK_WEBHOOK_URL" in str(failure(Incompatible))
    assert "302" in str(failure(Incompatible))
    server.stop()
    assert "ConnectionRefusedError" in str(failure(ConnectionError))
    server.start()
    backend.write([ALERT])
    assert len(server.texts) == 1


@pytest.mark.parametrize(
    "form", ["", "{host}/s3cr3t", "file://{host}/s3cr3t", "http://u:s3cr3t@{host}/", "http://{host}/s3cr3t x"]
)
def test_a_missing_or_malformed_url_is_named_but_not_quoted(server, opened, form):
    with pytest.raises(TrackerError, match="RANKTRACK_WEBHOOK_URL") as caught:
        opened(form.format(host=f"127.0.0.1:{server.port}"))
    assert "s3cr3t" not in str(caught.value)


@pytest.mark.slow
def test_a_job_posts_through_a_rate_limit_and_an_outage_and_its_url_is_nowhere(server, jobs, tmp_path):
    script = """
        import os
        from ranktrack import make_tracker

        url = os.environ.pop("HOOK", None)
        with make_tracker("webhook", run_id="a", options=url and {"webhook": {"url": url}}) as tracker:
            tracker.log_metrics({"loss": 1.0})
    """
    server.refusal_headers, variable = {"Retry-After": "0"}, {"RANKTRACK_WEBHOOK_URL": server.address}
    server.fail_next(429, 500)
    command = sys.executable, "-m", "ranktrack"
    outputs = [
        jobs.python(script, env={"HOOK": server.address}).output,
        jobs.run(*command, "sync", "a").output,
        jobs.python(script, env=variable | {"RANKTRACK_MODE": "offline"}).output,
        jobs.run(*command, "sync", "a", env=variable).output,
        jobs.run(*command, "doctor", env=variable).output,
    ]
    assert server.texts == ["a: The run has finished."] * 2
    assert "status 500" in outputs[0] and "already delivered" in outputs[1]
    files = [file.read_bytes() for file in (tmp_path / "runs").rglob("*") if file.is_file()]
    assert files and b"s3cr3t" not in b"".join([*files, *map(str.encode, outputs)])
