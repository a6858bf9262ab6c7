"""A run's folder may hold the script's own files, and ranktrack changes only what it wrote."""

import sys
from pathlib import Path

import pytest

from ranktrack import list_runs
from tests.run.common import LOCAL, RUN

NAMES = ["config.json", "files/notes.txt", "index/faiss.bin", "checkpoints/0.pt"]
WRITE = f"""
from pathlib import Path
for name in {NAMES}:
    Path("runs/exp1", name).parent.mkdir(parents=True, exist_ok=True)
    Path("runs/exp1", name).write_text(name)
import numpy, time
time.sleep(0.5)
"""
ENDINGS = {
    "nothing": ("", ["exp1"]),
    "own tracker": ("import ranktrack; ranktrack.make_tracker().log_metrics({'loss': 1})", ["exp1"]),
    "another id": ("import ranktrack; ranktrack.make_tracker(run_id='b').log_metrics({'loss': 1})", ["b"]),
    "disabled": ("import ranktrack; ranktrack.make_tracker(mode='disabled')", []),
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_what_a_script_writes_into_its_runs_folder_stays(jobs, ending):
    source, ids = ENDINGS[ending]
    jobs.run(sys.executable, *RUN, "--run-id", "exp1", jobs.script(WRITE + source), env=LOCAL)
    assert [Path("runs/exp1", name).read_text() for name in NAMES] == NAMES
    assert [run.id for run in list_runs()] == ids
