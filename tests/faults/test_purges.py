"""What a writer's purge abandons depends neither on which rank is ahead nor on whose messages come first."""

import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from ranktrack import make_tracker, read_run
from ranktrack._api.sources import WriterSource
from ranktrack._journal.layout import JOURNAL
from ranktrack._runtime import timeouts
from ranktrack._transport.sender import Sender
from ranktrack._worker.record_queue import RecordQueue
from ranktrack.testing import MemoryBackend
from tests.support.jobs import until

pytestmark = pytest.mark.slow

ABANDONED = 9
KEPT = 1


def writer(tracker, folder):
    return WriterSource(tracker, str(Path(folder).absolute()), str(Path.cwd()), is_beside_own_tracker=False)


def log_every_kind(source, value, step):
    tracker = source.tracker
    tracker.log_metrics({source.key("loss"): value}, step)
    tracker.log_histogram(source.key("weights"), [value], step)
    tracker.log_table(source.key("table"), [{"value": value}], step)
    tracker.log_image(source.key("image"), np.zeros((2, 2)), step, caption=value, any_rank=True)
    tracker.log_media(source.key("sound"), "sound.wav", step, caption=value, any_rank=True)


def gate(owner, method):
    """Returns an event. While it is clear, the method does nothing."""
    original = getattr(owner, method)
    is_open = threading.Event()
    is_open.set()
    setattr(owner, method, lambda *args, **kwargs: original(*args, **kwargs) if is_open.is_set() else None)
    return is_open


def assert_only_the_kept_is_left(prefixes):
    """Both ranks have logged every kind at step 3, before their purge and after it."""
    backend = MemoryBackend()
    with make_tracker(backend, run_id="a"):
        pass
    run = read_run("runs/a")
    for prefix in prefixes:
        assert run.series(prefix + "loss").values.tolist() == [KEPT]
        assert backend.metrics[prefix + "loss"] == [(3, KEPT)]
        assert [(step, found.sum) for step, found in run.histograms[prefix + "weights"]] == [(3, 2 * KEPT)]
        assert backend.histograms[prefix + "weights"][3].sum == 2 * KEPT
        for tables in (run.tables, backend.tables):
            assert [row["value"] for row in tables[prefix + "table"]] == [KEPT] * 2
        assert len(run.images[prefix + "image"]) == len(run.media[prefix + "sound"]) == 2
        for key in ("image", "sound"):
            assert backend.captions[prefix + key] == [(3, str(KEPT))] * 2


def test_a_purge_is_the_same_whichever_rank_is_ahead_or_delayed(ranks):
    Path("sound.wav").write_bytes(b"RIFF")
    cases = list(itertools.product([0, 1], ["prompt", "delayed"]))

    def work(rank):
        timeouts.COORDINATOR_PURGE = 600
        sending = gate(Sender, "exchange")
        with make_tracker(run_id="a", mode="offline") as tracker:
            for ahead, link in cases:
                source = writer(tracker, f"{link}{'AB'[ahead]}")
                if link == "delayed":
                    sending.clear()
                for turn in (ahead, 1 - ahead):
                    if turn == rank:
                        log_every_kind(source, ABANDONED, 3)
                        source.rewind(1)
                        log_every_kind(source, KEPT, 3)
                        if rank == 0 or link == "prompt":
                            tracker.flush()
                    dist.barrier()
                sending.set()

    ranks(work)
    assert_only_the_kept_is_left(f"{link}{'AB'[ahead]}/" for ahead, link in cases)


def test_a_purge_abandons_the_records_that_it_has_overtaken(ranks):
    Path("sound.wav").write_bytes(b"RIFF")

    def work(rank):
        timeouts.COORDINATOR_PURGE = 0
        sending = gate(RecordQueue, "send")
        with make_tracker(run_id="a", mode="offline") as tracker:
            source = writer(tracker, "board")
            sending.clear()
            log_every_kind(source, ABANDONED, 3)
            source.rewind(1)
            until(lambda: b'"rewind"' in Path("runs/a", JOURNAL).read_bytes())
            dist.barrier()
            sending.set()
            log_every_kind(source, KEPT, 3)

    ranks(work)
    assert_only_the_kept_is_left([""])
