"""A tracker finds its rank in a launcher's variables, in its arguments or in the process group."""

import os

import pytest
import torch.distributed as dist

from ranktrack import TrackerError, list_runs, make_tracker
from ranktrack._runtime import timeouts
from tests.support.jobs import free_port, until
from tests.support.runs import the_run

STEP = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}
SHELL = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_ID": "0", "SLURM_LOCALID": "0"}


def lightning(local_rank, node, world_size):
    return {"LOCAL_RANK": str(local_rank), "NODE_RANK": str(node), "WORLD_SIZE": str(world_size)}


@pytest.fixture
def variables(monkeypatch):
    return lambda values: [monkeypatch.setenv(*item) for item in values.items()]


@pytest.mark.parametrize(
    ("given", "rank", "world_size"),
    [
        ({}, 0, 1),
        ({"RANK": "3", "WORLD_SIZE": "8", "LOCAL_RANK": "0"}, 3, 8),
        ({"RANK": "-1", "LOCAL_RANK": "-1"}, 0, 1),
        ({"RANK": ""}, 0, 1),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_RANK": "2"}, 2, 4),
        ({"PMI_RANK": "2", "PMI_SIZE": "4"}, 2, 4),
        ({"PMI_ID": "2"}, 2, 3),
        ({"MV2_COMM_WORLD_RANK": "1", "MV2_COMM_WORLD_SIZE": "4"}, 1, 4),
        ({"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "6"}, 1, 6),
        ({"PMIX_RANK": "5"}, 5, 6),
        ({"PALS_RANKID": "5"}, 5, 6),
        (STEP, 1, 2),
        ({**STEP, "PMIX_RANK": "1", "SLURM_STEP_NUM_TASKS": "4"}, 1, 4),
        ({**STEP, "RANK": "0", "WORLD_SIZE": "4"}, 0, 4),
        ({**STEP, "OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4"}, 0, 4),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, 0, 1),
        ({**STEP, "SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290"}, 0, 1),
        ({**STEP, "SLURM_LOCALID": "1", "LOCAL_RANK": "0"}, 1, 2),
        ({**STEP, "SLURM_LOCALID": "1", "LOCAL_RANK": "1"}, 1, 2),
        ({**STEP, "SLURM_LOCALID": "1", **lightning(0, 0, 2)}, 1, 2),
        ({**STEP, "SLURM_LOCALID": "1", **lightning(1, 0, 2)}, 1, 2),
        ({**STEP, "SLURM_LOCALID": "0", **lightning(0, 1, 2)}, 1, 2),
        ({**STEP, "LOCAL_RANK": "first"}, 1, 2),
        ({**SHELL, "LOCAL_RANK": "0"}, 0, 1),
        ({**SHELL, "WORLD_SIZE": "2"}, 0, 1),
        ({"RANK": "3", **lightning(1, 1, 4)}, 3, 4),
        ({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "3"}, 0, 1),
        ({"RANK": "1", **lightning(1, 1, 4), "TORCHELASTIC_RUN_ID": "none"}, 1, 4),
    ],
)
def test_each_launchers_variables_give_the_global_rank(variables, given, rank, world_size):
    variables(given)
    tracker = make_tracker("disabled")
    assert (tracker.rank, tracker.world_size, tracker.is_writer) == (rank, world_size, rank == 0)


@pytest.mark.parametrize(
    "given",
    [
        pytest.param({**SHELL, **lightning(1, 0, 2)}, id="srun's shell"),
        pytest.param({**SHELL, **lightning(0, 0, 2)}, id="srun's shell, the parent"),
        pytest.param({**SHELL, "LOCAL_RANK": "1"}, id="srun's shell, only a local rank"),
        pytest.param({**STEP, "SLURM_PROCID": "0", **lightning(1, 0, 2)}, id="srun's shell with two tasks"),
        pytest.param({**STEP, **lightning(0, 1, 4)}, id="a task per node"),
        pytest.param({**STEP, "PMIX_RANK": "1", **lightning(1, 1, 4)}, id="a task per node, with PMIx"),
        pytest.param({"OMPI_COMM_WORLD_RANK": "0", **lightning(1, 0, 2)}, id="mpirun"),
        pytest.param({"PALS_RANKID": "2", **lightning(1, 2, 6)}, id="a launcher without a size"),
        pytest.param({"RANK": "0", **lightning(1, 0, 4)}, id="RANK is the first node"),
        pytest.param({"RANK": "1", **lightning(1, 1, 4)}, id="RANK is the second node"),
    ],
)
def test_a_rank_that_was_inherited_through_an_inner_launcher_is_not_believed(variables, given):
    variables(given)
    with pytest.raises(TrackerError, match="pass rank="):
        _ = make_tracker("disabled").rank


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"RANK": "zero"}, "RANK='zero'"),
        ({"RANK": "0", "WORLD_SIZE": "2.5"}, "WORLD_SIZE='2.5'"),
        ({"PMI_RANK": "4", "PMI_SIZE": "4"}, "PMI_RANK=4 must be below PMI_SIZE=4"),
        ({**STEP, "SLURM_PROCID": "-2"}, "SLURM_PROCID='-2'"),
    ],
)
def test_a_malformed_variable_is_named(variables, given, message):
    variables(given)
    with pytest.raises(TrackerError, match=message):
        make_tracker()


