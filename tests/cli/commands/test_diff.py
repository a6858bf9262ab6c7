"""The code that an attempt keeps, read back through `ranktrack diff` and applied by the real git."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrack import TrackerError, list_runs, make_tracker, read_run
from ranktrack._model.code import patch
from ranktrack._model.entries import CodeFile
from ranktrack._worker.code import MAX_ATTEMPT_BYTES, MAX_FILE_BYTES
from tests.support.jobs import GIT

KEY = "hf_" + "Qz7" * 12
TRAIN = """\
import sys
import model
from ranktrack import make_tracker

with make_tracker(run_id=sys.argv[1], params={"lr": float(sys.argv[2])}) as tracker:
    for step in range(3):
        tracker.log_metrics({"loss": model.loss(step)}, step)
"""


def git(folder, *arguments, input=None):
    return subprocess.run([*GIT, *arguments], cwd=folder, input=input, check=True, capture_output=True).stdout


def write(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())


def checkout(folder, files):
    write(folder, files)
    git(folder, "init", "-q")
    return commit(folder)


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "a commit")
    return git(folder, "rev-parse", "HEAD").decode().strip()


@pytest.fixture
def train(jobs, tmp_path):
    def run(folder, run_id, lr=0.1, launcher=(), check=True, **env):
        env = {
            "RANKTRACK_CODE": None,
            "RANKTRACK_DIR": tmp_path / "runs",
            "PYTHONDONTWRITEBYTECODE": 1,
            **env,
        }
        jobs.run(
            sys.executable,
            *launcher,
            "train.py",
            run_id,
            lr,
            cwd=Path(folder).absolute(),
            env=env,
            check=check,
        )
        return read_run(tmp_path / "runs" / run_id)

    return run


def stored(run):
    return b"".join(path.read_bytes() for path in run.dir.rglob("*") if path.is_file()).decode(
        errors="replace"
    )


@pytest.mark.slow
def test_a_run_from_an_edited_checkout_is_rebuilt_from_its_commit_and_patch(train, cli):
    tracked = {
        "train.py": TRAIN,
        "model.py": f"TOKEN = '{KEY}'\n\ndef loss(step):\n    return 1.0\n",
        "old.py": "x = 1\n",
        "conf/größe 1.yaml": "size: 1",
        "table.csv": "1,2\n",
        "weights.pt": b"\0\1",
        "deploy.env": "A=1\n",
        ".gitignore": ".env\nlocal.py\n",
    }
    first_commit = checkout("work", tracked)
    loss = "    import local, new.late\n"
    loss += "    return new.late.scale(step) * len(open('conf/größe 1.yaml').read())\n"
    edits = {
        "model.py": tracked["model.py"].replace("    return 1.0\n", loss),
        "new/__init__.py": "",
        "new/late.py": "def scale(step):\r\n    return 0.5 ** step",
        "conf/größe 1.yaml": "size: 1000\n",
        "table.csv": "kept out\n",
        "weights.pt": b"\0kept out",
        "deploy.env": "A=kept out\n",
        "local.py": "note = 'kept out'\n",
        ".env": "B=kept out\n",
        "never_imported.py": "note = 'kept out'\n",
    }
    write("work", edits)
    Path("work/old.py").unlink()
    run = train("work", "edited")
    assert "kept out" not in stored(run)
    assert KEY not in stored(run)

    printed = cli("diff", "edited")
    assert f"apply this to commit {first_commit}" in printed.stderr
    for name in ("table.csv", "weights.pt", "deploy.env", "local.py"):
        assert f"{name} was not kept" in printed.stderr
    git(".", "clone", "-q", "work", "again")
    git("again", "apply", input=printed.stdout_bytes)
    assert not Path("again/old.py").exists()
    write("again", {"local.py": ""})
    assert train("again", "rebuilt").metrics["loss"] == run.metrics["loss"] == [(0, 11), (1, 5.5), (2, 2.75)]


@pytest.mark.slow
def test_two_runs_differ_in_params_packages_and_code_also_across_commits(train, cli, monkeypatch, tmp_path):
    checkout("work", {"train.py": TRAIN, "model.py": "def loss(step):\n    return 1.0\n", "notes.md": "a\n"})
    write("work", {"model.py": "def loss(step):\n    return 2.0\n", "extra-1.0.dist-info/RECORD": ""})
    train("work", "a")
    Path("work/extra-1.0.dist-info").rename("work/extra-2.0.dist-info")
    write("work", {"notes.md": "b\n"})
    train("work", "b", lr=0.2)
    same_commit = cli("diff", "a", "b").stdout
    assert "lr: 0.1 -> 0.2" in same_commit
    assert "extra: 1.0 -> 2.0" in same_commit
    assert same_commit.endswith("--- a/notes.md\n+++ b/notes.md\n@@ -1 +1 @@\n-a\n+b\n")
    assert "model.py" not in same_commit

    commit("work")
    train("work", "c", lr=0.2)
    assert "run this in a checkout that has the runs' commits" in cli("diff", "a", "c").stdout
    monkeypatch.chdir("work")
    across = cli("diff", "a", "c", "--dir", tmp_path / "runs").stdout
    assert "-a\n+b\n" in across
    assert "model.py" not in across
    write(tmp_path / "plain", {"train.py": TRAIN, "model.py": "def loss(step):\n    return 3.0\n"})
    train(tmp_path / "plain", "d")
    assert "-    return 2.0\n+    return 3.0\n" in cli("diff", "c", "d", "--dir", tmp_path / "runs").stdout
    assert "no code, version or param differs" in cli("diff", "c", "c", "--dir", tmp_path / "runs").stdout


@pytest.mark.slow
def test_outside_git_each_attempt_of_a_launched_script_keeps_its_modules(train, cli, tmp_path):
    model = f"import sys; sys.path.append({str(tmp_path / 'lib')!r})\nfrom shared import loss\n"
    write("work", {"train.py": TRAIN, "model.py": model, "unused.py": ""})
    for value in (1, 2):
        write("lib", {"shared.py": f"def loss(step):\n    return {value}\n"})
        run = train(
            "work", "plain", launcher=["-m", "ranktrack", "run", "--code", "upload"], RANKTRACK_CODE=None
        )
    Path("empty").mkdir()
    git("empty", "apply", input=cli("diff", "plain", "--attempt", 1).stdout_bytes)
    (shared,) = Path("empty/imported-from-elsewhere").rglob("shared.py")
    assert "return 1" in shared.read_text()
    assert Path("empty/train.py").read_text() == TRAIN
    assert not Path("empty/unused.py").exists()
    assert "+    return 2" in cli("diff", "plain").stdout
    assert "+    return 2" in run.texts["code/changes.diff"]
    assert f"pytest=={pytest.__version__}\n" in run.texts["code/packages.txt"]
    assert "choose from 1, 2" in cli("diff", "plain", "--attempt", 3, status=1).stderr


@pytest.mark.slow
def test_the_size_is_limited_and_what_is_left_out_is_named(train, cli):
    names = [f"part{index}" for index in range(12)]
    files = {f"{name}.py": "# filler\n" * (MAX_FILE_BYTES // 10) for name in names}
    files |= {"huge.py": "#" * (MAX_FILE_BYTES + 1), "train.py": TRAIN}
    write("work", files | {"model.py": f"import huge, {', '.join(names)}\nloss = float\n"})
    run = train("work", "large")
    assert len(stored(run)) < 1.2 * MAX_ATTEMPT_BYTES
    notes = cli("diff", "large").stderr
    assert "huge.py was not kept: it is over 512 KiB" in notes
    assert "an attempt keeps at most 4 MiB" in notes
    assert "a/train.py" in cli("diff", "large").stdout


@pytest.mark.slow
def test_why_says_what_has_changed_since_the_last_good_attempt(train, cli):
    model = "def loss(step):\n    import late\n    return 1.0\n"
    write("work", {"train.py": TRAIN, "model.py": model, "late.py": "", "extra-1.0.dist-info/RECORD": ""})
    train("work", "job")
    write("work", {"model.py": "def loss(step):\n    return typo\n"})
    train("work", "job", lr=0.5, check=False)
    Path("work/extra-1.0.dist-info").rename("work/extra-2.0.dist-info")
    train("work", "job", lr=0.5, check=False)
    assert "Changed since attempt 1: model.py, extra 1.0 -> 2.0, lr 0.1 -> 0.5." in cli("why", "job").stdout
    assert json.loads(cli("why", "job", "--json").stdout)["changes"]["params"] == {"lr": [0.1, 0.5]}


@pytest.mark.slow
def test_a_masked_file_and_one_that_was_saved_after_its_import_are_named(train, cli):
    model = f"def loss(step):\n    return 1.0\nTOKEN = '{KEY}'\n"
    checkout("work", {"train.py": TRAIN, "model.py": model, "late.py": ""})
    saving = "import late, os, time; os.utime('late.py', (0, time.time() + 5))\n"
    write("work", {"model.py": model.replace("1.0", "2.0"), "train.py": saving + TRAIN})
    train("work", "job")
    printed = cli("diff", "job")
    assert "late.py may differ from what ran: it was saved after the job began" in printed.stderr
    assert "model.py may differ from what ran: a secret is masked" in printed.stderr
    git(".", "clone", "-q", "work", "again")
    git("again", "apply", "-C0", input=printed.stdout_bytes)
    assert Path("again/model.py").read_text() == model.replace("1.0", "2.0")


def test_each_trial_of_a_deferred_tracker_has_the_code_and_only_upload_sends_it(cli, ledger):
    with make_tracker("ledger", defer=True, code="local") as tracker:
        for name in ("a", "b"):
            tracker.start_run(name=name)
    assert "has kept no code" not in cli("diff", "a", "b").stdout
    assert not ledger.records("Text")
    make_tracker("ledger", code="upload").finish()
    assert "code/packages.txt" in [record["name"] for record in ledger.records("Text")]


def test_off_keeps_nothing_and_a_bad_value_is_refused(cli, monkeypatch):
    monkeypatch.setenv("RANKTRACK_CODE", "local")
    make_tracker(code=False).finish()
    assert '"code"' not in stored(list_runs()[0])
    assert "has kept no code" in cli("diff", "latest", status=1).stderr
    with pytest.raises(TrackerError, match="choose from local, upload, off"):
        make_tracker(code="everything")


texts = st.none() | st.text("ab \n\r\f\\+-é", max_size=30)


@pytest.mark.slow
@settings(max_examples=40)
@given(name=st.text('aé "\\#', min_size=1, max_size=4), before=texts, after=texts)
def test_git_applies_the_patch_between_any_two_texts(tmp_path_factory, name, before, after):
    folder = tmp_path_factory.mktemp("patch")
    if before is not None:
        write(folder, {name: before})
    if before != after:
        git(folder, "apply", input=patch([CodeFile(name, before, after)]).encode())
    assert ((folder / name).read_bytes().decode() if (folder / name).exists() else None) == after
    shutil.rmtree(folder)
