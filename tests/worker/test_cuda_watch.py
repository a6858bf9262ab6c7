"""`WatchModel`, on the stand-in's GPUs or on real ones. See tests/support/gpu/either.py."""

import pytest
import torch

from ranktrack import make_tracker
from ranktrack_integrations import WatchModel
from tests.support.gpu.either import run_on_gpus
from tests.support.runs import the_run

pytestmark = pytest.mark.slow


def watching_never_synchronises(rank):
    model = torch.nn.Linear(300, 200, device="cuda", dtype=torch.bfloat16)
    model(torch.randn(4, 300, device="cuda", dtype=torch.bfloat16)).square().mean().backward()
    wanted = model.weight.grad.double().norm().item()
    with make_tracker(rank=0) as tracker:
        torch.cuda.set_sync_debug_mode("error")
        WatchModel(tracker).log(model, 0)
        model.zero_grad(set_to_none=False)
        torch.cuda.set_sync_debug_mode("default")
    assert the_run().metrics["gradients/weight/norm"] == [(0, pytest.approx(wanted, rel=1e-9))]
    assert the_run().histograms["gradients/weight"][0][1].count == 60_000


def test_watching_never_synchronises(tmp_path):
    run_on_gpus(watching_never_synchronises, tmp_path)
