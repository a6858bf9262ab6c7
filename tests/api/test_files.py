"""Artifacts, images and text."""

import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from ranktrack import TrackerError, make_tracker
from ranktrack._worker import record_queue
from tests.support.runs import the_run


def copies():
    return [file.read_text() for file in Path("runs").rglob("model.pt")]


@pytest.mark.slow
def test_each_upload_has_the_bytes_of_its_call_and_only_the_last_copy_stays(ledger):
    ledger.switch("hang")
    model = Path("model.pt")
    with make_tracker("ledger") as tracker:
        for version in range(30):
            model.write_text(str(version))
            tracker.log_artifact(model)
        model.unlink()
        tracker.flush()
        ledger.switch("hang", on=False)
    assert [record["content"] for record in ledger.records("Artifact")] == list(map(str, range(30)))
    assert copies() == ["29"]


@pytest.mark.slow
def test_without_a_backend_copies_do_not_pile_up():
    with make_tracker() as tracker:
        for version in range(300):
            Path("model.pt").write_text(str(version))
            tracker.log_artifact("model.pt")
        tracker.flush()
        assert copies() == ["299"]


def test_an_offline_run_keeps_the_copies_that_its_backend_has_yet_to_get(ledger):
    Path("model.pt").write_text("x")
    with make_tracker("ledger", mode="offline") as tracker:
        tracker.log_artifact("model.pt")
        tracker.log_artifact("model.pt")
    assert len(copies()) == 2


def test_a_folder_is_copied_whole_even_if_it_holds_the_run_or_a_loop():
    Path("out/sub").mkdir(parents=True)
    Path("out/sub/a.txt").write_text("a")
    Path("out/link").symlink_to("sub/a.txt")
    Path("out/sub/loop").symlink_to("..")
    with make_tracker(dir="out/runs") as tracker:
        tracker.log_artifact("out", name="best/all")
    folder = the_run("out/runs").artifacts["best/all"]
    assert (folder / "sub/a.txt").read_text() == (folder / "link").read_text() == "a"
    assert not (folder / "link").is_symlink()
    assert not list(folder.glob("runs/*/files"))


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "a/../../x", "..\\x", ".", "", "a\nb", "x" * 300])
def test_a_name_that_could_leave_the_run_is_refused(name):
    Path("a").write_text("a")
    with make_tracker() as tracker:
        for log in (lambda: tracker.log_artifact("a", name), lambda: tracker.log_text(name, "text")):
            with pytest.raises(TrackerError, match="name"):
                log()
    assert (the_run().artifacts, the_run().texts) == ({}, {})


def test_a_missing_file_raises_and_the_run_goes_on():
    with make_tracker() as tracker:
        with pytest.raises(TrackerError, match=r"nothing\.pt is not a readable file"):
            tracker.log_artifact("nothing.pt")
        tracker.log_text("notes", "<b>kept</b>")
    assert (the_run().status, the_run().texts) == ("finished", {"notes": "<b>kept</b>"})


def test_every_kind_of_image_keeps_its_pixels():
    pixels = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)
    Image.fromarray(pixels).save("picture.bmp")
    chw = torch.from_numpy(pixels).permute(2, 0, 1)
    with make_tracker() as tracker:
        for image in (
            pixels,
            pixels / 255,
            chw,
            (chw / 255).requires_grad_(),
            Image.fromarray(pixels),
            "picture.bmp",
        ):
            tracker.log_image("../same", image)
        tracker.log_image("black", torch.zeros(1, 2, 2, dtype=torch.bfloat16), step=7)
        tracker.log_image("stretched", np.array([[-1.0, 3.0]]))
        tracker.log_image("figure", Figure(figsize=(1, 1), dpi=10))
    found = {
        key: [(s, np.asarray(Image.open(p)).tolist()) for s, p in v] for key, v in the_run().images.items()
    }
    assert found["../same"] == [(step, pixels.tolist()) for step in range(6)]
    assert (found["black"], found["stretched"]) == ([(7, [[0, 0], [0, 0]])], [(0, [[0, 255]])])
    assert len(found["figure"][0][1]) == 10


@pytest.mark.parametrize("image", [np.zeros(3), np.zeros((7, 7, 7)), "missing.png", {"a": 1}])
def test_what_is_no_image_raises_with_its_key(image):
    with make_tracker() as tracker, pytest.raises(TrackerError, match="the image 'digits' cannot be used"):
        tracker.log_image("digits", image)


def test_waiting_copies_are_bounded_and_the_oldest_go_first(ledger, monkeypatch, capsys):
    monkeypatch.setattr("ranktrack._journal.copies.MAX_WAITING_BYTES", 2)
    with make_tracker("ledger", mode="offline") as tracker:
        for version in range(10):
            Path("model.pt").write_text(str(version))
            tracker.log_artifact("model.pt")
    assert sorted(copies()) == ["7", "8", "9"]
    assert capsys.readouterr().err.count("the oldest are deleted unsent") == 1


@pytest.mark.slow
def test_large_texts_that_come_at_once_are_all_stored():
    texts = {f"text{number}": str(number) * 10_000_000 for number in range(8)}
    with make_tracker() as tracker:
        for name, text in texts.items():
            tracker.log_text(name, text)
    assert sorted(name for name, text in the_run().texts.items() if text == texts[name]) == sorted(texts)


