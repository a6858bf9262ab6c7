"""Keeps every test, and every process that it starts, on this machine and in its own folder."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.isolation import isolate
from tests.support.jobs import Jobs

isolate(os.environ)
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["RANKTRACK_SYSTEM_METRICS"] = "0"  # so that tests can compare `metrics` whole

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".wandb-home"))


@pytest.fixture
def jobs(tmp_path):
    """Starts real processes in the test's folder, and ends whatever is left of them."""
    started = Jobs(tmp_path)
    yield started
    started.clean_up()
