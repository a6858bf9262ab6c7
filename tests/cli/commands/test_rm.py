import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from ranktrack import list_runs, make_tracker
from ranktrack._cli.arguments import ranktrack
from tests.cli.runs import record


def left():
    return [run.id for run in list_runs()]


@pytest.mark.parametrize(("answer", "kept"), [("y\n", ["b"]), ("\n", ["a", "b"]), ("", ["a", "b"])])
def test_it_asks_first(answer, kept):
    folder = record("a")
    _ = record("b")
    result = CliRunner().invoke(ranktrack, ["rm", "a", "runs/a"], input=answer)
    assert str(folder) in result.stdout and "Delete 1 run," in result.stdout
    assert (left(), folder.exists(), result.exit_code) == (kept, "a" in kept, int("a" in kept))


def test_live_and_undelivered_runs_need_force_and_hold_back_the_others(cli):
    record("a")
    record("unsent", backend="wandb", mode="offline")
    with make_tracker(run_id="live", console="off") as tracker:
        tracker.flush()
        refusal = cli("rm", "-y", "a", "unsent", "live", status=1).stderr
    assert "unsent is not delivered to wandb" in refusal and "live is live" in refusal
    cli("rm", "-y", "a", "missing", status=1)
    assert left() == ["a", "unsent", "live"]
    assert cli("rm", "--yes", "--force", "a", "unsent").stdout == "deleted 2 runs\n"
    assert left() == ["live"]


def test_it_deletes_nothing_but_run_folders(cli, monkeypatch):
    folder = record("a")
    outer = record("outer")
    record("inner", dir=outer / "trials")
    for name in ("notes", "copy"):
        Path(name).mkdir()
    for name in ("journal.jsonl", "run.json"):
        Path("notes", name).write_text("{}\n")
    shutil.copy(folder / "journal.jsonl", "copy")
    Path("link").symlink_to(folder)
    before = set(Path().rglob("*"))
    for given in ("notes", "copy", "link", "outer", "runs", ".", "", "runs/a/.."):
        cli("rm", "--yes", "--force", given, status=1)
    with monkeypatch.context() as inside:
        inside.chdir(folder)
        assert "working directory" in cli("rm", "-y", ".", status=1).stderr
    assert set(Path().rglob("*")) == before
    (folder / "data").symlink_to(Path("notes").absolute())
    cli("rm", "-y", "a")
    assert (folder.exists(), len(list(Path("notes").iterdir()))) == (False, 2)


@pytest.mark.parametrize("flags", [["--yes"], []])
def test_it_first_names_the_files_that_ranktrack_did_not_write(flags):
    folder = record("a")
    for name in ["last.pt", "files/notes.txt", *(f"samples/{number}.png" for number in range(30))]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    printed = CliRunner().invoke(ranktrack, ["rm", "a", *flags], input="y\n").stdout
    named = [line.partition(": ")[2] for line in printed.splitlines() if "not a part of the run" in line]
    assert sorted(named) == ["files/notes.txt", "last.pt", "samples/, with 30 files"]
    assert not folder.exists()
