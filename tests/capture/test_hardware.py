"""System metrics are the job's own. The control groups are folders laid out as the kernel's are."""

from pathlib import Path

import psutil
import pytest

from ranktrack._capture.cgroups import CgroupUsage
from ranktrack._capture.gpus import visible_gpus

UUIDS = ["GPU-aa11", "GPU-ab22", "GPU-cc33"]


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2, 0", [2, 0]),
        ("1,7,2", [1]),
        ("GPU-cc33,GPU-ab", [2, 1]),
        ("GPU-a", []),
        ("MIG-dd44", []),
    ],
)
def test_only_the_visible_gpus_are_sampled(variable, expected):
    assert visible_gpus(variable, UUIDS) == expected


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")


SLURM_ON_VERSION_2 = {
    "proc/cgroup": "0::/job_7/step_0/task_1",
    "proc/mountinfo": "30 20 0:26 / tree rw shared:4 - cgroup2 cgroup2 rw",
    "tree/job_7/memory.max": 1000,
    "tree/job_7/memory.current": 900,
    "tree/job_7/memory.stat": "anon 250\nactive_file 50\ninactive_file 600",
    "tree/job_7/step_0/memory.max": 1000,
    "tree/job_7/step_0/memory.current": 10,
    "tree/job_7/step_0/cpuset.cpus.effective": "0,4-6",
    "tree/job_7/step_0/task_1/memory.max": "max",
    "tree/job_7/cpu.max": "max 100000",
}
DOCKER_ON_VERSION_1 = {
    "proc/cgroup": "4:memory:/docker/ab\n3:cpu,cpuacct:/docker/ab\n2:cpuset:/docker/ab\n0::/",
    "proc/mountinfo": "\n".join(
        f"30 20 0:26 /docker/ab {name} ro - cgroup cgroup rw,{name}"
        for name in ("cpuset", "cpu,cpuacct", "memory")
    ),
    "memory/memory.limit_in_bytes": 1000,
    "memory/memory.usage_in_bytes": 900,
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 650",
    "cpuset/cpuset.effective_cpus": "0,4-6",
    "cpu,cpuacct/cpu.cfs_quota_us": -1,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.fixture
def _eight_cpus(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_percent", lambda percpu: [10, 100, 100, 100, 20, 30, 40, 100])


@pytest.mark.usefixtures("_eight_cpus")
@pytest.mark.parametrize("files", [SLURM_ON_VERSION_2, DOCKER_ON_VERSION_1], ids=["slurm", "docker"])
def test_memory_and_cpus_are_those_that_the_job_was_given(files):
    write(files)
    assert CgroupUsage(Path("proc")).sample() == {"cpu_percent": 25, "memory_percent": 25}


@pytest.mark.usefixtures("_eight_cpus")
@pytest.mark.parametrize(
    ("files", "busy"),
    [
        (
            SLURM_ON_VERSION_2 | {"tree/job_7/cpu.max": "200000 100000"},
            {"tree/job_7/cpu.stat": f"usage_usec {10**12}"},
        ),
        (
            DOCKER_ON_VERSION_1 | {"cpu,cpuacct/cpu.cfs_quota_us": 200000},
            {"cpu,cpuacct/cpuacct.usage": 10**15},
        ),
    ],
    ids=["slurm", "docker"],
)
def test_under_a_quota_the_load_is_the_jobs_own_cpu_time(files, busy):
    write(files)
    usage = CgroupUsage(Path("proc"))
    write(busy)
    assert [usage.sample()["cpu_percent"] for _ in range(2)] == [100, 0]


@pytest.mark.usefixtures("_eight_cpus")
def test_without_control_groups_the_job_has_the_whole_node():
    sample = CgroupUsage(Path("nowhere")).sample()
    assert sample["cpu_percent"] == 62.5
    assert 0 < sample["memory_percent"] <= 100
