"""The findings about values, in a real job and in a very large simulated one."""

import json
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

from ranktrack import make_tracker, read_run
from ranktrack._cli.arguments import ranktrack
from ranktrack._coordinator.reducer.reducer import Reducer
from ranktrack._journal.read import series
from ranktrack._model import messages
from ranktrack._model.aggregations import MetricNames
from ranktrack._model.records import Finding
from tests.support.jobs import until
from tests.support.runs import the_run


@pytest.mark.slow
def test_a_ddp_job_with_bad_labels_on_one_rank_and_then_a_bad_batch_on_another(ranks):
    def work(rank):
        torch.manual_seed(rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with make_tracker() as tracker:
            for step in range(100):
                inputs = torch.randn(256, 8) * (math.nan if (rank, step) == (2, 80) else 1)
                loss = (model(inputs) - torch.randn(256, 1) * (4 if rank == 1 else 1)).square().mean()
                optimizer.zero_grad()
                loss.backward()
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                tracker.log_metrics({"grad_norm": norm, "loss": loss, "rank": rank}, step)
            if rank == 0:  # while the job is alive
                until(lambda: any(f.kind == "nonfinite" for f in read_run(tracker.run_dir).findings))
            dist.barrier()
        return tracker.run_dir

    folder = ranks(work, 4)[0]
    run = the_run()
    found = [f for f in run.findings if f.kind in ("nonfinite", "outlier") and f.key]
    assert [(f.key, f.step, f.ranks) for f in found if f.kind == "nonfinite" and f.ranks] == [
        ("loss", 80, (2,))
    ]
    assert [(f.key, f.ranks) for f in found if f.kind == "outlier"] == [("loss", (1,))]
    assert "\n80,2,nan\n" in run.texts["nonfinite/loss.csv"]
    assert series.read_extremes(folder, "loss").highest[:81].tolist() == [1] * 80 + [2]
    assert set(series.read_extremes(folder, "rank").lowest) == {0}


@pytest.mark.slow
def test_why_lists_troubles_as_they_began_and_not_as_they_were_found(ranks):
    def work(rank):
        with make_tracker() as tracker:
            for step in range(200):
                norm = math.nan if (step, rank) >= (100, 3) else 1
                tracker.log_metrics({"loss": 3 if rank == 1 else 1, "norm": norm}, step)
                tracker.check_same("weights", rank == 2 and step >= 20, step)
                tracker.check_same("scale", rank == 0 and step >= 180, step)
                if step == 110:
                    tracker.log_metrics({"val": math.nan}, 0)
                dist.barrier()
        return tracker.run_dir

    folder = ranks(work, 4)[0]
    found = json.loads(CliRunner().invoke(ranktrack, ["why", str(folder), "--json"]).stdout)["findings"]
    assert [(each["key"], each["ranks"]) for each in found if each["key"]] == [
        ("loss", [1]),
        ("weights", [2]),
        ("norm", [3]),
        ("val", []),
        ("scale", [0]),
    ]


@pytest.mark.slow
def test_one_faulty_rank_of_16384_is_named_in_a_few_lines():
    size = 16_384
    names = ["lr", "loss"]
    found = []
    reducer = Reducer(MetricNames(print), print)
    draw = np.random.default_rng(0)
    reducer.add(0, messages.NewKeys(tuple((name, "mean") for name in names)))
    ids = b"".join(messages.key_id(name, "mean") for name in names)
    hosts = {rank: f"node{rank // 8}" for rank in range(size)}
    for turn, steps in enumerate(np.arange(140.0).reshape(-1, 7)):
        rows = np.c_[steps, steps, np.ones(7), np.zeros((7, 2))].tobytes()
        values = draw.normal(2, 0.1, (size, 7, 2))
        values[777, :, 1] *= 2
        values[:, steps > 136, 1] = values[9001, steps == 136, 1] = math.nan
        for rank in range(size):
            reducer.add(rank, messages.Values("mean", 0, True, ids, rows, values[rank].tobytes()))
        reducer.collect(size, 10.0 * turn)
        found += reducer.values.take(hosts, 10.0 * turn, final=False)
    findings = [item for item in found if isinstance(item, Finding)]
    assert {(f.kind, f.ranks) for f in findings} == {("outlier", (777,)), ("nonfinite", (9001,))}
    assert all(len(f.text) < 400 for f in findings)
    assert all(len(item.text) < 3e6 for item in found)
