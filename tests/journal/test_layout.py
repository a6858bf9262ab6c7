"""Which files in a run folder are ranktrack's, and what `rm`, a fork and a discarded run do with the rest."""

from pathlib import Path

import pytest

from ranktrack import make_tracker, read_run
from ranktrack._journal import layout
from tests.journal.storages import open_storage


def others(folder):
    return sorted(path.relative_to(folder).as_posix() for path in layout.other_files(folder))


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("written by the test")


@pytest.mark.slow
def test_the_tensorboard_backends_files_are_ours_and_the_scripts_beside_them_are_not():
    touch(Path(), "notes.txt", "samples/1.txt", "page.html")
    with make_tracker("tensorboard", params={"lr": 0.1}) as tracker:
        print("words")
        tracker.log_metrics({"loss": 1.0})
        tracker.log_table("val/answers", [{"text": "a"}])
        tracker.log_media("val/page", "page.html")
        tracker.log_artifact("notes.txt")
        tracker.log_artifact("samples")
    folder = tracker.run_dir
    written = {path.name for path in (folder / "tensorboard").iterdir()}
    assert written >= {"artifacts", "console.log", "media", "params.json", "tables"}
    assert others(folder) == []

    theirs = ["artifacts/mine.txt", "console.log", "events.out.tfevents.1700000000.node-1.123.0"]
    touch(folder / "tensorboard", *theirs)
    assert others(folder) == [f"tensorboard/{name}" for name in theirs]


@pytest.mark.parametrize("manifest", ["", "3", '{"gone": "1 0", "": 7}'])
def test_a_damaged_tensorboard_manifest_claims_no_file(manifest):
    touch(Path("run"), "tensorboard/console.log")
    Path("run/tensorboard/.ranktrack-files").write_text(manifest)
    assert others(Path("run")) == ["tensorboard/console.log"]


@pytest.mark.slow
def test_the_reference_trainers_checkpoints_are_ours_and_a_fork_does_not_copy_them():
    import torch

    from ranktrack_integrations import Resume, SaveBest, State

    model = torch.nn.Linear(1, 1)
    state = State(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), epochs=1)
    state.scores = {"val/accuracy": 0.5}
    with make_tracker(run_id="parent") as tracker:
        SaveBest(tracker).on_epoch_end(state)
        Resume(tracker).on_epoch_end(state)
        tracker.log_metrics({"loss": 1.0}, 0)
    folder = tracker.run_dir
    assert sorted(path.name for path in (folder / "trainer").iterdir()) == ["last.pt", "model.pt"]
    touch(folder, "trainer/mine.pt")
    assert others(folder) == ["trainer/mine.pt"]

    make_tracker(run_id="fork", fork="parent@0").finish()
    assert list(read_run("runs/fork").artifacts) == ["model.pt"]
    assert not Path("runs/fork/trainer").exists()


def test_a_discarded_pending_run_leaves_its_checkpoints():
    pending = open_storage(pending=True)
    touch(pending.folder, "trainer/last.pt")
    pending.discard()
    assert sorted(path.name for path in pending.folder.rglob("*")) == ["last.pt", "trainer"]
