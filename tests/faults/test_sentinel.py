"""Deaths that Python does not see, and the harm that watching for them must not do."""

import contextlib
import ctypes
import datetime
import faulthandler
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import ranktrack
from ranktrack._journal import causes, layout
from ranktrack._journal.read import summary
from ranktrack._journal.read.replay import Replay
from ranktrack._model.entries import CauseEntry
from ranktrack._worker.sentinel import link, report
from ranktrack._worker.sentinel.process import Death, Watch, count_memory_kills
from tests.support.jobs import until
from tests.support.limits import MB, memory_group, small_disk

SECRET = "correct-horse-battery-9"
WATCH = Watch(1, True, True, b"", 0.0, None, b"", (), 0xEF, 0xAB, None)
DUMP = """Fatal Python error: Aborted

Thread 0x00000000000000ab (most recent call first):
  File "/job/train.py", line 7 in step
  File "/job/train.py", line 20 in <module>
  File "<frozen runpy>", line 88 in _run_code
"""


def folder_of_run():
    (folder,) = Path("runs").glob("[!.]*")
    return folder


def contents():
    return Replay(folder_of_run()).advance().contents


def cause_on(rank, attempt=-1):
    """Waits for a rank's own cause, as opposed to rank 0's guess that it has vanished."""

    def find():
        found = contents().causes_of(attempt)
        return next((each for each in found if each.rank == rank and "vanished" not in each.text), None)

    return until(find)


def helpers_of(jobs, script):
    found = []
    for each in jobs.alive():
        with contextlib.suppress(psutil.Error):
            if any(word.endswith(script) for word in each.cmdline()[:4]):
                found.append(each)
    return found


def decode():
    ctypes.string_at(0)


def abort_in_c(text):
    os.write(2, text.encode())
    os.abort()


def lead_stderr_into_a_pipe():
    """Makes descriptor 2 a pipe, as srun and mpirun do."""
    os.dup2(subprocess.Popen(["cat"], stdin=subprocess.PIPE).stdin.fileno(), 2)


@pytest.mark.parametrize(
    ("status", "is_out_of_memory", "reason", "begins"),
    [
        (signal.SIGKILL, True, "host_memory", "killed for lack of memory"),
        (None, True, "host_memory", "killed for lack of memory"),
        (signal.SIGKILL, False, "lost", "killed by SIGKILL"),
        (None, False, "lost", "died without a word"),
        (signal.SIGBUS, True, "native_crash", "SIGBUS"),
        (signal.SIGSEGV | 0x80, False, "native_crash", "SIGSEGV"),
        (signal.SIGXCPU, False, "signal", "killed by SIGXCPU"),
        (3 << 8, True, "exception", "exited with status 3"),
    ],
)
def test_the_status_decides_before_the_count_of_kills(status, is_out_of_memory, reason, begins):
    cause = report.cause_of(Death(1.0, status, "", "", is_out_of_memory), WATCH)
    assert cause.reason == reason
    assert cause.text.startswith(begins)


def test_other_ranks_words_and_dumps_in_a_shared_file_are_not_this_ranks():
    others = DUMP.replace("ab (", "cd (").replace("step", "other")
    output = f"[rank0]: CUDA error: misaligned address\n[rank1]: bad size\n{DUMP}{others}gloo Read error\n"
    cause = report.cause_of(Death(1.0, None, "", output, False), WATCH)
    assert (cause.reason, cause.where) == ("native_crash", "train.py:7 in step")
    assert cause.text.startswith("SIGABRT")
    assert "runpy" not in cause.text
    assert cause.text.endswith("leads:\n[rank1]: bad size\n")


@pytest.mark.parametrize(
    "text", ["low 0\noom 9\noom_kill 2\noom_group_kill 7", "oom_kill_disable 0\noom_kill 2"]
)
def test_kills_are_counted_in_both_versions_of_cgroups(text):
    Path("counter").write_text(text)
    assert count_memory_kills("counter") == 2


