"""Real jobs run short of real limits, and have faulty stand-in GPUs.

The readings are real, but the clock of their history moves only when a test says so.
"""

import contextlib
import json
import os
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ranktrack import make_tracker
from ranktrack._capture import hardware, usage
from ranktrack._capture.disks import Disks, Places
from ranktrack._journal.diagnosis_files import read_ranks
from ranktrack._model.resources import GPU_FAULT, Usage, who_used
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import Warnings
from tests.cli.conftest import cli  # noqa: F401
from tests.support import gpu
from tests.support.jobs import until
from tests.support.limits import MB, memory_group, small_disk
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

GB = 1 << 30


class Clock:
    def __init__(self):
        self.now = 0.0
        timeouts.HARDWARE_FIRST_SAMPLE = 0
        timeouts.HARDWARE_TICK = 0.1
        usage.time = SimpleNamespace(monotonic=lambda: self.now, thread_time=time.thread_time)

    def advance(self, tracker, seconds):
        """Moves on together with the other ranks, once each has taken a whole reading."""
        sampler = tracker._worker.collectors._sampler
        dist.barrier()
        self.now += seconds
        ticks = sampler._ticks
        until(lambda: sampler._ticks > ticks + 1)
        dist.barrier()


def found():
    return {finding.key: finding for finding in the_run().findings if finding.kind == "resource"}


def states():
    snapshot = next(filter(None, map(read_ranks, Path("runs").glob("*/"))), None)
    return snapshot.states if snapshot else []


def room():
    used, limit = usage.MemoryLimits().tightest()
    return limit - used


