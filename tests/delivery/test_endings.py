"""Each attempt's ending reaches a backend once, in the words of `why`."""

import socket
import sys
import threading

import pytest

from ranktrack import Text
from ranktrack._delivery import endings
from ranktrack._delivery.reports import Reporter, UploaderControl, UploadTask
from ranktrack._delivery.uploader import deliver
from ranktrack._journal import causes
from ranktrack._model.backend import Incompatible
from ranktrack._runtime.warnings import Warnings
from ranktrack.backends.webhook import WebhookBackend
from tests.cli.histories import SEGFAULT, History, cause
from tests.delivery.syncing import sync_to
from tests.support import readback
from tests.support.jobs import until
from tests.support.standin import Webhook


class Texts:
    """A plugin that knows nothing of endings."""

    url = "https://example.org/r"

    def __init__(self, refuses=False):
        self.texts = []
        self.refuses = refuses

    def open(self, info):
        pass

    def write(self, records):
        texts = [record for record in records if isinstance(record, Text)]
        if texts and self.refuses:
            raise Incompatible("no texts")
        self.texts += texts

    def flush(self):
        pass

    def close(self, status):
        pass


def three_endings():
    history = History("r").attempt(0, 5, cause(5, 2, where="train.py:7 in step"))
    history.attempt(10, 15, has_end=False).attempt(20, 25)
    causes.leave(history.folder, 10, cause(15, 0, SEGFAULT))
    return history.attempt(30, 35, cause(35, 0, "SIGTERM received at:", status="killed"), has_end=False)


def test_the_webhook_posts_each_ending_once_with_links_and_no_bare_status():
    history = three_endings()
    assert sync_to(Texts, "plugin")
    with Webhook() as server:
        for _ in range(2):
            assert sync_to(WebhookBackend, "webhook", options={"url": server.address})
            for cursor in history.folder.glob("delivery/webhook/*.json"):
                cursor.unlink()
        history.attempt(40, 45)
        assert sync_to(WebhookBackend, "webhook", options={"url": server.address})
    first, second, third, last = server.texts
    assert first.splitlines() == [
        "r: The run has failed. Rank 2 (b) failed first: it ended with an error, in train.py:7 in step.",
        "  ValueError: bad batch",
        "Whether a restart can help is not known.",
        f"plugin: {Texts.url}",
        f"folder: {history.folder} on {socket.gethostname()}",
    ]
    assert second.startswith("r: Attempt 2 has failed. Rank 0 (a) failed first: it crashed in native code")
    assert third.startswith("r: Attempt 4 was killed. The job was ended by a signal.")
    assert last == "r: The run has finished."


def test_endings_that_a_backend_did_not_take_are_offered_again():
    three_endings()
    assert not sync_to(lambda: Texts(refuses=True), "plugin")
    backend = Texts()
    for _ in range(2):
        assert sync_to(lambda: backend, "plugin")
    assert [(text.name, text.alert) for text in backend.texts] == [
        ("endings/attempt-1", "error"),
        ("endings/attempt-2", "error"),
        ("endings/attempt-4", None),
    ]


@pytest.mark.parametrize("is_witnessed", [True, False])
def test_an_orphaned_uploader_waits_a_while_for_the_cause_of_rank_zeros_death(monkeypatch, is_witnessed):
    monkeypatch.setattr(endings, "CAUSE_WAIT", 60 if is_witnessed else 0.05)
    folder = History("r").attempt(0, 5, has_end=False).folder
    if is_witnessed:
        threading.Timer(0.2, causes.leave, (folder, 0, cause(5, 0, SEGFAULT))).start()
    control = UploaderControl(is_sync=False)
    control.orphan()
    backend = Texts()
    reporter = Reporter(print, {}, in_trainer=False)
    assert deliver(UploadTask(folder, "plugin", {}, 0, 60), lambda: backend, control, reporter, Warnings())
    (text,) = backend.texts
    assert ("crashed in native code" if is_witnessed else "nothing is known") in text.text


@pytest.mark.slow
def test_the_uploaders_of_a_crashed_rank_zero_explain_its_crash_and_mask_its_last_words(jobs):
    script = """
        import os, time
        from pathlib import Path
        from ranktrack import make_tracker

        tracker = make_tracker("webhook,tensorboard", run_id="r", params={"api_token": "s3cr3t-of-the-job"})
        tracker.flush()
        while not any("logdir" in file.read_text() for file in Path().glob("runs/r/delivery/*/*.json")):
            time.sleep(0.1)
        os.write(2, b"heap is corrupt near s3cr3t-of-the-job\\n")
        os.abort()
    """
    with Webhook() as server:
        job = jobs.start(sys.executable, jobs.script(script), env={"RANKTRACK_WEBHOOK_URL": server.address})
        job.wait(check=False)
        until(lambda: not jobs.alive())
    (posted,) = server.texts
    (board,) = readback.read_tensorboard(jobs.folder)
    for text in (posted, board.texts["endings/attempt-1"]):
        assert "crashed in native code, in script.py:" in text and "heap is corrupt near ***" in text
        assert "tensorboard: tensorboard --logdir" in text
