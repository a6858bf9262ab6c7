import os

import pytest

from tests.support.jobs import ROOT
from tests.support.ledger import Ledger
from tests.support.ranks import Ranks


@pytest.fixture
def ranks(tmp_path):
    started = Ranks(tmp_path)
    yield started
    started.clean_up()


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """Installs the "ledger" backend for this test and the processes that it starts."""
    site = tmp_path / ".site"
    (about := site / "ledger-1.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: ledger\nVersion: 1\n")
    (about / "entry_points.txt").write_text(
        "[ranktrack.backends]\nledger = tests.support.ledger:LedgerBackend\n"
    )
    monkeypatch.syspath_prepend(site)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(ROOT)]))
    return Ledger(tmp_path / "ledger")
