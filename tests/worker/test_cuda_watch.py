"""`WatchModel` on a real GPU. Like `test_cuda.py`, it uses no fixture of conftest.py."""

import pytest
import torch

from ranktrack import make_tracker
from ranktrack_integrations import WatchModel
from tests.support.runs import the_run
from tests.worker.test_cuda import needs_gpus, run

pytestmark = [pytest.mark.slow, needs_gpus(1)]


def watching_never_synchronises(rank):
    model = torch.nn.Linear(3000, 2000, device="cuda", dtype=torch.bfloat16)
    model(torch.randn(4, 3000, device="cuda", dtype=torch.bfloat16)).square().mean().backward()
    wanted = model.weight.grad.double().norm().item()
    with make_tracker(rank=0) as tracker:
        torch.cuda.set_sync_debug_mode("error")
        WatchModel(tracker).log(model, 0)
        model.zero_grad(set_to_none=False)
        torch.cuda.set_sync_debug_mode("default")
    assert the_run().metrics["gradients/weight/norm"] == [(0, pytest.approx(wanted, rel=1e-9))]
    assert the_run().histograms["gradients/weight"][0][1].count == 6_000_000


def test_watching_never_synchronises(tmp_path):
    run(watching_never_synchronises, tmp_path)
