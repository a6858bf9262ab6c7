"""What real ranks see inside their training loops."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from ranktrack._model.training import BACKWARDS, GRADIENT, HAS_GRADIENT, HAS_LOSS, LOGGED_STEP, LOSS, STEP
from tests.worker.training.common import batch, loss_of, own_values, small_model, watching

pytestmark = pytest.mark.slow


def test_each_rank_of_ddp_reports_its_own_loss_and_gradient(ranks):
    def work(rank):
        model = DistributedDataParallel(small_model())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        expected = []
        with watching() as received:
            for step in range(5):
                expected.append(own_values(copy.deepcopy(model.module), batch(step, rank)))
                optimizer.zero_grad()
                loss_of(model, batch(step, rank)).backward()
                optimizer.step()
                if rank == 0:
                    received.tracker.log_metrics({"x": 1}, 10 * step)
        return expected, rank == 0 and [received.rows(0), received.rows(1)]

    results = ranks(work)
    for (expected, _), rows in zip(results, results[0][1], strict=True):
        assert rows[STEP].tolist() == [1, 2, 3, 4, 5]
        assert (rows[[BACKWARDS, HAS_LOSS, HAS_GRADIENT]] == 1).all()
        np.testing.assert_allclose(rows[[LOSS, GRADIENT]].T, expected, rtol=1e-6)
    np.testing.assert_equal(results[0][1][0][LOGGED_STEP], [np.nan, 0, 10, 20, 30])
    assert "ranktrack" not in ranks.output()
