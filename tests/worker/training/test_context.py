"""What ties the evidence of a real loop to the run: its logged steps, its collectives and its keys."""

import sys

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ranktrack import list_runs, make_tracker
from ranktrack._model.training import COLLECTIVES, LOGGED_STEP
from tests.worker.training.common import sgd, small_model, train, watching


def test_automatic_steps_go_on_in_a_resumed_run_with_phases():
    with make_tracker(run_id="a") as tracker:
        for _ in range(50):
            tracker.log_metrics({"loss": 1})
    model = small_model()
    optimizer = sgd(model)
    with watching(run_id="a") as received:
        for _ in range(3):
            received.tracker.log_metrics({"loss": 1})
            with received.tracker.phase("step"):
                train(model, optimizer, 1)
        received.tracker.flush()
    assert received.rows()[LOGGED_STEP].tolist() == [50, 51, 52]


@pytest.mark.slow
def test_each_step_has_the_count_of_collectives(ranks):
    def work(rank):
        model = DistributedDataParallel(small_model())
        optimizer = sgd(model)
        with watching() as received:
            for step in range(5):
                model(model.module[0].weight.detach()).sum().backward()
                if step == 4:
                    dist.barrier()
                optimizer.step()
        return rank == 0 and [received.rows(each)[COLLECTIVES].tolist() for each in range(2)]

    first, second = ranks(work)[0]
    assert first == second
    assert [first[3] - first[2], first[4] - first[3]] == [1, 2]


@pytest.mark.slow
@pytest.mark.preloaded("torch")
def test_a_spike_in_a_writers_tag_is_read_under_that_tag(jobs, tmp_path):
    (tmp_path / "train.py").write_text(
        "from torch.utils.tensorboard import SummaryWriter\n"
        "with SummaryWriter('events') as writer:\n"
        "    for step in range(100):\n"
        "        writer.add_scalar('loss', 1000 if step == 80 else 1 + step % 3 / 10, step)\n"
    )
    jobs.run(sys.executable, "-m", "ranktrack", "run", "--backend", "local", "train.py")
    (finding,) = list_runs("runs")[0].findings
    assert (finding.kind, finding.key, finding.step) == ("spike", "loss", 80)
    assert finding.text.startswith("'loss' jumped at step 80")
