"""A real `mlflow server` on loopback."""

import contextlib
import os
import subprocess
import sys
import urllib.request

import psutil

from tests.support.jobs import free_port, until

LEAN = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}  # several more processes, which tracking does not need


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


class MlflowServer:
    """Use it in a `with` block. `stop` and `start` keep its port and its data."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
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
        env = {**os.environ, **LEAN, "PYTHONPATH": ""}  # today's server, also for the oldest client
        with (self.folder / "server.log").open("ab") as log:
            self._process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        until(self._answers, timeout=180)
        return self

    def stop(self):
        """Kill it without notice, as an outage would."""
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
