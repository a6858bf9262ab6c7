"""Versions and aliases of artifacts, their use by other runs, and how long their copies stay."""

import os
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist

from ranktrack import TrackerError, make_tracker, read_run
from ranktrack._journal import copies
from ranktrack._journal.read.replay import Replay
from ranktrack._model.artifacts import describe
from tests.support.limits import small_disk

MIB = 1 << 20


def save(tracker, text, **arguments):
    Path("model.pt").write_text(str(text))
    tracker.log_artifact("model.pt", "model", **arguments)


def train(tracker, steps, best=()):
    for step in steps:
        tracker.log_metrics({"loss": 1}, step)
        save(tracker, step, step=step, aliases=["best"] if step in best else [])


def text(run, version="latest"):
    return read_run(f"runs/{run}").artifact("model", version).read_text()


def kept(run):
    return sorted(int(file.read_text()) for file in Path("runs", run).glob("files/*/model"))


def described(run):
    return describe(Replay(Path("runs", run)).advance().contents.versions["model"])


def test_aliases_move_and_a_rewind_or_a_fork_takes_them_back(monkeypatch):
    monkeypatch.setattr(copies, "_FALLBACKS_WITHOUT_BACKEND", 2)
    with make_tracker(run_id="a") as tracker:
        train(tracker, range(10), best=(0, 1, 2, 3, 8))
    assert kept("a") == [2, 3, 7, 8, 9]
    assert described("a") == "v9 at step 9 (latest), v8 at step 8 (best), 10 in all"

    make_tracker(run_id="fork", fork="a@7").finish()
    with make_tracker(run_id="a") as tracker:
        tracker.rewind(7)
    for run in ("a", "fork"):
        assert (text(run), text(run, "best"), text(run, "v2")) == ("7", "3", "2")
        assert read_run(f"runs/{run}").artifacts["model"].read_text() == "7"
        with make_tracker(run_id=run) as tracker:
            train(tracker, [8])
    assert described("a") == "v10 at step 8 (latest), v3 at step 3 (best), 11 in all, 2 abandoned"
    assert described("fork") == "v8 at step 8 (latest), v3 at step 3 (best), 9 in all"

    make_tracker(run_id="early", fork="a@1").finish()
    with pytest.raises(TrackerError, match=r"v1 of the run early is gone, and no backend.*'best' means"):
        text("early", "best")


def test_without_a_backend_more_copies_stay_for_a_rewind_and_are_the_first_to_go(monkeypatch):
    with make_tracker(run_id="a") as tracker:
        train(tracker, range(10, 40), best=(10, 11))
    assert kept("a") == [10, 11, *range(19, 40)]
    monkeypatch.setattr(copies, "MAX_WAITING_BYTES", 8)
    with make_tracker(run_id="a") as tracker:
        train(tracker, [40])
    assert kept("a") == [10, 11, 37, 38, 39, 40]


def test_a_role_gets_the_newest_holder_of_an_alias_among_its_own_and_the_trainings(capsys):
    with make_tracker(run_id="a") as tracker:
        train(tracker, range(2), best=[0])
    for _ in range(2):
        with make_tracker(attach="a", role="tune") as tracker:
            save(tracker, "tuned")
            got = [tracker.use_artifact("a", "model", each).read_text() for each in ("latest", "best", "v0")]
            assert got == ["tuned", "0", "0"]
    assert text("a") == "1"
    assert read_run("runs/a").inputs[0] == ("a", "tune/model", "v0")
    assert capsys.readouterr().err.count("as in 'tune/model'") == 1