def test_a_folder_is_copied_without_stores_or_loops_and_no_more_readable():
    for name in ("mlruns/0/a", "mlflow.db", "wandb/run-1/a", ".cometml-runs/a.zip", "own/wandb/a.yaml"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch(0o600)
    Path("own").chmod(0o700)
    Path("self").symlink_to("self")
    with make_tracker() as tracker:
        tracker.log_artifact(".", "all")
    folder = the_run().artifacts["all"]
    assert [path for path in folder.rglob("*") if not path.is_dir()] == [folder / "own/wandb/a.yaml"]
    assert [(folder / name).stat().st_mode & 0o777 for name in ("own", "own/wandb/a.yaml")] == [0o700, 0o600]


@pytest.mark.slow
def test_every_ranks_copy_has_the_same_files_and_permissions(ranks):
    for folder in ("all/mlruns/0", "all/empty", "outside"):
        Path(folder).mkdir(parents=True)
    for file in ("all/key.wav", "all/mlruns/0/meta.yaml", "outside/data"):
        Path(file).write_text(file)
    for link, target in {"linked": "../outside", "circle": ".", "broken": "nowhere"}.items():
        Path("all", link).symlink_to(target)
    for path, mode in {
        "all/key.wav": 0o600,
        "all/empty": 0o700,
        "outside": 0o750,
        "outside/data": 0o640,
    }.items():
        Path(path).chmod(mode)

    def work(rank):
        os.umask(0o022)
        with make_tracker() as tracker:
            tracker.log_artifact("all", str(rank), any_rank=True)
            tracker.log_media(str(rank), "all/key.wav", any_rank=True)

    ranks(work)
    run = the_run()
    for rank in "01":
        copy = run.artifacts[rank]
        modes = {str(path.relative_to(copy)): path.lstat().st_mode & 0o777 for path in copy.rglob("*")}
        assert modes == {"key.wav": 0o600, "empty": 0o700, "linked": 0o750, "linked/data": 0o640}
        assert run.media[rank][0][1].stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_any_ranks_artifact_reaches_the_run_and_the_backend_as_it_was_at_the_call(ranks, ledger):
    def work(rank):
        own = Path(f"of{rank}")
        own.mkdir()
        (own / "nothing").mkdir()
        (own / "all/sub").mkdir(parents=True)
        (own / "all/sub/é.txt").write_text(f"folder of {rank}")
        (own / "all/empty").touch()
        (own / "shard.pt").write_text(f"file of {rank}")
        with make_tracker("ledger") as tracker:
            for name in ("shard.pt", "all", "nothing"):
                tracker.log_artifact(own / name, f"{rank}/{name}", any_rank=True)
            tracker.log_artifact(own / "shard.pt", f"{rank}/plain")
            with pytest.raises(TrackerError, match="is not a readable file"):
                tracker.log_artifact(own / "missing", any_rank=True)
            shutil.rmtree(own)

    ranks(work)
    found = the_run().artifacts
    by_both = {f"{rank}/{name}" for rank in (0, 1) for name in ("shard.pt", "all", "nothing")}
    assert found.keys() == by_both | {"0/plain"}
    delivered = {record["name"]: record.get("content") for record in ledger.records("Artifact")}
    assert delivered.keys() == found.keys()
    for rank in (0, 1):
        assert found[f"{rank}/shard.pt"].read_text() == delivered[f"{rank}/shard.pt"] == f"file of {rank}"
        assert (found[f"{rank}/all"] / "sub/é.txt").read_text() == f"folder of {rank}"
        assert (found[f"{rank}/all"] / "empty").read_text() == ""
        assert list(found[f"{rank}/nothing"].iterdir()) == []


@pytest.mark.slow
def test_the_last_ranks_large_file_and_rows_are_all_kept_in_bounded_memory(ranks, monkeypatch):
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "8")
    piece = os.urandom(1 << 20)

    def work(rank):
        record_queue.MAX_BYTES = 1 << 20
        tracemalloc.start()
        with make_tracker() as tracker:
            if rank:
                for number in range(6):
                    tracker.log_table("t", [{"n": number, "text": "x" * 2000}] * 1000)
                with Path("model.pt").open("wb") as file:
                    file.writelines([piece] * 80)
                tracker.log_artifact("model.pt", any_rank=True)
                Path("model.pt").unlink()
        return tracemalloc.get_traced_memory()[1]

    assert max(ranks(work)) < 60 << 20
    assert the_run().artifacts["model.pt"].read_bytes() == piece * 80
    assert [row["n"] for row in the_run().tables["t"]] == [number for number in range(6) for _ in range(1000)]


@pytest.mark.slow
def test_a_file_that_fails_while_it_is_read_is_reported_on_any_rank_and_training_goes_on(ranks):
    Path("broken.wav").symlink_to("/proc/self/mem")  # It opens, and the first read fails.

    def work(rank):
        with make_tracker() as tracker:
            tracker.log_artifact("broken.wav", f"of{rank}", any_rank=True)
            tracker.log_media("sound", "broken.wav", any_rank=True)
            tracker.log_metrics({"loss": rank}, 0)

    ranks(work)
    run = the_run()
    assert (run.status, run.artifacts, run.media, run.summary["loss"]) == ("finished", {}, {}, 0.5)
    assert "could not keep 'of0'" in run.console and "could not keep 'of1'" in run.console


@pytest.mark.parametrize("mode", ["online", "disabled"])
def test_an_unknown_alert_level_raises_with_the_choices(mode):
    with make_tracker(mode=mode) as tracker, pytest.raises(TrackerError, match="info, warn, error"):
        tracker.log_text("name", "text", alert="WARNING")