def start_copying_worker(size):
    """Forks a worker that shares `size` bytes. The result has it write to the next so many of them."""
    shared = bytearray(b"1") * size
    ours, theirs = torch.multiprocessing.Pipe()
    if os.fork() == 0:
        ours.close()
        try:
            copied = 0
            while True:
                amount = theirs.recv()
                shared[copied : copied + amount : 4096] = bytes(amount // 4096)
                copied += amount
                theirs.send(None)
        finally:
            os._exit(0)

    def copy(amount):
        ours.send(amount)
        ours.recv()
        assert shared[0] == ord("1")

    return copy


def test_a_worker_that_copies_pages_and_a_growing_file_are_traced_to_their_ranks(ranks, tmp_path, cli):  # noqa: F811
    def work(rank):
        clock = Clock()
        copy = start_copying_worker(300 * MB) if rank == 2 else None
        if rank:
            entrance.write_text("0")
        if copy:
            worker = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()[0]
            entrance.write_text(worker)
        with make_tracker(dir=tmp_path / "runs") as tracker, (disk / f"{rank}.log").open("wb", 0) as log:
            for _ in range(2):
                clock.advance(tracker, 1000)
            ballast = b"1" * (room() - 300 * MB) if rank == 1 else None
            clock.advance(tracker, 1000)
            for step in range(9):
                if copy:
                    copy(max(0, room() // MB - 30 * (9 - step)) * MB)
                if rank == 1:
                    log.write(bytes(104 << 10))
                if rank == 0:
                    for number in range(10):
                        (disk / f"{step}-{number}").touch()
                clock.advance(tracker, 40)
        del ballast

    with memory_group(450 * MB) as group, small_disk(tmp_path / "disk", MB, inodes=104) as disk:
        entrance = group.entrance
        ranks(work, size=3)
    findings = found()
    assert {key: finding.ranks for key, finding in findings.items()} == {
        "host_memory": (2,),
        f"disk:{disk}": (1,),
        f"inodes:{disk}": (),
    }
    assert "host memory will run out in about" in ranks.output(0)
    assert "of 450 MiB" in cli("ranks", "latest").stdout
    shown = json.loads(cli("ranks", "latest", "--json").stdout)
    assert shown["nodes"][0]["resources"][f"disk:{disk}"]["used"] == 936 << 10
    memory = [each["usage"]["resources"]["host_memory"]["own"] for each in shown["ranks"]]
    assert 480 * MB < memory[2] - memory[0] < 650 * MB, "the shared pages count once, and their copies too"


def test_after_a_sudden_leak_the_last_readings_say_who_held_the_memory(ranks):
    def has_seen_the_leak():
        gauges = [state.usage.gauge("host_memory") for state in states()[1:] if state.usage]
        return gauges and gauges[0].used > 100 * MB

    def work(rank):
        timeouts.HARDWARE_TICK = 10**6
        if rank == 1:
            entrance.write_text("0")
        with make_tracker():
            until(lambda: sum(bool(state.usage) for state in states()) == 2)
            leak = [b"1" * (rank * 120 * MB)]
            until(has_seen_the_leak)
            leak.append(b"1" * (rank * 120 * MB))
            time.sleep(300)

    with memory_group(200 * MB) as group:
        entrance = group.entrance
        ranks.start(work)
        until(lambda: not ranks.processes[1].is_alive())
        assert (ranks.processes[1].exitcode, group.kills) == (-signal.SIGKILL, 1)
    lines = who_used("host_memory", 1, states(), time.time())
    assert "of 200 MiB in use" in lines[0]
    assert lines[1].startswith("rank 1 held")
    assert "after growing by" in lines[1]


def test_a_gpus_faults_and_its_leak_are_those_of_the_rank_that_has_it(ranks):
    def work(rank):
        clock = Clock()
        kept = [torch.empty(20 * MB, dtype=torch.uint8, device="cuda")]
        if rank == 0:
            gpu.set_state(0, ecc_errors=7)  # These are from before the job.
        dist.barrier()
        with make_tracker() as tracker:
            clock.advance(tracker, 10)
            for step in range(1, 10):
                if rank == 0:
                    kept.append(torch.empty(20 * MB, dtype=torch.uint8, device="cuda"))
                    gpu.set_state(0, memory_used=80 * GB - (10 - step) * 20 * MB)
                clock.advance(tracker, 40)
                if step == 1 and rank == 0:
                    gpu.report_xid(0, 31)  # That is a program's bad address.
                    gpu.report_xid(5, 79)  # No rank uses that GPU.
                    gpu.report_xid(1, 48)
                    gpu.set_state(1, ecc_errors=1)
                    gpu.set_state(2, lost=True)
        return [thread for thread in gpu.background_calls() if thread.endswith("hardware")]

    assert ranks(work, size=3, backend="cpu:gloo,cuda:nccl") == [[]] * 3
    findings = found()
    assert {key: finding.ranks for key, finding in findings.items()} == {
        "gpu_memory": (0,),
        GPU_FAULT: (1, 2),
    }
    for words in ("GPU 1 of rank 1", "Xid 48", "uncorrectable ECC", "GPU 2 of rank 2", "is lost"):
        assert words in findings[GPU_FAULT].text


def test_the_disks_that_a_job_names_or_has_in_its_folder_are_followed(tmp_path):
    cwd = tmp_path / "work"
    likely = [cwd / "mounted here", tmp_path / "linked", tmp_path / "named"]
    with contextlib.ExitStack() as stack:
        for folder in [*likely, tmp_path / "other"]:
            stack.enter_context(small_disk(folder, MB))
        (cwd / "link").symlink_to(tmp_path / "linked")
        (tmp_path / "other/script.py").touch()
        disks = Disks(cwd / "runs", lambda name, call: call())
        disks.follow_likely(cwd, [f"{tmp_path}/other/script.py", f"--out={tmp_path}/named/new/run", "a/\0"])
        keys = {gauge.key for gauge in disks.read({}) if gauge.key.startswith(f"disk:{tmp_path}/")}
    assert keys == {f"disk:{folder}" for folder in likely}


def test_a_file_system_that_hangs_holds_up_no_other_reading(tmp_path, monkeypatch):
    thawed = threading.Event()
    statvfs = os.statvfs
    asked = []

    def hang_on_shared_memory(mount):
        if mount == "/dev/shm":
            asked.append(mount)
            thawed.wait()
        return statvfs(mount)

    def has_reported(kind):
        sampler.update(leads_node=True)
        return any(gauge.kind == kind for each in reports for gauge in each.gauges)

    monkeypatch.setattr(os, "statvfs", hang_on_shared_memory)
    monkeypatch.setattr(timeouts, "HARDWARE_TICK", 0.1)
    monkeypatch.setattr(hardware, "_STUCK_SECONDS", 0.5)
    reports: list[Usage] = []
    folders = Places(tmp_path, tmp_path)
    sampler = hardware.HardwareSampler(
        reports.append, Warnings(), folders, system_metrics=False, diagnose=True
    )
    try:
        until(lambda: has_reported("host_memory") and has_reported("disk") and len(reports) > 1)
        assert len(asked) == 1
        thawed.set()
        until(lambda: has_reported("shared_memory"))
    finally:
        thawed.set()
        sampler.stop()
    until(lambda: not any(thread.name == "ranktrack-hardware" for thread in threading.enumerate()))