@pytest.mark.slow
def test_backends_get_what_an_alias_means_after_a_rewind(ledger):
    with make_tracker("ledger", run_id="a") as tracker:
        train(tracker, range(8), best=(1, 7))
        tracker.log_artifact("s3://bucket/1", "data", copy=False, step=1)
        tracker.log_artifact("s3://bucket/7", "data", copy=False, step=7, aliases="late")
    for step in (6, 6, 3):
        with make_tracker("ledger", run_id="a") as tracker:
            tracker.rewind(step)
    again = [(each["version"], each["content"], each["aliases"]) for each in ledger.records("Artifact")[8:]]
    assert again == [("v1", "1", ["best"]), ("v6", "6", [])]
    assert [each["version"] for each in ledger.records("Reference")] == ["v0", "v1", "v0"]
    notes = [each["values"] for each in ledger.records("Provenance") if ".rewound" in str(each["values"])]
    assert [note.popitem() for note in notes] == [
        ("artifact.data.late.rewound", "the rewind to step 6 moved it to no version"),
        (
            "artifact.model.latest.rewound",
            "the rewind to step 3 moved it to v3 at step 3, whose copy is gone",
        ),
    ]


def test_references_are_versions_too():
    with make_tracker(run_id="a") as tracker:
        save(tracker, "copy")
        save(tracker, "local", copy=False, step=1, aliases="best")
        tracker.log_artifact("s3://bucket/2", "model", copy=False, step=2, aliases=["latest", "best"])
    run = read_run("runs/a")
    assert (run.artifact("model", "best"), text("a", "v0")) == ("s3://bucket/2", "copy")
    with make_tracker(run_id="a") as tracker:
        tracker.rewind(1)
    assert run.artifact("model", "best") == Path("model.pt").absolute()
    assert read_run("runs/a").references == {"model": Path("model.pt").absolute().as_uri()}
    Path("model.pt").unlink()
    with pytest.raises(TrackerError, match=r"model:v1 of the run a is a reference to .* which is gone"):
        run.artifact("model")


@pytest.mark.parametrize("aliases", ["v3", ["best", 3], [""], 7, b"best", [None]])
def test_a_bad_alias_raises_in_every_mode(aliases):
    with make_tracker(mode="disabled") as tracker, pytest.raises(TrackerError, match="alias"):
        save(tracker, 0, aliases=aliases)


def test_an_input_is_recorded_once_and_what_is_unknown_lists_what_exists():
    with make_tracker(run_id="a", dir="other") as tracker:
        train(tracker, range(3), best=[1])
    for mode in ("disabled", "online", "online"):
        with make_tracker(run_id="b", dir="other", mode=mode) as tracker:
            for run, version in (("a", "best"), ("latest", "v1"), (Path("other/a"), "best")):
                assert tracker.use_artifact(run, "model", version).read_text() == "1"
    assert read_run("other/b").inputs == [("a", "model", "v1")]

    with make_tracker(dir="other", mode="disabled") as tracker:
        for arguments, message in {
            ("c", "model"): "no run 'c'.*The runs there: a, b",
            ("a", "weights"): "It has: model",
            ("a", "model", "v9"): "Its versions: v0, v1, v2. Its aliases: best, latest",
            ("a", "model:best"): "an argument of its own: 'model', 'best'",
            ("a", "model", 1): "as strings",
        }.items():
            with pytest.raises(TrackerError, match=message):
                tracker.use_artifact(*arguments)


def test_a_path_that_was_handed_out_outlasts_newer_versions_for_a_while(monkeypatch):
    with make_tracker(run_id="a") as tracker:
        save(tracker, 0, aliases="best")
        path = tracker.use_artifact("a", "model", "best")
        save(tracker, 1, aliases="best")
        save(tracker, 2, aliases="best")
        tracker.flush()
        assert (path.read_text(), kept("a")) == ("0", [0, 2])
        monkeypatch.setattr(copies, "IN_USE_SECONDS", -60)
        save(tracker, 3)
    assert kept("a") == [2, 3]
    assert len(list(Path("runs/a/files").iterdir())) == 2


