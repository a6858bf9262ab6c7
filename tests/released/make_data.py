"""Writes the run folders and the pickle that test_data.py reads. Run it with release 0.1.0 installed:

PYTHONPATH=. python tests/released/make_data.py tests/data
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from ranktrack import read_run
from tests.support.jobs import ROOT, Jobs, until
from tests.support.ledger import Ledger

TRAIN = """
    import os, pickle, socket, time
    from pathlib import Path
    socket.gethostname = lambda: "node"
    from ranktrack import make_tracker

    tracker = make_tracker("ledger", params={"lr": 0.1}, system_metrics=False)
    tracker.log_metrics({"slow": 7}, 0)
    time.sleep(1.5)  # so that this point is journaled, as provisional, before those that get delivered
    for step in range(6):
        tracker.log_metrics({"loss": step + 0.5}, step)
        print("step", step)
        while step == 3 and not Path("go-on").exists():
            time.sleep(0.05)
    Path("tracker.pickle").write_bytes(pickle.dumps(tracker, protocol=0))
    time.sleep(999 * ("killed" in tracker.run_id))
"""
DELIVERED = [(step, step + 0.5) for step in range(3)]


def make(name, folder, target):
    """The plugin confirms `DELIVERED` and goes down. Then the writer finishes, or is killed."""
    jobs, ledger, run = Jobs(folder), Ledger(folder / "ledger"), folder / "runs" / name
    (about := folder / "ledger-1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: ledger\nVersion: 1\n")
    (about / "entry_points.txt").write_text(
        "[ranktrack.backends]\nledger = tests.support.ledger:LedgerBackend\n"
    )
    env = {"PYTHONPATH": f"{folder}:{ROOT}", "RANKTRACK_RUN_ID": name, "RANKTRACK_FINISH_TIMEOUT": 1}
    try:
        job = jobs.start(sys.executable, jobs.script(TRAIN, "train.py").name, env=env)
        until(lambda: ledger.points("loss") == DELIVERED)
        (position,) = until(lambda: list(run.glob("delivery/ledger/*.json")))
        size = (run / "journal.jsonl").stat().st_size
        until(lambda: json.loads(position.read_text())["offset"] >= size)
        ledger.switch("down")
        (folder / "go-on").touch()
        until(lambda: len(read_run(run).metrics["loss"]) == 6 and "step 5" in read_run(run).console)
        if "killed" in name:
            os.kill(job.process.pid, signal.SIGSTOP)
        else:
            job.wait()
    finally:
        jobs.clean_up()
    assert (ledger.points("loss"), ledger.points("slow")) == (DELIVERED, [])
    position.rename(position.with_stem("DESTINATION"))  # the hash is of a path on this machine
    position.with_suffix(".lock").unlink()
    shutil.copytree(run, target / name, ignore=shutil.ignore_patterns(".reserve"))
    pickled = (folder / "tracker.pickle").read_text()
    (target / "tracker-0.1.0.pickle").write_text(pickled.replace(folder.name, "example"))


if __name__ == "__main__":
    for name in ("format-1-killed", "format-1-partway"):
        with tempfile.TemporaryDirectory() as folder:
            make(name, Path(folder), Path(sys.argv[1]))
