"""Calls that need W&B's server give the script what they give it without the launcher."""

import json

import pytest

from ranktrack import list_runs
from tests.run.common import LOCAL, launch
from tests.support import standin
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

RATES = {"one": 0.5, "crash": 0.25, "three": 0.125}


class Server(standin.Wandb):
    """Has a sweep with a trial for each of `RATES`, an artifact and a file."""

    def __init__(self):
        super().__init__()
        self._trials = [
            {"type": "run", "run_id": id, "args": {"lr": {"value": rate}, "net": {"value": {"depth": 4}}}}
            for id, rate in RATES.items()
        ]

    def answer(self, request):
        return (200, b"weights") if request.path == "/download" else super().answer(request)

    def _graphql(self, query, variables):
        if "upsertSweep" in query:
            return {"upsertSweep": {"sweep": {"name": "search", "project": standin.PROJECT}}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "a1"}}}
        if "agentHeartbeat" in query:
            commands = [self._trials.pop(0)] if self._trials else []
            return {"agentHeartbeat": {"agent": {"id": "a1"}, "commands": json.dumps(commands)}}
        if "query ArtifactMembershipByName" in query:
            where = {"__typename": "ArtifactSequence", "name": "data", "project": standin.PROJECT}
            found = {"id": "m1", "versionIndex": 0, "createdAt": "2020-01-01T00:00:00", "aliases": []}
            about = {"id": "a1", **standin.COMMITTED, "description": "{entity}/{project}".format(**variables)}
            found |= {"artifactCollection": where, "artifact": about}
            return {"project": {"artifactCollectionMembership": found}}
        if "query RunFiles" in query:
            file = {"name": "model.bin", "url": f"{self.url}/download", "md5": "m", "sizeBytes": 7}
            files = {"edges": [{"node": file}], "pageInfo": {"hasNextPage": False}}
            return {"project": {"run": {"fileCount": 1, "files": files}}}
        return super()._graphql(query, variables)


SWEEP = """
import argparse
import wandb
from wandb.agents.pyagent import Agent

def trial():
    run = wandb.init(project="ignored", id="ignored", config={"lr": 1, "net": {"depth": 2, "width": 3}})
    wandb.config.update(argparse.Namespace(lr=2, seed=7))
    wandb.config.lr = 3
    wandb.log({"loss": wandb.config.lr * 2})
    print("trial", run.sweep_id, run.id, dict(wandb.config))
    if run.id == "crash":
        raise ValueError("a bad trial")

Agent.HEARTBEAT_SLEEP_SECONDS = 0.1
sweep = wandb.sweep({"method": "grid", "parameters": {"lr": {"values": [1]}}}, project="project")
wandb.agent(sweep, trial, count=3)
"""


def trials(job):
    return [line for line in job.output.splitlines() if line.startswith("trial search ")]


def test_each_trial_of_a_sweep_is_a_run_with_the_sweeps_values(jobs):
    with Server() as server:
        alone = jobs.python(SWEEP, env=server.env)
    with Server() as server:
        job = launch(jobs, SWEEP, env=server.env)

    assert trials(job) == trials(alone)
    assert len(trials(job)) == len(RATES)
    for runs, from_sweep in [(list_runs(), {}), (server.runs(), {"net": {"depth": 4}})]:
        assert {run.id: (run.project, run.status, run.params, run.metrics["loss"]) for run in runs} == {
            id: (
                "project",
                "failed" if id == "crash" else "finished",
                {"lr": rate, "net.depth": 4, "net.width": 3, "seed": 7} | from_sweep,
                [(0, rate * 2)],
            )
            for id, rate in RATES.items()
        }


def test_a_sweep_that_gets_no_results_is_reported(jobs):
    with Server() as server:
        job = launch(jobs, SWEEP, env=LOCAL | server.env)

    assert ({run.id: run.params["lr"] for run in list_runs()}, server.runs()) == (RATES, [])
    assert job.output.count("the sweep gets no results") == 1


EARLIER = """
import wandb

with wandb.init(project="project", id="earlier") as run:
    run.log({"score": 0.75})
"""

FETCH = """
import wandb

run = wandb.init(project="project", config={"set": "wandb-artifact://team/project/data:v0"})
for _ in range(2):
    artifact = run.use_artifact("data:v0")
assert (artifact.name, artifact.description) == ("data:v0", "team/project")
assert run.config["set"].name == "data:v0"
assert wandb.Api().run("team/project/earlier").summary["score"] == 0.75
assert wandb.restore("model.bin", run_path="team/project/earlier").read() == "weights"
"""


def test_artifacts_runs_and_files_are_fetched_from_wandb_whatever_the_backend(jobs):
    with Server() as server:
        jobs.python(EARLIER, env=server.env)
        job = launch(jobs, FETCH, env=LOCAL | server.env)

    assert [run.id for run in server.runs()] == ["earlier"]
    assert the_run().params == {"set": "wandb-artifact://team/project/data:v0"}
    assert job.output.count("use_artifact fetches") == 1


CONTINUED = """
import wandb

try:
    wandb.init(project="project", id="earlier", resume="never")
except wandb.UsageError:
    run = wandb.init(project="project", id="earlier", resume="must")
assert (run.resumed, run.summary["score"], run.path) == (True, 0.75, "team/project/earlier")
run.log({"score": 1})
"""


def test_a_run_that_only_wandb_knows_is_resumed(jobs):
    with Server() as server:
        jobs.python(EARLIER, env=server.env)
        launch(jobs, CONTINUED, env=server.env)

    assert (the_run().id, the_run().metrics) == ("earlier", {"score": [(1, 1)]})
    assert [(run.id, run.metrics["score"][-1]) for run in server.runs()] == [("earlier", (1, 1))]
