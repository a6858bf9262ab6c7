"""Keeps every test, and every process that it starts, on this machine and in its own folder.

A test has three ways to run code, from the cheapest to the most real:

- `World` (support/world.py) simulates ranks in the test's own process, with no threads and no clock.
- The `ranks` fixture runs a function in real processes that form a real process group.
- The `jobs` fixture runs commands, such as a script under torchrun. In a test that is marked
  `preloaded("torch")`, the programs are forked with torch already imported (support/forking).

The last two can have stand-in GPUs (support/gpu): `ranks` with `backend="nccl"`, and both with `gpus`.

To shorten a wait, set it in `ranktrack._runtime.timeouts`: with `monkeypatch` in the test's own process, or
by plain assignment in the function that a rank runs.
"""

import contextlib
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from ranktrack._model.secrets import process_masker
from tests.support.forking import fork_servers
from tests.support.isolation import isolate
from tests.support.jobs import ROOT, Jobs
from tests.support.ledger import Ledger
from tests.support.nodes import joined_nodes
from tests.support.ranks import Ranks, gpu_environment

isolate(os.environ)
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# Without hardware samples, a test can compare all of a run's metrics with what it has logged.
os.environ["RANKTRACK_SYSTEM_METRICS"] = "0"
# Otherwise each run would hold whatever is edited in this checkout, which the tests import.
os.environ["RANKTRACK_CODE"] = "off"
# A shell starts background jobs with SIGINT ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "preloaded(server): the jobs' programs are forked, not started afresh")
    if not hasattr(config, "workerinput"):  # xdist's workers use the servers of the main process.
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(fork_servers())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides from the garbage collector what collecting the tests imports, since torch makes it slow."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _fork_ranks_if_marked(request, monkeypatch):
    marker = request.node.get_closest_marker("preloaded")
    if marker:
        monkeypatch.setenv("TEST_PRELOADED", marker.args[0])


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".wandb-home"))


@pytest.fixture(autouse=True)
def _no_earlier_secrets():
    process_masker.forget()


@pytest.fixture(autouse=True)
def _broken_pipes_raise():
    """A command that has run in this process leaves SIGPIPE fatal, and a closed socket would end pytest."""
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)


@pytest.fixture
def jobs(tmp_path):
    """Starts commands in the test's folder, and ends whatever is left of them."""
    started = Jobs(tmp_path)
    yield started
    started.clean_up()


@pytest.fixture
def ranks(tmp_path):
    """`ranks(work)` runs `work(rank)` on two ranks, and returns the results."""
    started = Ranks(tmp_path)
    yield started
    started.clean_up()


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Gives the test's ranks and jobs eight stand-in GPUs. Its own process can only set their state."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in gpu_environment(tmp_path).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def two_nodes(jobs):
    """Gives two command prefixes, each of which runs its command on a node of its own."""
    with joined_nodes(jobs) as prefixes:
        yield prefixes


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """Installs the "ledger" backend for this test and the processes that it starts."""
    site = tmp_path / ".site"
    distribution = site / "ledger-1.dist-info"
    distribution.mkdir(parents=True)
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: ledger\nVersion: 1\n")
    (distribution / "entry_points.txt").write_text(
        "[ranktrack.backends]\nledger = tests.support.ledger:LedgerBackend\n"
    )
    monkeypatch.syspath_prepend(site)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(ROOT)]), prepend=os.pathsep)
    return Ledger(tmp_path / "ledger")
