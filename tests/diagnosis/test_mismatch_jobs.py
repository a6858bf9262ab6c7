"""`phase`, `check_same` and `mismatch` on real ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranktrack import make_tracker
from tests.support.jobs import GIT
from tests.support.runs import the_run

pytestmark = pytest.mark.slow


def test_a_ddp_job_names_the_ranks_whose_weights_param_and_commit_differ(ranks, tmp_path):
    for name in ("usual", "odd"):
        subprocess.run([*GIT, "init", "-q", name], check=True, timeout=30)
        subprocess.run(
            [*GIT, "-C", name, "commit", "-q", "--allow-empty", "-m", name], check=True, timeout=30
        )

    def work(rank):
        sys.argv, os.environ["LOCAL_RANK"] = [""], str(int(rank == 1))
        os.chdir("odd" if rank == 3 else "usual")
        params = {"lr": 0.2 if rank == 1 else 0.1, "rank": rank, "api_key": f"secret-{rank == 2}-0123456789"}
        layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with make_tracker(params=params, dir=tmp_path / "runs") as tracker:
            for step in range(6):
                with tracker.phase("data"):
                    batch = torch.rand(4, 3) + rank
                with tracker.phase("step"):
                    model(batch).square().mean().backward()
                    optimizer.step()
                if (rank, step) == (2, 3):
                    layers[0].bias.data[1] += 1e-3
                if rank == 0:
                    with tracker.phase("eval"):
                        tracker.check_same("alone", step, step)
                tracker.check_same("model", model, step)
                tracker.log_metrics({"loss": rank})
                assert tracker.all_reduce() == {"loss": 1.5}
            totals = tracker._session.phases.totals()
        os.chdir(tmp_path)
        return totals

    totals = ranks(work, 4)
    run = the_run()
    found = {each.key: (each.ranks, each.step) for each in run.findings if each.kind == "mismatch"}
    assert found.pop("replicas") == ((2,), None)  # The comparison at the end needs no call.
    assert found == {"lr": ((1,), None), "git_commit": ((3,), None), "model": ((2,), 3)}
    assert any("the first parameter that differs is module.0.bias" in each.text for each in run.findings)
    assert run.metrics["loss"] == [(step, 1.5) for step in range(6)]
    for key in ("time/data", "time/step", "time/eval"):
        assert [step for step, _ in run.metrics[key]] == list(range(6))
    mean = sum(its["step"].seconds for its in totals) / 4
    assert sum(value for _, value in run.metrics["time/step"]) == pytest.approx(mean)
    assert b"0123456789" not in b"".join(
        path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()
    )


def test_versions_are_stored_and_compared_when_torch_is_imported_after_the_tracker_is_made(ranks):
    def work(rank):
        version = sys.modules.pop("torch.version")
        version.__version__ = "2.0.1" if rank == 1 else "2.0.0"
        with make_tracker():
            dist.barrier()
            sys.modules["torch.version"] = version

    ranks(work, 3)
    run = the_run()
    assert [(each.key, each.ranks) for each in run.findings if each.kind == "mismatch"] == [
        ("versions", (1,))
    ]
    assert (run.provenance["torch"], run.provenance["cuda"]) == ("2.0.0", torch.version.cuda or "none")
    assert ("nccl" in run.provenance) == dist.is_nccl_available()


def test_shards_are_not_compared_and_that_is_said(ranks):
    def work(rank):
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

        mesh = init_device_mesh("cpu", (2,))
        partly = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
        fully_shard(partly[0], mesh=mesh)
        with make_tracker() as tracker:
            tracker.check_same("partly", partly, 0)
            for original in (False, True):
                linear, cpu = torch.nn.Linear(4, 4), torch.device("cpu")
                flat = FullyShardedDataParallel(linear, device_id=cpu, use_orig_params=original)
                tracker.check_same(f"flat {original}", flat, 0)
            tracker.check_same("sparse", torch.eye(3).to_sparse(), 0)
            tracker.check_same("replica", DTensor.from_local(torch.ones(2) * rank, mesh, [Replicate()]), 0)

    ranks(work)
    assert [(each.key, each.ranks) for each in the_run().findings] == [("replica", ())]
    for said in (
        "leaves out 2 parameters of 'partly'",
        "cannot compare 'flat False', which is sharded",
        "cannot compare 'flat True', which is sharded",
        "skipped 'sparse'",
    ):
        assert said in ranks.output(1)