def test_the_argument_beats_the_variables(variables):
    variables({"RANK": "1", "WORLD_SIZE": "2"})
    assert make_tracker("disabled", rank=0).is_writer


@pytest.mark.slow
def test_the_group_corrects_a_rank_that_was_only_the_nodes_number(ranks):
    port = free_port()

    def work(rank):
        os.environ.update(RANK=str(min(rank, 1)), WORLD_SIZE="2")
        with make_tracker() as tracker:
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
            tracker.log_metrics({"a": rank}, 0)
            return tracker.rank, tracker.world_size

    assert ranks(work, 3, None) == [(0, 3), (1, 3), (2, 3)]
    assert (the_run().status, the_run().metrics) == ("finished", {"a": [(0, 1)]})


def test_a_local_rank_is_never_taken_for_a_global_one(variables, tmp_path):
    variables({"LOCAL_RANK": "1"})
    (tmp_path / "model.pt").write_text("first")
    with make_tracker(params={"lr": 1}) as tracker:
        with pytest.raises(TrackerError, match="pass rank="):
            _ = tracker.is_writer
        tracker.log_metrics({"a": 1})
        tracker.log_artifact("model.pt")
        (tmp_path / "model.pt").write_text("second")
        assert not (tmp_path / "runs").exists()
        tracker.flush()
        assert (tracker.rank, tracker.world_size) == (0, 1)
    run = the_run()
    assert (run.params, run.metrics, run.artifacts["model.pt"].read_text()) == (
        {"lr": 1},
        {"a": [(0, 1)]},
        "first",
    )


def test_without_a_group_the_choice_is_made_some_time_after_the_first_metric(variables, monkeypatch):
    variables({"LOCAL_RANK": "0"})
    monkeypatch.setattr(timeouts, "WORKER_GROUP", 0.1)
    with make_tracker() as tracker:
        tracker.log_metrics({"a": 1})
        assert until(lambda: tracker.run_dir).is_dir()


@pytest.mark.slow
def test_ranks_that_never_form_a_group_have_a_run_and_a_warning_each(ranks):
    def work(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        with make_tracker() as tracker:
            tracker.log_metrics({"a": rank + 1}, 0)

    ranks(work, backend=None)
    assert sorted(run.metrics["a"] for run in list_runs()) == [[(0, 1)], [(0, 2)]]
    assert ranks.output(0).count("not reduced") == 1
    assert ranks.output(1).count("a run of its own") == 1
