"""Writes the run folders and the pickle that test_format_2.py reads. Run it with release 0.2.0 installed:

PYTHONPATH=. python tests/released/make_format_2.py tests/data/0.2.0
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from ranktrack import read_run
from tests.support.isolation import isolate
from tests.support.jobs import ROOT, Jobs, free_port, torchrun, until
from tests.support.ledger import Ledger

# Rank 1 fails the first attempt after step 3, and the second attempt goes on from step 1.
RANKS = """
    import os, pickle, time
    from pathlib import Path
    import numpy as np, torch.distributed as dist
    from ranktrack import make_tracker, read_run

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    is_resumed = "RESUMED" in os.environ
    tracker = make_tracker(
        run_id="ranks", name="two ranks", project="released", tags=["first"], group="formats", notes="before",
        params={"opt": {"lr": 0.1}, "layers": [8, 4], "api_key": "not-a-real-key"},
        system_metrics=not is_resumed,
    )

    def log(step, base):
        tracker.log_metrics({"loss": base - step + rank}, step)
        tracker.log_metrics({"tokens": 10 + rank}, step, reduce="sum")
        if step % 2:
            tracker.log_table("samples", [{"text": f"{base}/{step}", "score": rank}], step)
            tracker.log_histogram("weights", [base, step + rank], step)
            tracker.log_image("digit", np.full((2, 2), base + step, np.uint8), step, caption=f"at {step}")
            Path(f"page{rank}.html").write_text(f"<p>{base}/{step}</p>")
            tracker.log_media("page", f"page{rank}.html", step)

    def wait_for(condition):
        while rank == 0 and not condition(read_run(tracker.run_dir)):
            time.sleep(0.1)
        dist.barrier()

    if is_resumed:
        tracker.rewind(1)
        for step in (2, 3):
            log(step, 20)
        tracker.log_params({"opt": {"lr": 0.01}})
        tracker.annotate(tags=["second"], notes="after", summary={"grade": "good", "limit": float("inf")})
        tracker.log_text("report", "all is well", alert="info")
        if rank == 0:
            print("second attempt")
            Path("tracker.pickle").write_bytes(pickle.dumps(tracker, protocol=0))
        tracker.finish()
    else:
        tracker.define_metric("loss", x="tokens", best="min")
        tracker.log_params({"shard": "b"} if rank else {}, any_rank=True)
        with tracker.phase("forward"):
            pass
        for step in range(4):
            log(step, 10)
            if step == 0:
                tracker.log_metrics({"grad": float("nan") if rank else 1}, 0)
                Path(f"model{rank}.pt").write_text("weights")
                tracker.log_artifact(f"model{rank}.pt", "model.pt")
                tracker.log_artifact("s3://bucket/data", "data", copy=False)
                tracker.log_text("plan", "four steps")
                print(f"rank {rank} is here", flush=True)
                tracker.flush()
                wait_for(lambda run: "system/nodes" in run.summary and run.console.count("is here") == 2)
        # A second point at a step, and one after an `all_reduce`.
        for value in (1, 2):
            tracker.log_metrics({"again": value}, 0)
            tracker.end_points()
        tracker.all_reduce()
        tracker.log_metrics({"again": 3}, 0)
        tracker.flush()
        wait_for(lambda run: run.findings and "findings/ranks" in run.images)
        tracker.finish("failed" if rank else "finished")
    dist.destroy_process_group()
"""
FORK = """
    from ranktrack import make_tracker

    with make_tracker(run_id="fork", fork="ranks@2", params={"opt": {"lr": 0.5}}) as tracker:
        tracker.log_metrics({"loss": 5}, 3)
"""
UPGRADED = """
    from ranktrack import make_tracker

    with make_tracker(run_id="format-1-partway") as tracker:
        tracker.log_metrics({"loss": 9}, 6)
"""
# Rank 1 never gets beyond step 3, so steps 3 to 5 stay provisional, as do `slow` and the histogram.
KILLED = """
    import time
    from pathlib import Path
    import torch.distributed as dist
    from ranktrack import make_tracker

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    tracker = make_tracker("ledger", params={"lr": 0.1}, diagnose=False)
    tracker.log_metrics({"slow": 7 + rank}, 0)
    tracker.log_histogram("weights", [1, 2 + rank], 0)
    time.sleep(2)
    for step in range(4 if rank else 6):
        tracker.log_metrics({"loss": step + rank}, step)
        if rank == 0:
            print("step", step, flush=True)
        while step == 3 and not Path("go-on").exists():
            time.sleep(0.05)
    time.sleep(999)
