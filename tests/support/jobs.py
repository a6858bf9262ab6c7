"""Real processes for tests: each has a time limit, and none survives its test."""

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

from tests.support import forking

ROOT = Path(__file__).parents[2]
TIMEOUT = 240
GIT = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks=2, *flags):
    """The start of a one-node torchrun command that stays on loopback."""
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *rendezvous, *flags]


def require(available, cure):
    """Skip on a user's machine that lacks something; in CI that is a failure."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(cure)


def require_program(program, package):
    require(shutil.which(program), f"{program} is missing: apt-get install {package}")


def until(condition, timeout=90):
    """Wait for `condition()` to be true, and return it."""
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
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running after {timeout} s:\n{self.output}")
        assert not (check and self.returncode), f"exit status {self.returncode}:\n{self.output}"
        return self


class Jobs:
    """Marks all that it starts with a variable, by which descendants in other sessions are found too."""

    def __init__(self, folder):
        self.folder = folder
        self._mark = uuid.uuid4().hex
        self._jobs = []

    def script(self, source, name="script.py"):
        path = self.folder / name
        path.write_text(textwrap.dedent(source))
        return path

    def start(self, *command, env=None, cwd=None):
        """`env` adds variables; None as a value removes one."""
        merged = {**os.environ, "TEST_JOB_MARK": self._mark, **(env or {})}
        merged = {name: str(value) for name, value in merged.items() if value is not None}
        folders = [merged.get("PYTHONPATH"), str(forking.FOLDER)]
        merged["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        log = self.folder / f".job-{len(self._jobs)}.log"
        self._jobs.append(Job(command, log, env=merged, cwd=cwd or self.folder))
        return self._jobs[-1]

    def run(self, *command, check=True, timeout=TIMEOUT, **start):
        return self.start(*command, **start).wait(check, timeout)

    def python(self, source, **run):
        return self.run(sys.executable, self.script(source), **run)

    def alive(self):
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


def require_namespaces():
    require_program("ip", "iproute2")
    allowed = subprocess.run(["unshare", "-n", "true"], capture_output=True, timeout=30).returncode == 0
    require(allowed, "network namespaces need root and CAP_SYS_ADMIN")
