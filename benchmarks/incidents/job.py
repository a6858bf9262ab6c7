"""Starts one plan's ranks by forking the current process, and ends them."""

from __future__ import annotations

import atexit
import compileall
import contextlib
import os
import resource
import runpy
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
from torch.distributed import TCPStore

from .injector import Injector, record_fault
from .plans import Plan

_SCRIPT = """\
if __name__ == "__main__":
    from workload.trainer import start

    start()
"""


class Job:
    """Owns the processes of one job. Until `start` has returned, the process must have no other threads."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan = plan
        self._folder = folder
        self._library = folder / "site-packages" if plan.is_installed else folder
        self._ranks: dict[int, int] = {}
        """The process id of each rank that has not been seen to end."""
        self._sessions: list[int] = []
        self._reservation = socket.socket()
        self._store: TCPStore | None = None
        self.exit_codes: dict[int, int] = {}

    @property
    def has_ended(self) -> bool:
        return not self._ranks

    def start(self) -> None:
        plan = self._plan
        self._install_workload()
        port = self._reserve_port()
        for rank in range(plan.ranks):
            if plan.fault and plan.fault.way == "absent" and rank in plan.fault.ranks:
                record_fault(self._folder, rank)
            else:
                self._ranks[rank] = self._fork(partial(self._run_rank, rank, port))
        if plan.has_loaded_cores:
            for _ in os.sched_getaffinity(0):
                self._fork(_load_a_core)
        if plan.has_agent:
            self._store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)

    def poll(self) -> None:
        """Notes the exit codes of the ranks that have ended. It leaves the others running, as srun does."""
        for rank, process in list(self._ranks.items()):
            # The process is not reaped, so that its id cannot be given to another before `kill`.
            ending = os.waitid(os.P_PID, process, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ending:
                is_exit = ending.si_code == os.CLD_EXITED
                self.exit_codes[rank] = ending.si_status if is_exit else -ending.si_status
                del self._ranks[rank]

    def last_output(self, rank: int) -> str:
        return (self._folder / f"rank{rank}.log").read_text(errors="replace")[-1500:]

    def kill(self) -> float:
        """Kills all of the job's processes, even stopped ones, and returns the CPU seconds that it took."""
        this = psutil.Process()
        descendants = this.children(recursive=True)
        cpu_seconds = 0.0
        for process in [this, *descendants]:
            with contextlib.suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                cpu_seconds += times.user + times.system + times.children_user + times.children_system
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for session in self._sessions:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(session, signal.SIGKILL)  # The group has the children that a dead rank left.
            os.waitpid(session, 0)
        return cpu_seconds

    def _reserve_port(self) -> int:
        """A bound socket that does not listen keeps the port from other jobs, and not from the store."""
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        return self._reservation.getsockname()[1]

    def _install_workload(self) -> None:
        """Copies the workload to where a user would have it, and compiles it once for all ranks."""
        package = self._library / "workload"
        shutil.copytree(Path(__file__).with_name("workload"), package)
        compileall.compile_dir(package, quiet=1)
        (self._folder / "train.py").write_text(_SCRIPT)

    def _fork(self, program: Callable[[], None]) -> int:
        process = os.fork()
        if process == 0:
            try:
                os.setsid()  # Linux shares the cores out by session, and torchrun gives each rank one too.
                self._reservation.close()
                os._exit(run_as_python_would(program))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        self._sessions.append(process)
        return process

    def _run_rank(self, rank: int, port: int) -> None:
        self._enter_folder(rank)
        os.environ.update(_launch_variables(self._plan, rank, port))
        if Injector(self._plan, rank).strikes("version"):
            torch.version.__version__ = "2.5.1"
        self._run_script()

    def _enter_folder(self, rank: int) -> None:
        os.chdir(self._folder)
        os.environ.update(_job_variables(self._plan))
        with Path(os.devnull).open("rb") as nothing, Path(f"rank{rank}.log").open("ab") as log:
            os.dup2(nothing.fileno(), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def _run_script(self) -> None:
        # The first entry is the one that Python puts there for a program, and that the launcher replaces.
        sys.path[:0] = [str(self._folder), str(self._library)]
        sys.argv[:] = self._plan.command
        if self._plan.is_launched:
            runpy.run_module("ranktrack", run_name="__main__")
        else:
            runpy.run_path(str(self._folder / "train.py"), run_name="__main__")


def _job_variables(plan: Plan) -> dict[str, str]:
    variables = {
        "RANKTRACK_DIR": plan.runs,
        "WANDB_MODE": "offline",
        # NCCL's watchdog would otherwise wait for a minute between a timeout and its abort.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
        "TORCH_FR_DUMP_TEMP_FILE": "flight-recorder-",
    }
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        variables[name] = str(Path("wandb-home").absolute())
    if plan.abort_on:
        variables["RANKTRACK_ABORT_ON"] = plan.abort_on
    return variables


def _launch_variables(plan: Plan, rank: int, port: int) -> dict[str, str]:
    variables = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(plan.ranks),
        "LOCAL_WORLD_SIZE": str(plan.ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    if plan.has_agent:
        variables["GROUP_RANK"] = "0"
        variables["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        variables["TORCHELASTIC_RESTART_COUNT"] = "0"
        variables["TORCHELASTIC_RUN_ID"] = plan.name
    return variables


def run_as_python_would(program: Callable[[], None]) -> int:
    """Runs the program and then the exit hooks, and returns its exit code.

    The rest of Python's shutdown is left out. It would cost more CPU time than the whole job.
    """
    code = 0
    try:
        program()
    except SystemExit as exit:
        code = exit.code or 0
    except BaseException as error:
        code = 1
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return code


def _load_a_core() -> None:
    parent = os.getppid()
    while os.getppid() == parent:
        sum(range(10**6))
