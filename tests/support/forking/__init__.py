"""Starts the fork servers that all jobs of a pytest session share. `server.py` explains what they do."""

import contextlib
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

from tests.support import gpu

_FOLDER = Path(__file__).parent

_TORCH = [
    "torch",
    "numpy.random",
    "torch._dynamo",  # Making any optimizer imports it.
    "torch.distributed.launcher.api",  # This is most of torchrun.
]
PRELOADED = {
    "torch": _TORCH,
    "deepspeed": [*_TORCH, "deepspeed"],
    "lightning": [*_TORCH, "torchmetrics"],
    "transformers": [*_TORCH, "transformers.trainer"],
}
"""What each server imports. Lightning itself cannot be among it, since it reads its rank at import."""


def with_sitecustomize(environ):
    """Returns a copy of the environment in which Python runs our `sitecustomize.py` as it starts.

    Python runs only the first such file on its path, so one that a test brings wins over ours.
    """
    folders = [environ.get("PYTHONPATH"), str(_FOLDER)]
    return {**environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


@contextlib.contextmanager
def fork_servers():
    """Runs the servers, and names them in the environment, which xdist's workers and all jobs inherit.

    The servers need Linux. Elsewhere every program gets a real start.
    """
    prefix = f"ranktrack-tests-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux":
            for name, modules in PRELOADED.items():
                server = stack.enter_context(_start_server(f"{prefix}-{name}", modules))
                stack.callback(server.kill)
            os.environ["TEST_FORK_SERVERS"] = prefix
            stack.callback(os.environ.pop, "TEST_FORK_SERVERS")
        yield


def _start_server(address, modules):
    """Starts a server at an abstract socket, which is seen only from the same network namespace."""
    environ = {
        **os.environ,
        **gpu.preload(),  # A program has GPUs only if its own environment asks for them.
        "TEST_JOB_MARK": uuid.uuid4().hex,  # Each forked program writes its own job's mark over this one.
        "CUDA_VISIBLE_DEVICES": "",  # CUDA does not survive a fork.
    }
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{address}")
        listener.listen()
        return subprocess.Popen(
            [sys.executable, "-u", _FOLDER / "server.py", str(listener.fileno()), *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=with_sitecustomize(environ),
            start_new_session=True,
        )
