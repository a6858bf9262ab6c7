"""A job is killed, rolled back and forked, and every backend shows it."""

import time

import pytest

from ranktrack import make_tracker, read_run
from tests.backends.places import ONLINE
from tests.support.jobs import until


@pytest.mark.slow
def test_a_killed_job_is_rolled_back_and_forked_twice_on_all_backends(places, ranks, monkeypatch):
    everywhere = [places(name) for name in (*ONLINE, "tensorboard")]
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "140")

    def job(losses, rewind=None, hang=False, **arguments):
        def work(rank):
            with make_tracker("comet,mlflow,wandb,tensorboard", project="p", **arguments) as tracker:
                tracker.define_metric("loss", best="min")
                if rewind is not None:
                    tracker.rewind(rewind)
                for loss in losses:
                    tracker.log_metrics({"loss": loss + 2 * rank - 1})
                tracker.flush()
                time.sleep(600 * hang)

        return work

    ranks.start(job([9, 8, 7, 2, 1], hang=True, run_id="a", name="a", params={"lr": 1, "seed": 0}))
    for place in everywhere:
        until(lambda place=place: time.sleep(0.5) or [r for r in place.read() if r.metrics], timeout=180)
    until(lambda: read_run("runs/a").summary.get("loss") == 1)
    for process in ranks.processes:
        process.kill()
    ranks.exit_codes()
    ranks(job([5], rewind=2, run_id="a", params={"lr": 2}))
    ranks(job([4], fork="a@3", run_id="b", name="b", params={"lr": 3}))
    ranks(job([6], fork="b@1", run_id="c", name="c"))

    lines = {"a": [9, 8, 7, 5], "b": [9, 8, 7, 5, 4], "c": [9, 8, 6]}
    assert {name: read_run(f"runs/{name}").series("loss").values.tolist() for name in lines} == lines
    for place in everywhere:
        runs = {run.name: run for run in place.read()}
        assert {name: run.status for name, run in runs.items()} == dict.fromkeys(lines, "finished")
        assert [float(runs[name].params["lr"]) for name in lines] == [2, 3, 3]
        assert [runs[name].provenance.get("parent") for name in lines] == [None, "a@3", "b@1"]
        assert [runs[name].summary["loss.best"] for name in lines] == [5, 4, 6]
        last_step = 4 if place.name == "mlflow" else 3  # Its list of runs shows the highest step.
        assert (runs["a"].summary["loss.last"], runs["a"].metrics["loss"][-1]) == (5, (last_step, 5))
        for name in "bc":
            assert runs[name].metrics["loss"] == list(enumerate(lines[name]))
            assert float(runs[name].params["seed"]) == 0

    from mlflow import MlflowClient

    client = MlflowClient()
    a, b, _ = client.search_runs([client.get_experiment_by_name("p").experiment_id], order_by=["run_name"])
    assert (a.data.params["lr"], a.data.tags["ranktrack.current.lr"], b.data.params["lr"]) == ("1", "2", "3")
