"""Runs commands for tests. Each has a time limit, and no process survives its test."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support.forking import with_sitecustomize

ROOT = Path(__file__).parents[2]
TIMEOUT = 240
"""A job fails after this many seconds, which is well before pytest-timeout would end its test."""
GIT = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]


def free_port():
    """Returns a port on loopback that nothing listens on at this moment."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks=2, *flags):
    """Returns the start of a one-node torchrun command that stays on loopback."""
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *rendezvous, *flags]


def require(available, cure):
    """Skips the test on a user's machine that lacks something. In CI it fails the test instead."""
    if available:
        return
    if os.environ.get("CI"):
        pytest.fail(cure)
    pytest.skip(cure)


def require_program(program, package):
    require(shutil.which(program), f"{program} is missing: apt-get install {package}")


def require_namespaces():
    require_program("ip", "iproute2")
    allowed = subprocess.run(["unshare", "-n", "true"], capture_output=True, timeout=30).returncode == 0
    require(allowed, "network namespaces need root and CAP_SYS_ADMIN")


def until(condition, timeout=90):
    """Waits until `condition()` gives a true value, and returns that value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.05)
    return result


class Job:
    """A started command. Its output goes to a file, so a lingering child cannot block the test."""

    def __init__(self, command, log, **popen):
        self._log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **popen,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def returncode(self):
        return self.process.returncode

    def wait(self, check=True, timeout=TIMEOUT):
        """Waits for the command to end, and returns the job. With `check`, it must exit with 0."""
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running after {timeout} s:\n{self.output}")
        assert not (check and self.returncode), f"exit status {self.returncode}:\n{self.output}"
        return self


class Jobs:
    """The commands of one test.

    Each gets a mark in its environment. Its descendants inherit the mark, so that the clean-up finds them
    even in other sessions, and after their parent has ended.
    """

    def __init__(self, folder):
        self.folder = folder
        self._mark = uuid.uuid4().hex
        self._jobs = []

    def script(self, source, name="script.py"):
        """Writes the source to a file in the test's folder, and returns its path."""
        path = self.folder / name
        path.write_text(textwrap.dedent(source))
        return path

    def start(self, *command, env=None, cwd=None):
        """Starts the command, and returns its `Job`. `env` adds variables, and None removes one."""
        merged = {**os.environ, "TEST_JOB_MARK": self._mark, **(env or {})}
        merged = {name: str(value) for name, value in merged.items() if value is not None}
        log = self.folder / f".job-{len(self._jobs)}.log"
        self._jobs.append(Job(command, log, env=with_sitecustomize(merged), cwd=cwd or self.folder))
        return self._jobs[-1]

    def run(self, *command, check=True, timeout=TIMEOUT, **start):
        """Runs the command to its end, and returns its `Job`."""
        return self.start(*command, **start).wait(check, timeout)

    def python(self, source, **run):
        """Runs the source as a script."""
        return self.run(sys.executable, self.script(source), **run)

    def alive(self):
        """Returns the processes of all jobs that still run, descendants included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_JOB_MARK") == self._mark:
                    found.append(process)
        return found

    def clean_up(self):
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for job in self._jobs:
            job.process.kill()
            job.process.wait()