"""
LAUNCHED = """
    import numpy as np, wandb
    from torch.utils.tensorboard import SummaryWriter

    run = wandb.init(id="launched", project="released", name="tapped", tags=["w"], config={"lr": 0.1})
    writer = SummaryWriter("boards")
    wandb.define_metric("loss", summary="min")
    for step in range(3):
        wandb.log({"loss": 3 - step, "val": {"acc": step / 4}})
        writer.add_scalar("lr", 0.5**step, step)
    wandb.log({"samples": wandb.Table(columns=["text"], data=[["a"], ["b"]])})
    run.summary["grade"] = "good"
    writer.add_histogram("weights", np.array([1.0, 2.0]), 2)
    writer.add_image("digit", np.zeros((1, 2, 2), np.uint8), 2)
    writer.add_text("plan", "three steps")
    writer.close()
    print("done")
    wandb.finish()
"""


def prepare(folder):
    """Gives the jobs the "ledger" plugin and a neutral host name."""
    about = folder / "ledger-1.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: ledger\nVersion: 1\n")
    (about / "entry_points.txt").write_text(
        "[ranktrack.backends]\nledger = tests.support.ledger:LedgerBackend\n"
    )
    (folder / "sitecustomize.py").write_text("import socket\nsocket.gethostname = lambda: 'node'\n")
    isolate(os.environ)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ["PYTHONPATH"], str(ROOT)])
    os.environ["RANKTRACK_SYSTEM_METRICS"] = "0"


def make_killed(jobs):
    """The plugin confirms steps 0 to 2 and goes down. Then both ranks of this Slurm job are killed."""
    ledger = Ledger(jobs.folder / "ledger")
    run = jobs.folder / "runs/killed"
    script = jobs.script(KILLED, "train.py").name
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    env |= {"SLURM_JOB_ID": 4242, "RANKTRACK_RUN_ID": "killed"}
    for rank in range(2):
        jobs.start(sys.executable, script, env=env | {"RANK": rank, "LOCAL_RANK": rank})
    until(lambda: len(ledger.points("loss")) == 3 and "step 3" in ledger.console)
    (position,) = until(lambda: list(run.glob("delivery/ledger/*.json")))
    size = (run / "journal.jsonl").stat().st_size
    until(lambda: json.loads(position.read_text())["offset"] >= size)
    ledger.switch("down")
    (jobs.folder / "go-on").touch()
    until(lambda: len(read_run(run).metrics["loss"]) == 6 and "step 5" in read_run(run).console)
    jobs.clean_up()
    assert ledger.points("loss") == [(0, 0.5), (1, 1.5), (2, 2.5)]
    position.rename(position.with_stem("DESTINATION"))  # The hash is that of a path on this machine.
    position.with_suffix(".lock").unlink()


def make(jobs, target):
    runs = jobs.folder / "runs"
    make_killed(jobs)
    script = jobs.script(RANKS, "train.py").name
    jobs.run(*torchrun(), script)
    jobs.run(*torchrun(), script, env={"RESUMED": 1})
    jobs.run(sys.executable, jobs.script(FORK, "train.py").name)
    old = ROOT / "tests/data/format-1-partway"
    shutil.copytree(old, runs / old.name, ignore=shutil.ignore_patterns("delivery"))
    jobs.run(sys.executable, jobs.script(UPGRADED, "train.py").name)
    script = jobs.script(LAUNCHED, "train.py").name
    jobs.run(sys.executable, "-m", "ranktrack", "run", "--backend", "local", script)

    shutil.copytree(runs, target, ignore=shutil.ignore_patterns(".reserve"))
    pickled = (jobs.folder / "tracker.pickle").read_text()
    (target.parent / "tracker-0.2.0.pickle").write_text(pickled.replace(jobs.folder.name, "example"))
    for file in filter(Path.is_file, target.rglob("*")):
        for local in (jobs.folder, ROOT, sys.prefix):
            assert str(local).encode() not in file.read_bytes(), f"{file} names {local}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        jobs = Jobs(Path(folder))
        try:
            make(jobs, Path(sys.argv[1]))
        finally:
            jobs.clean_up()
