"""The trainer finds its rank, its master and its GPU in each launcher's variables."""

import pytest

from ranktrack import TrackerError
from ranktrack_integrations._trainer.launch import RankLayout, find_gpu, find_layout, find_master

SRUN = {
    "SLURM_PROCID": "5",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


@pytest.mark.parametrize(
    ("environ", "layout"),
    [
        pytest.param({}, (0, 1, 0, 1), id="nothing"),
        pytest.param({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (0, 1, 0, 1), id="sbatch without srun"),
        pytest.param({"RANK": "-1", "WORLD_SIZE": "1"}, (0, 1, 0, 1), id="not distributed"),
        pytest.param({**SRUN, "SLURM_STEP_ID": "4294967290"}, (0, 1, 0, 1), id="salloc's shell"),
        pytest.param({"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "6"}, (1, 6, 0, 1), id="jsrun"),
        pytest.param(SRUN, (5, 11, 1, 4), id="srun"),
        pytest.param({**SRUN, "PMI_RANK": "5", "PMI_SIZE": "11"}, (5, 11, 1, 4), id="srun with pmi2"),
        pytest.param({**SRUN, **TORCHRUN}, (3, 4, 1, 2), id="torchrun inside srun"),
        pytest.param({**SRUN, **HYDRA}, (3, 4, 1, 2), id="mpich inside srun"),
    ],
)
def test_the_innermost_launcher_gives_the_rank(environ, layout):
    assert find_layout(environ) == layout


def test_a_rank_that_is_no_number_is_named():
    with pytest.raises(TrackerError, match=r"RANK.*'first'"):
        find_layout({**TORCHRUN, "RANK": "first"})


def test_two_jobs_on_one_node_meet_on_different_ports():
    first, second = (find_master({"SLURM_JOB_ID": job}, RankLayout(0, 2, 0, 2)) for job in "12")
    assert first[0] == second[0] == "127.0.0.1"
    assert first[1] != second[1]


def test_mpi_on_several_nodes_needs_to_be_told_the_host():
    with pytest.raises(TrackerError, match="MASTER_ADDR"):
        find_master({}, RankLayout(0, 4, 0, 2))
    assert find_master({"MASTER_ADDR": "a", "MASTER_PORT": "7"}, RankLayout(0, 4, 0, 2)) == ("a", "7")


@pytest.mark.parametrize(
    ("environ", "gpus", "chosen"),
    [
        ({}, 0, [None, None]),
        ({}, 1, [None, None]),
        ({}, 8, [0, 1]),
        ({"SLURM_GPUS_PER_TASK": "1"}, 1, [0, 0]),
    ],
)
def test_either_every_rank_has_its_own_gpu_or_none_has(environ, gpus, chosen):
    assert [find_gpu(environ, RankLayout(rank, 2, rank, 2), gpus) for rank in (0, 1)] == chosen


def test_ranks_that_could_not_agree_are_stopped():
    with pytest.raises(TrackerError, match="PALS_RANKID is set"):
        find_layout({"PALS_RANKID": "1"})
    with pytest.raises(TrackerError, match="LOCAL_WORLD_SIZE"):
        find_gpu({}, find_layout({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}), 1)
