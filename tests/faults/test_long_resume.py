"""The other ranks' values count although rank 0 is still reading the earlier attempts."""

import shutil
from pathlib import Path

import pytest

from ranktrack import make_tracker
from tests.support.jobs import ROOT
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

REPEATS = 400_000


@pytest.fixture
def long_run():
    """A run whose journal takes seconds to read. It repeats a provisional entry, so it holds few points."""
    journal = shutil.copytree(ROOT / "tests/data/format-1", Path("runs/format-1")) / "journal.jsonl"
    lines = journal.read_bytes().splitlines(keepends=True)
    last = max(index for index, line in enumerate(lines) if b'"whole":false' in line)
    lines[last] *= REPEATS
    journal.write_bytes(b"".join(lines))
    yield journal.parent.name
    journal.unlink()


@pytest.mark.parametrize(("step", "stored_at"), [(50, 50), (None, 2)], ids=["given", "automatic"])
def test_ranks_that_log_one_value_and_finish_at_once_are_reduced(ranks, long_run, step, stored_at):
    def work(rank):
        with make_tracker(run_id=long_run) as tracker:
            tracker.log_metrics({"loss": [0.9, 0.1][rank]}, step)

    ranks(work)
    run = the_run()
    assert (run.status, run.metrics["loss"][4:]) == ("finished", [(stored_at, 0.5)])
    assert "ranktrack:" not in ranks.output()
