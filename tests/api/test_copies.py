"""Forked, pickled and copied trackers."""

import copy
import multiprocessing
import pickle

import pytest
from torch.utils.data import DataLoader

from ranktrack import make_tracker, read_run
from tests.support.runs import the_run


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_is_inert_and_warns_once(duplicate, capsys):
    with make_tracker() as tracker:
        with duplicate(tracker) as other:
            other.log_metrics({"a": 5})
            other.log_params({"p": 1})
            assert (other.all_reduce(), other.run_id, other.is_writer) == ({}, tracker.run_id, False)
        assert the_run().status == "running"
        tracker.log_metrics({"a": 1})
    assert (the_run().metrics, the_run().params) == ({"a": [(0, 1)]}, {})
    assert capsys.readouterr().err.count("copy, and logs nothing") == 1


def test_forked_workers_neither_hang_nor_close_the_run_nor_end_the_parent(ranks):
    def work(rank):
        def collate(batch):
            tracker.log_metrics({"a": 5})
            tracker.finish()
            return batch

        with make_tracker() as tracker:
            loader = DataLoader(range(4), num_workers=2, collate_fn=collate, multiprocessing_context="fork")
            assert len(list(loader)) == 4
            for _ in range(20):
                multiprocessing.get_context("fork").Pool(1).terminate()
            assert read_run(tracker.run_dir).status == "running"
            tracker.log_metrics({"a": 1})

    ranks(work, 1)
    assert (the_run().status, the_run().metrics) == ("finished", {"a": [(0, 1)]})
    assert ranks.output().count("copy, and logs nothing") == 2
