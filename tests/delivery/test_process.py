"""Delivery on a small disk, under an ASCII locale, and beside the user's own files."""

import sys
from pathlib import Path

import pytest

from ranktrack import read_run
from tests.support import readback
from tests.support.jobs import require

pytestmark = pytest.mark.slow
ASCII = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_checkpoints_that_cannot_be_delivered_never_fill_a_small_disk(jobs, ledger, mode):
    can_mount = jobs.run("unshare", "-m", "true", check=False).returncode == 0
    require(can_mount, "mount namespaces are not allowed")
    ledger.switch("down")
    jobs.script(f"""
        from pathlib import Path
        from ranktrack import make_tracker

        with make_tracker("ledger", mode="{mode}", dir="small/runs", run_id="r") as tracker:
            for epoch in range(40):
                Path("small/model.pt").write_text(f"{{epoch:<5000000}}")
                tracker.log_artifact("small/model.pt")
                tracker.log_metrics({{"epoch": epoch}}, epoch)
                tracker.flush()
        Path("ledger/down").unlink()
    """)
    steps = "mkdir small", "mount -t tmpfs -o size=100m none small", "python script.py"
    command = " && ".join([*steps, "ranktrack sync small/runs/r"])
    output = jobs.run("unshare", "-m", "sh", "-c", command, env={"RANKTRACK_FINISH_TIMEOUT": 2}).output
    assert output.count("the oldest are deleted unsent") == 1
    assert [int(artifact["content"]) for artifact in ledger.records("Artifact")] == [35, 36, 37, 38, 39]
    assert (len(ledger.points("epoch")), ledger.statuses) == (40, ["finished"])


def test_under_an_ascii_locale_a_live_run_arrives_and_an_sdk_may_print_anything(jobs, ledger):
    (jobs.folder / ".site/ledger-1.dist-info/entry_points.txt").write_text(
        "[ranktrack.backends]\nchatty = chatty:Chatty\n"
    )
    (jobs.folder / ".site/chatty.py").write_text(
        "from tests.support.ledger import LedgerBackend\n"
        "class Chatty(LedgerBackend):\n"
        "    def close(self, status):\n"
        "        print(chr(0x1F3C3))\n"
        "        super().close(status)\n"
    )
    script = """
        import sys
        from pathlib import Path
        from ranktrack import make_tracker

        assert sys.getfilesystemencoding() == "ascii"
        Path("model.pt").write_text("weights")
        with make_tracker("chatty,tensorboard", run_id="r", params={"é": "é"}) as tracker:
            tracker.log_text("é", "ü")
            tracker.log_artifact("model.pt", "é.pt")
            tracker.log_artifact("model.pt")
            tracker.log_metrics({"é": 1}, 0)
    """
    output = jobs.python(script, env=ASCII).output
    assert (ledger.points("é"), ledger.statuses) == ([(0, 1)], ["finished"]), output
    assert [(file["name"], file["content"]) for file in ledger.records("Artifact")] == [
        ("é.pt", "weights"),
        ("model.pt", "weights"),
    ]
    (board,) = readback.read_tensorboard("runs")
    assert (board.status, board.metrics, board.texts) == ("finished", {"é": [(0, 1)]}, {"é": "ü"})
    assert board.artifacts == {"model.pt": b"weights"}
    assert "set PYTHONUTF8=1" in output and "retried" not in output
    jobs.run("ranktrack", "sync", "runs/r")
    assert readback.read_tensorboard("runs")[0].artifacts.keys() == {"é.pt", "model.pt"}


def test_a_plugin_that_imports_the_training_script_does_not_run_it(jobs, ledger):
    (jobs.folder / ".site/ledger-1.dist-info/entry_points.txt").write_text(
        "[ranktrack.backends]\nnosy = nosy:Backend\n"
    )
    Path("nosy.py").write_text("from train import Backend")
    script = """
        from ranktrack import make_tracker

        with open("starts", "a") as starts:
            starts.write("start ")
        make_tracker("nosy", run_id="r").finish()
    """
    output = jobs.run(sys.executable, jobs.script(script, "train.py")).output
    assert f"would run the training script {jobs.folder / 'train.py'}: rename it" in output
    assert (Path("starts").read_text(), read_run("runs/r").status) == ("start ", "finished")
