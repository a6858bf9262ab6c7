"""The coordinator's view of a run folder: pending runs, and a process that is short of everything."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ranktrack import list_runs, read_run
from ranktrack._journal.files import Staging
from ranktrack._model.entries import ArtifactEntry, NewFile, NewMedia, TextEntry
from tests.journal.storages import block, open_storage
from tests.support.jobs import ROOT, until


def test_a_pending_run_shares_staged_files_and_leaves_nothing_when_discarded(ledger):
    staging = Staging()
    pending = open_storage(pending=True, backends={"ledger": None})
    entry = ArtifactEntry("model", staging.store_file("model", lambda to: to.write_text("weights")), 0)
    pending.add(entry)
    pending.flush()
    until(lambda: pending.is_written)
    assert read_run("runs/r").artifacts["model"].read_text() == "weights"
    assert json.loads(Path("runs/r/run.json").read_text())["backends"] == ["ledger"]
    pending.discard()
    assert (Path("runs").exists(), ledger.pid) == (False, 0)

    real = open_storage()
    real.add(entry)
    real.close()
    assert read_run("runs/r").artifacts["model"].read_text() == "weights"
    assert not Path(entry.path).exists()
    staging.close()


def test_a_pending_run_never_continues_another():
    open_storage().close()
    before = Path("runs/r/journal.jsonl").read_bytes()
    pending = open_storage(pending=True)
    assert pending.run_id.startswith("r-")
    assert (pending.folder.name, pending.read_history()) == (pending.run_id, {})
    pending.discard()
    assert [path.name for path in Path("runs").iterdir()] == ["r"]
    assert Path("runs/r/journal.jsonl").read_bytes() == before


def test_the_real_run_is_fresh_however_its_pending_siblings_race():
    def sibling():
        storage = open_storage(run_id, pending=True)
        storage.add(TextEntry("stale", "", 0))
        storage.flush()
        storage.discard()

    with ThreadPoolExecutor(4) as pool:
        for run_id in map(str, range(20)):
            siblings = [pool.submit(sibling) for _ in range(3)]
            real = pool.submit(open_storage, run_id).result(60)
            assert real.read_history() == {}
            real.add_points(block({"a": [1.0]}))
            real.close()
            assert [done.result(60) for done in siblings] == [None] * 3
    assert len(list(Path("runs").iterdir())) == 20
    assert [(run.status, run.texts, run.metrics) for run in list_runs()] == [
        ("finished", {}, {"a": [(0, 1)]})
    ] * 20


@pytest.mark.slow
def test_the_real_run_waits_longer_for_a_pending_holder_than_for_another_writer():
    threading.Timer(2.5, open_storage(pending=True).discard).start()
    open_storage().close()
    assert read_run("runs/r").status == "finished"


def test_images_and_system_points_are_numbered_on_across_attempts():
    for _ in range(2):
        storage = open_storage()
        storage.read_history()
        storage.add(
            NewMedia("digit", None, "image", [NewFile(storage.store_file("image.png", Path.touch))], 0)
        )
        storage.add_system({"nodes": 1})
        storage.close()
    run = read_run("runs/r")
    assert ([step for step, _ in run.images["digit"]], run.metrics) == (
        [0, 1],
        {"system/nodes": [(0, 1), (1, 1)]},
    )
    assert json.loads(Path("runs/r/run.json").read_text())["last_step"] is None


SHORT = """
    import resource, threading
    from ranktrack._model.entries import CauseEntry
    from tests.journal.storages import block, open_storage
    {before}
    storage = open_storage(backends={{"ledger": None}})
    {after}
    storage.add_points(block({{"a": [1.0, 2.0]}}))
    storage.flush()
    storage.add(CauseEntry("killed", "by a test", 0))
    storage.close()
"""


@pytest.mark.parametrize(
    ("before", "after", "warnings"),
    [("threading.stack_size(1 << 46)", "", 1), ("", "resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))", 0)],
    ids=["threads", "descriptors"],
)
def test_the_run_is_closed_with_its_status_when_the_process_has_run_out(
    jobs, ledger, before, after, warnings
):
    output = jobs.python(SHORT.format(before=before, after=after)).output
    assert (output.count("is short of"), "internal error" in output) == (warnings, False)
    about = json.loads(Path("runs/r/run.json").read_text())
    assert (about["ended"], about["outcome"], about["last_step"]) == (True, "killed", 1)
    assert (read_run("runs/r").status, read_run("runs/r").metrics) == ("killed", {"a": [(0, 1), (1, 2)]})


def test_a_shortage_while_opening_leaves_nothing_open_and_a_later_try_succeeds(jobs):
    source = """
        import itertools, os, resource
        from tests.journal.storages import open_storage
        open_storage().close()
        before, limits = os.listdir("/dev/fd"), resource.getrlimit(resource.RLIMIT_NOFILE)
        for limit in itertools.count(3):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
            try:
                storage = open_storage()
                break
            except OSError:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                assert os.listdir("/dev/fd") == before
        assert limit > 3
        storage.close()
    """
    jobs.python(source, env={"PYTHONPATH": ROOT})
    assert Path("runs/r/journal.jsonl").read_text().count('"kind":"start"') == 2
    assert read_run("runs/r").status == "finished"