def test_a_cause_stays_with_its_attempt_through_a_restart_a_move_and_rm():
    for _ in range(2):
        with pytest.raises(ValueError, match="late"), ranktrack.make_tracker(run_id="run"):
            raise ValueError("late")
    first = contents().attempts[0].began
    for rank in range(100):
        causes.leave(folder_of_run(), first, CauseEntry("failed", "SIGSEGV", first + rank / 1e6, rank + 1))
    folder = folder_of_run().rename("runs/moved")

    assert contents().cause(False, 0).text == "SIGSEGV"
    assert "late" in contents().cause(False, 1).text
    assert len(causes.names(folder)) == 32
    assert layout.other_files(folder) == []
    layout.remove_own(folder)
    assert list(folder.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("has_own_faulthandler", [False, True])
def test_a_segfault_of_the_only_rank_has_its_signal_and_line(ranks, has_own_faulthandler):
    def work(rank):
        tracker = ranktrack.make_tracker()
        if has_own_faulthandler and not faulthandler.is_enabled():
            faulthandler.enable()
        child = os.fork()
        if not child:
            os.abort()
        os.waitpid(child, 0)
        tracker.flush()
        decode()

    assert ranks.start(work, 1, None).exit_codes() == [-signal.SIGSEGV]
    cause = cause_on(0)
    assert (cause.reason, cause.text[:11]) == ("native_crash", "SIGSEGV at:")
    assert cause.where.endswith(" in decode")
    assert contents().cause(False) == cause
    assert ("Segmentation fault" in ranks.output()) == has_own_faulthandler


@pytest.mark.slow
def test_last_words_in_a_pipe_reach_rank_zero_from_a_node_without_the_folder(ranks):
    def work(rank):
        if rank:
            lead_stderr_into_a_pipe()
            update = link.Link.update
            link.Link.update = lambda self, rank, folder, *rest: update(self, rank, b"/nowhere", *rest)
        with ranktrack.make_tracker() as tracker:
            tracker.log_metrics({"loss": 1.0}, 0)
            tracker.flush()
            if rank:
                os.environ["HUB_TOKEN"] = SECRET
                abort_in_c(f"CUDA error: uncorrectable ECC error encountered, {SECRET}\n")
            cause_on(1)

    assert ranks.start(work).exit_codes() == [0, -signal.SIGABRT]
    cause = contents().cause(False)
    assert (cause.rank, cause.reason) == (1, "cuda_error")
    assert cause.text.endswith("encountered, ***\n")
    assert causes.names(folder_of_run()) == []
    assert ranktrack.read_run(folder_of_run()).status == "failed"
    until(lambda: "uncorrectable ECC" in ranks.output())


@pytest.mark.slow
def test_gloos_abort_is_quoted(ranks):
    def work(rank):
        import torch

        with ranktrack.make_tracker() as tracker:
            tracker.flush()
            torch.distributed.all_reduce(torch.ones(1000 * (1 + rank)))

    rank = ranks.start(work).exit_codes().index(-signal.SIGABRT)
    assert "op.preamble.length <= op." in cause_on(rank).text


@pytest.mark.slow
def test_nccls_watchdog_is_a_timeout_and_no_crash(ranks, monkeypatch):
    def work(rank):
        import torch

        lead_stderr_into_a_pipe()
        with ranktrack.make_tracker() as tracker:
            tracker.flush()
            torch.distributed.all_reduce(torch.ones(1, device="cuda"))
            torch.cuda.synchronize()
            if rank:
                cause_on(0)
                os.kill(os.getpid(), signal.SIGKILL)
            torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
            torch.distributed.all_reduce(torch.ones(1, device="cuda"))
            torch.cuda.synchronize()

    monkeypatch.setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1")
    assert ranks.start(work, backend="nccl").exit_codes() == [-signal.SIGABRT, -signal.SIGKILL]
    assert cause_on(0).reason == "collective_timeout"
    assert "Watchdog caught collective operation timeout" in cause_on(0).text
    assert cause_on(1).reason == "lost"


@pytest.mark.slow
def test_an_error_reaches_readers_although_rank_zero_never_stored_it(ranks):
    def work(rank):
        import torch

        with ranktrack.make_tracker() as tracker:
            until(lambda: link._sentinel._links[0].watch.folder)
            tracker.flush()
            torch.distributed.barrier()
            if rank == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            until(lambda: Path("frozen").exists())
            raise KeyboardInterrupt

    zero = psutil.Process(ranks.start(work).processes[0].pid)
    until(lambda: zero.status() == psutil.STATUS_STOPPED)
    Path("frozen").touch()
    assert "KeyboardInterrupt" in cause_on(1).text
    assert contents().facts[-1].causes == []
    zero.kill()
    cause_on(0)
    folder = folder_of_run()
    until(lambda: ranktrack.read_run(folder).status != "running")
    assert summary.status(summary.load(folder), folder) == ranktrack.read_run(folder).status


@pytest.mark.slow
def test_the_kernels_kill_for_memory_is_told_from_any_other(ranks):
    def work(rank):
        entrance.write_text("0")
        ranktrack.make_tracker().flush()
        assert not link.has_counted_memory_kill()
        leaked = []
        if not os.fork():
            while True:
                leaked.append(b"x" * MB)
        os.wait()
        assert link.has_counted_memory_kill()
        until(lambda: time.sleep(0.1) or leaked.append(b"x" * 50 * MB))

    with memory_group(150 * MB) as group:
        entrance = group.entrance
        assert ranks.start(work, 1, None).exit_codes() == [-signal.SIGKILL]
        assert cause_on(0).reason == "host_memory"


@pytest.mark.slow
def test_output_keeps_its_order_and_survives_a_kill_of_the_helpers(jobs):
    script = jobs.script("""
        import os, subprocess, sys, ranktrack
        with ranktrack.make_tracker():
            child = subprocess.Popen(["sh", "-c", "read line; echo child"], stdin=subprocess.PIPE)
            for number in range(40_000):
                os.write(1 + number % 2, b"%d\\n" % number)
                if number == 100:
                    sys.stdin.readline()
            child.communicate(b"\\n")
    """)
    job = jobs.start(
        "bash", "-c", 'until [ -e go ]; do sleep 0.1; done | "$@" 2>&1 | cat', "-", sys.executable, script
    )
    until(lambda: "\n100\n" in job.output)
    (tee,) = helpers_of(jobs, "tee.py")
    (sentinel,) = helpers_of(jobs, "process.py")
    tee.kill()
    sentinel.kill()
    Path("go").touch()
    lines = job.wait().output.split()
    written = [*map(str, range(40_000)), "child"]
    assert lines[:101] == written[:101]
    assert sorted(lines) == sorted(written)
    assert ranktrack.read_run(folder_of_run()).status == "finished"


@pytest.mark.slow
def test_a_closed_pipe_still_breaks_and_no_helper_stays(jobs):
    script = jobs.script("""
        import os, pathlib, ranktrack
        with ranktrack.make_tracker(diagnose=False):
            assert "ranktrack-orders" not in os.popen(f"ls -l /proc/{os.getpid()}/fd").read()
        with ranktrack.make_tracker():
            try:
                while True:
                    os.write(2, b"line\\n")
            except BrokenPipeError:
                pathlib.Path("broke").touch()
    """)
    jobs.run("bash", "-c", '"$@" 2>&1 | head -1', "-", sys.executable, script)
    assert Path("broke").exists()
    until(lambda: not jobs.alive())


FREEZING = """
    import ctypes, os, signal, sys, time, ranktrack
    from ranktrack._worker.sentinel import link
    link._LEEWAY_FOR_OTHERS = -297
    def freeze():
        if sys.argv[1] == "gil":
            ctypes.PyDLL(None).sleep(600)
        elif sys.argv[1] == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)
        else:
            os.killpg(0, signal.SIGSTOP)
    with ranktrack.make_tracker(run_id=sys.argv[1], abort_on="stall:300"):
        while not link._sentinel._links[0].watch.freeze:
            time.sleep(0.01)
        freeze()
"""


@pytest.mark.slow
def test_abort_on_ends_a_frozen_rank_with_its_stack_but_no_suspended_job(jobs):
    script = jobs.script(FREEZING)
    suspended = jobs.start(sys.executable, script, "suspended")
    until(lambda: psutil.Process(suspended.process.pid).status() == psutil.STATUS_STOPPED)
    frozen = {name: jobs.start(sys.executable, script, name) for name in ("gil", "stopped")}
    for name, job in frozen.items():
        assert job.wait(check=False).returncode == -signal.SIGKILL
        (cause,) = Replay(Path("runs", name)).advance().contents.causes_of()
        assert cause.reason == "aborted"
        assert cause.where.endswith(" in freeze")
    os.killpg(suspended.process.pid, signal.SIGCONT)
    suspended.wait()


def test_a_cause_is_stored_although_the_disk_of_the_run_is_full(tmp_path):
    with small_disk(tmp_path / "runs", MB) as disk:
        with pytest.raises(OSError, match="No space"), ranktrack.make_tracker(run_id="run") as tracker:
            tracker.flush()
            try:
                (disk / ".checkpoint").write_bytes(bytes(2 * MB))
            finally:
                tracker.log_text("filler", "x" * 100_000)
        assert contents().end.dropped
        assert contents().cause(False).reason == "disk_full"
