"""Forks a watcher for each job from a process that has already imported torch.

Importing torch would take longer than all the rest of a rank's work. The campaign writes a job's folder
to the server's standard input, and waits for the outcome's file. Once that input is closed, the watchers end
their jobs.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import subprocess
import sys
import traceback
from pathlib import Path

import msgspec

from tests.support import gpu
from tests.support.isolation import isolate

from .outcome import OUTCOME_FILE, Outcome
from .plans import PLAN_FILE, Plan

_PRELOADED = (
    "torch",
    "torch._dynamo",  # Making any optimizer imports it.
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.utils.tensorboard",
    "wandb",
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
    "ranktrack._api.factory",
    "ranktrack._cli",
    "ranktrack_integrations._run.launcher",
    f"{__package__}.watching",
    f"{__package__}.endings.watching",
)


class Server:
    """Is the campaign's end of the server."""

    def __init__(self) -> None:
        root = Path(__file__).parents[2]
        # The stand-in has to be loaded before torch. Only NCCL's jobs will be given GPUs.
        environment = {**os.environ, **gpu.preload()}
        isolate(environment)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
        # In a session of its own, it is spared the Ctrl-C that would keep it from ending the jobs.
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=subprocess.PIPE, env=environment, start_new_session=True
        )

    def start_job(self, plan: Plan, folder: Path) -> None:
        """Starts the plan's job in a new folder."""
        folder.mkdir(parents=True)
        (folder / PLAN_FILE).write_bytes(msgspec.json.encode(plan))
        self._process.stdin.write(os.fsencode(folder.absolute()) + b"\n")
        self._process.stdin.flush()

    def outcome_in(self, folder: Path) -> Outcome | None:
        """Returns the outcome of a job that has ended, or None while it runs."""
        if self._process.poll() is not None:
            raise ChildProcessError(f"the fork server has ended with {self._process.returncode}")
        with contextlib.suppress(FileNotFoundError):
            return msgspec.json.decode((folder / OUTCOME_FILE).read_bytes(), type=Outcome)
        return None

    def close(self) -> None:
        """Ends the server and all its jobs, and waits for that."""
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()


def _serve() -> None:
    # A collection would write to every object, and so make each child copy all of its memory.
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        if os.fork() == 0:
            try:
                _watch(Path(line.removesuffix("\n")))
            finally:
                os._exit(0)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _watch(folder: Path) -> None:
    # The campaign's own process has no need of torch.
    from . import watching
    from .endings import watching as watching_from_outside

    plan = msgspec.json.decode((folder / PLAN_FILE).read_bytes(), type=Plan)
    if plan.backend == "nccl":
        os.environ.update(gpu.environment(folder))
    with (folder / "watcher.log").open("ab") as log:
        os.dup2(log.fileno(), 2)
    hang_up = select.poll()
    hang_up.register(sys.stdin, select.POLLHUP)
    watch = watching_from_outside.watch if plan.launcher else watching.watch
    try:
        outcome = watch(plan, folder, is_cancelled=lambda: bool(hang_up.poll(0)))
    except BaseException:  # What the tests' helpers raise for a missing program is no `Exception`.
        outcome = Outcome(plan=plan, error=traceback.format_exc())
    draft = folder / f"{OUTCOME_FILE}.new"
    draft.write_bytes(msgspec.json.encode(outcome))
    draft.rename(folder / OUTCOME_FILE)


if __name__ == "__main__":
    _serve()
