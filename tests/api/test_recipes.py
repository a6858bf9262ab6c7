"""The recipes of docs/logging.md give the right points on two ranks, as they are printed there."""

import re

import pytest
import torch

from ranktrack import make_tracker
from tests.support.jobs import ROOT
from tests.support.runs import the_run


@pytest.fixture
def follow(ranks):
    """Runs `use(recipe, tracker, rank)` on two ranks, and gives the stored metrics."""
    page = (ROOT / "docs/logging.md").read_text()
    source = "\n".join(re.findall(r"```python\n(def .*?)```", page, re.S))

    def run(name, use):
        def work(rank):
            recipes = {}
            exec(source, recipes)
            with make_tracker() as tracker:
                use(recipes[name], tracker, rank)

        ranks(work)
        return the_run().metrics

    return run


def test_uneven_batches(follow):
    logits = torch.rand(257, 2, generator=torch.Generator().manual_seed(0))
    found = follow(
        "validate", lambda recipe, tracker, _: recipe(tracker, lambda x: x, logits, torch.ones(257), 0)
    )
    assert found == {"val/accuracy": [(0, pytest.approx(logits.argmax(1).sum().item() / 257, rel=1e-14))]}


def test_gradient_accumulation(follow):
    def use(recipe, tracker, rank):
        batches = [[[1.0, 2, 3], [10.0]], [[4.0, 4], [8.0, 8]]][rank]
        recipe(tracker, lambda batch: torch.tensor(batch, requires_grad=True).mean(), batches, 0)

    assert follow("accumulate", use) == {"train/loss": [(0, 5)]}


def test_pipeline_stages(follow):
    found = follow(
        "log_pipeline_loss", lambda recipe, tracker, rank: recipe(tracker, 3.0 * rank, rank == 1, 0)
    )
    assert found == {"train/loss": [(0, 3)]}


def test_replicas(follow):
    found = follow("log_replicated", lambda recipe, tracker, rank: recipe(tracker, 0.5, 128, rank, 0))
    assert found == {"train/loss": [(0, 0.5)], "tokens": [(0, 128)]}


def test_running_counters(follow):
    def use(recipe, tracker, rank):
        for step in range(2):
            recipe(tracker, (step + 1) * (10 + rank), 10 + rank, step)

    assert follow("log_counter", use) == {
        "samples/total": [(0, 21), (1, 42)],
        "samples/new": [(0, 21), (1, 21)],
    }
