"""W&B holds a row until the next step. A rank that waits in a collective never gets there."""

import pytest

from tests.run.common import launch
from tests.support.jobs import torchrun
from tests.support.runs import the_run

SCRIPT = """
import os, signal, time, torch.distributed as dist, wandb
dist.init_process_group("gloo")
wandb.init()
wandb.log({"loss": dist.get_rank()}, step=0)
dist.barrier()
if dist.get_rank() == 0:
    os.kill(os.getpid(), signal.SIGTERM)
dist.barrier()
"""


@pytest.mark.slow
def test_another_ranks_uncommitted_row_is_stored_when_rank_zero_is_terminated(jobs):
    assert launch(jobs, SCRIPT, start=torchrun(), check=False).returncode
    assert (the_run().status, the_run().metrics) == ("killed", {"loss": [(0, 0.5)]})
