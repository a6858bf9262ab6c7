"""Batches of images, captions, media and references."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

from ranktrack import Image, Media, Reference, TrackerError, make_tracker
from tests.support.collector import Collector
from tests.support.runs import the_run


def described(backend):
    return [
        (image.step, image.index, image.caption, np.asarray(PIL.Image.open(image.path)).max())
        for image in backend.of(Image)
    ]


def test_a_batch_has_one_step_and_its_indexes_go_on_over_calls_and_attempts():
    batch = torch.arange(2).reshape(2, 1, 1, 1).expand(2, 3, 5, 5)
    backend = Collector()
    with make_tracker(backend, run_id="r") as tracker:
        tracker.log_image("i", batch, caption=torch.tensor([7, 8]))
        tracker.log_image("i", [batch[1], PIL.Image.new("L", (2, 2), 9)], caption="password='abc' <b>")
        tracker.log_image("i", [[0, 1], [2, 3]], 0)
        for bad in ({"image": batch, "caption": ["one"]}, {"image": [batch[0], "missing.png"]}):
            with pytest.raises(TrackerError, match="'i'"):
                tracker.log_image("i", **bad)
    with make_tracker(backend, run_id="r") as tracker:
        tracker.log_image("i", batch[:1], 1, caption=[None])
    masked = "password='***' <b>"
    assert described(backend) == [
        *[(0, 0, "7", 0), (0, 1, "8", 1), (1, 0, masked, 1), (1, 1, masked, 9)],
        *[(0, 2, None, 3), (1, 2, None, 0)],
    ]
    assert len(list(Path("runs/r/files").iterdir())) == len(the_run().images["i"]) == 6


def test_media_is_copied_at_the_call_and_its_suffix_gives_its_kind():
    backend = Collector()
    with make_tracker(backend) as tracker:
        for name in ("a.MP4", "b.gif", "c.wav", "d.html"):
            Path(name).write_text(name)
            tracker.log_media("../m", name, caption=name)
            Path(name).unlink()
        for name, cure in (("a.txt", "log_artifact"), ("a.mp4", "save it first"), (None, "needs the path")):
            with pytest.raises(TrackerError, match=f"'m'.*{cure}"):
                tracker.log_media("m", name)
    assert [(m.step, m.kind, m.caption) for m in backend.of(Media)] == [
        *[(0, "video", "a.MP4"), (1, "video", "b.gif"), (2, "audio", "c.wav"), (3, "html", "d.html")]
    ]
    assert [(step, path.read_text()) for step, path in the_run().media["../m"]] == [
        (m.step, m.caption) for m in backend.of(Media)
    ]


def test_a_reference_copies_nothing_and_keeps_no_secret():
    backend = Collector()
    with make_tracker(backend) as tracker:
        tracker.log_artifact("not yet/model.pt", copy=False)
        tracker.log_artifact("s3://bucket/old/", "best", copy=False)
        tracker.log_artifact("s3://bucket/new/", "best", copy=False)
        tracker.log_artifact("https://me:hunter2@host/a%20b.pt?sig=abc", copy=False)
        with pytest.raises(TrackerError, match="copy=False"):
            tracker.log_artifact("s3://bucket/new")
    assert (the_run().artifacts, Path(the_run().dir, "files").exists()) == ({}, False)
    assert {record.name: record.uri for record in backend.of(Reference)} == the_run().references
    assert the_run().references == {
        "model.pt": f"{Path.cwd().as_uri()}/not%20yet/model.pt",
        "best": "s3://bucket/new/",
        "a b.pt": "https://me:***@host/a%20b.pt?sig=***",
    }


@pytest.mark.slow
def test_another_ranks_files_travel_and_its_batches_stay_together(ranks):
    video = np.random.default_rng(0).bytes(9 << 20)  # This is more than the store takes at once.

    def work(rank):
        backend = Collector()
        with make_tracker(backend) as tracker:
            tracker.log_image("i", np.full((2, 2, 2, 1), rank), caption=str(rank), any_rank=True)
            if rank:
                Path("own.mp4").write_bytes(video)
                tracker.log_media("kept", "own.mp4", 3, any_rank=True)
                tracker.log_media("ignored", "own.mp4")
                Path("own.mp4").unlink()
        return described(backend)

    images, _ = ranks(work)
    assert images in [
        [(0, i, str(r), r) for i, r in enumerate(order)] for order in ((0, 0, 1, 1), (1, 1, 0, 0))
    ]
    assert {key: (step, path.read_bytes()) for key, ((step, path),) in the_run().media.items()} == {
        "kept": (3, video)
    }
