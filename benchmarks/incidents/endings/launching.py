"""Starts a job under a real launcher, on its nodes and within its limit."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import shlex
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch.distributed.run
from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

from tests.support import limits
from tests.support.nodes import joined_nodes
from tests.support.slurm import in_slurm

from ..job import Job, run_as_python_would
from ..plans import Plan

_PR_SET_CHILD_SUBREAPER = 36
_NEW_MOUNTS_AND_HOSTNAME = 0x0002_0000 | 0x0400_0000

_libc = ctypes.CDLL(None, use_errno=True)


class LaunchedJob(Job):
    """Owns one launcher for each node. What `Job` says of ranks holds here for those launchers."""

    def __init__(self, plan: Plan, folder: Path, webhook: str) -> None:
        super().__init__(plan, folder)
        self._webhook = webhook
        self._networks: list[Path] = []
        self.surroundings = contextlib.ExitStack()
        """This removes the namespaces, the disk and the cgroup. It is to be closed after `kill`."""
        self.memory: limits.MemoryGroup | None = None

    def start(self) -> None:
        plan = self._plan
        self._install_workload()
        _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay within the reach of `kill`.
        resource, size = plan.limit or (None, 0)
        if resource == "memory":
            self.memory = self.surroundings.enter_context(limits.memory_group(size))
        elif resource:
            self.surroundings.enter_context(limits.small_disk(self._folder / "disk", size))
        if plan.second_node:
            prefixes = self.surroundings.enter_context(joined_nodes(SimpleNamespace(run=_run)))
            self._networks = [Path("/run/netns", prefix[-1]) for prefix in prefixes]
        port = self._reserve_port()
        for node in range(2 if plan.second_node else 1):
            self._ranks[node] = self._fork(partial(self._run_node, node, port))
        self._sessions.clear()  # `poll` reaps them, after which their ids may be given to others.

    def poll(self) -> None:
        nodes = {process: node for node, process in self._ranks.items()}
        with contextlib.suppress(ChildProcessError):
            while (ending := os.waitpid(-1, os.WNOHANG))[0]:
                node = nodes.get(ending[0])
                if node is not None:
                    self.exit_codes[node] = os.waitstatus_to_exitcode(ending[1])
                    del self._ranks[node]

    def _run_node(self, node: int, port: int) -> None:
        plan = self._plan
        self._enter_folder(node)
        self._enter_node(node)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANKTRACK_WEBHOOK_URL=self._webhook)
        program = ["-m", *plan.command] if plan.is_launched else plan.command
        ranks = str(plan.ranks)
        if plan.launcher == "spawn":
            self._run_script()
        elif plan.launcher == "mpirun":
            flags = ["--oversubscribe", "--bind-to", "none", "-n", ranks]
            os.execvp("mpirun", ["mpirun", *flags, sys.executable, *program])
        elif plan.launcher == "srun":
            command = ["srun", "--overcommit", "--kill-on-bad-exit", "-n", ranks, sys.executable, *program]
            sys.exit(in_slurm(SimpleNamespace(run=_run), shlex.join(command), check=False))
        else:
            if plan.forks_ranks:
                subprocess_handler.Popen = self._fork_rank
                os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA does not survive a fork.
            torch.distributed.run.main([*self._torchrun_flags(node), *program])

    def _torchrun_flags(self, node: int) -> list[str]:
        plan = self._plan
        if plan.second_node:
            ranks = (plan.ranks + node) // 2
            return f"--nproc-per-node {ranks} --nnodes 2 --node-rank {node} --master-addr 10.77.0.1".split()
        flags = f"--nproc-per-node {plan.ranks} --local-addr 127.0.0.1"
        flags += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
        if plan.checkpoint_every:
            # Otherwise torch's own second start may read the addresses of the first.
            os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            flags += f" --max-restarts {len(plan.faults)}"
        return flags.split()

    def _enter_node(self, node: int) -> None:
        """Gives this process its node's network, name and folders. No other process sees those mounts."""
        plan = self._plan
        if self.memory:
            self.memory.entrance.write_text("0")
        if self._networks:
            with self._networks[node].open() as network:
                _call("setns", network.fileno(), 0)
            os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        mounts = {"/dev/shm": "disk"} if plan.limit and plan.limit[0] == "shared_memory" else {}
        if node or mounts:
            _call("unshare", _NEW_MOUNTS_AND_HOSTNAME)
            _run("mount", "--make-rprivate", "/")
        if node:
            socket.sethostname("node1")
            mounts["/dev/shm"] = "node1/shm"
            if plan.second_node == "apart":
                mounts[plan.runs] = "node1/runs"
        for target, source in mounts.items():
            Path(source).mkdir(parents=True, exist_ok=True)
            Path(target).mkdir(exist_ok=True)
            _run("mount", "--bind", source, target)

    def _fork_rank(self, env: dict[str, str], **arguments: object) -> subprocess.Popen:
        """Is torchrun's `Popen`, whose child runs the script at once, and so need not import torch again."""

        def become_rank() -> None:
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # `Popen` returns when its pipe is closed.
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.environ.update(env)
            gc.enable()
            os._exit(run_as_python_would(self._run_script))

        return subprocess.Popen(**arguments, preexec_fn=become_rank, restore_signals=False)


def _run(*command: object, env: dict[str, str] | None = None, check: bool = True) -> int:
    return subprocess.run(command, env={**os.environ, **(env or {})}, check=check).returncode


def _call(name: str, *arguments: int) -> None:
    if getattr(_libc, name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} has failed")
