"""A real `mlflow server` on loopback, and a real PostgreSQL."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil

from tests.support.forking import with_sitecustomize
from tests.support.jobs import free_port, require, until

LEAN = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
"""This keeps MLflow's server from starting several more processes, which tracking does not need."""


def answers(url):
    """Returns whether an MLflow server is up at `url`."""
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


@contextlib.contextmanager
def postgresql():
    """Yields the URI of an empty database, which listens only on a Unix socket."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    require(programs, "PostgreSQL is missing: apt-get install postgresql")
    user = "nobody" if os.getuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL, timeout=120)

        if user:
            shutil.chown(folder, user)
        run("initdb", "--username=test", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "start", "-l", "log", "-o", f"-F -c listen_addresses= -k {folder}")
        try:
            yield f"postgresql+psycopg2://test@/postgres?host={folder}"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


class MlflowServer:
    """An MLflow server for a `with` block. `stop` and `start` keep its port and its data."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{self.folder}/server.db"]
        # PYTHONPATH may name the oldest SDKs, but they too are tested against the newest server.
        env = with_sitecustomize({**os.environ, **LEAN, "PYTHONPATH": ""})
        with (self.folder / "server.log").open("ab") as log:
            self._process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        until(self._answers, timeout=180)
        return self

    def stop(self):
        """Kills the server without notice, as an outage would."""
        if self._process and self._process.poll() is None:
            workers = psutil.Process(self._process.pid).children(recursive=True)
            self._process.kill()
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
            self._process.wait()
            until(lambda: not answers(self.url))

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "server.log").read_text()
        return answers(self.url)