def test_the_artifacts_of_an_older_release_count_by_their_order():
    shutil.copytree(Path(__file__).parents[1] / "data/format-2", "runs/old")
    old = read_run("runs/old")
    ((name, path),) = old.artifacts.items()
    assert old.artifact(name, "v0") == path
    Path("runs/old").rename(f"runs/{old.id}")
    with make_tracker(run_id=old.id) as tracker:
        Path("new").write_text("new")
        tracker.log_artifact("new", name)
    assert read_run(f"runs/{old.id}").artifact(name, "v1").read_text() == "new"


@pytest.mark.slow
def test_backends_get_versions_and_inputs_and_a_deleted_copy_names_them(ledger):
    with make_tracker("tensorboard,ledger", run_id="a") as tracker:  # The first overwrites old versions.
        train(tracker, range(5), best=[1])
        tracker.use_artifact("a", "model", "best")
    got = [(each["version"], each["step"], each["aliases"]) for each in ledger.records("Artifact")]
    assert got == [(f"v{step}", step, ["best"] * (step == 1)) for step in range(5)]
    assert [(each["run_id"], each["version"]) for each in ledger.records("Input")] == [("a", "v1")]
    with pytest.raises(TrackerError, match="is gone, and it was delivered to ledger\\."):
        text("a", "v0")


@pytest.mark.slow
def test_ranks_get_one_version_although_the_alias_moves_between_their_calls(ranks):
    def work(rank):
        found = []
        with make_tracker(run_id="eval") as tracker:
            for turn in range(4):  # The ranks take turns, and a new version comes before each.
                if rank == 0:
                    save(tracker, turn)
                    tracker.flush()
                dist.barrier()
                if turn % 2 == rank:
                    found.append(tracker.use_artifact("eval", "model").read_text())
                dist.barrier()
            if rank:
                with pytest.raises(TrackerError, match="each rank must see the run's folder"):
                    tracker.use_artifact("elsewhere", "model")
        return found

    assert ranks(work) == [["0", "2"]] * 2
    assert read_run("runs/eval").inputs == [("eval", "model", "v0"), ("eval", "model", "v2")]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local", "ledger"])
@pytest.mark.parametrize("naming", ["names", "aliases"])
def test_copies_leave_the_job_its_room_under_any_naming(ledger, capsys, backend, naming):
    weights = os.urandom(2 * MIB)
    with small_disk("disk", 40 * MIB) as disk:
        with make_tracker(backend, mode="offline", run_id="a", dir=disk) as tracker:
            Path("vocabulary").write_text("small")
            tracker.log_artifact("vocabulary")
            for step in range(30):
                (disk / "model.pt").write_bytes(weights)
                name = f"ckpt-{step}" if naming == "names" else "ckpt"
                aliases = ["best"] if step == 3 else [f"epoch-{step}"]
                tracker.log_artifact(disk / "model.pt", name, step=step, aliases=aliases)
        run = read_run(disk / "a")
        assert shutil.disk_usage(disk).free > 24 * MIB
        assert run.artifact("ckpt-3" if naming == "names" else "ckpt", "best").read_bytes() == weights
        assert run.artifact(name).read_bytes() == weights
        assert run.artifact("vocabulary").read_text() == "small"
    assert capsys.readouterr().err.count("over a third of the disk's room") == 1


@pytest.mark.slow
def test_copies_make_way_for_a_job_that_keeps_all_its_checkpoints(capsys):
    with small_disk("disk", 41 * MIB) as disk:
        with make_tracker(run_id="a", dir=disk) as tracker:
            for step in range(19):
                (disk / f"{step}.pt").write_bytes(bytes(2 * MIB))
                tracker.log_artifact(disk / f"{step}.pt", "model", aliases=f"epoch-{step}")
        run = read_run(disk / "a")
        assert (run.artifact("model"), run.artifacts) == (disk / "18.pt", {})
        (disk / "18.pt").write_text("overwritten")
        with pytest.raises(TrackerError, match="has changed since"):
            run.artifact("model", "epoch-18")
    assert capsys.readouterr().err.count("is not copied, so that the job keeps room") == 1
