"""`log_metrics` inside `torch.compile`."""

import pytest

pytestmark = pytest.mark.slow

TRAIN = """
    from torch._dynamo.convert_frame import input_codes

    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def train(x):
        loss = (x * 2).sum()
        tracker.log_metrics({"train": {"loss": loss}}, reduce="sum")
        return loss + 1

    assert [train(torch.full((2,), float(n))).item() for n in range(4)] == [1, 5, 9, 13]
    assert tracker.all_reduce() == {"train/loss": 24}
    assert len(graphs) == 2, graphs
    offered = [code().co_filename for code in input_codes.seen]
    assert __file__ in offered and not any(name.startswith(ranktrack.__path__[0]) for name in offered)
    print("one break")
"""


def test_it_is_one_graph_break_and_the_compiler_is_not_imported_for_it(jobs):
    start = """
    import sys, torch, ranktrack
    tracker = ranktrack.make_tracker()
    tracker.log_metrics({"other": None})
    assert "torch._dynamo" not in sys.modules
    """
    assert "one break" in jobs.python(start + TRAIN).output


def test_so_it_is_if_torch_comes_after_the_tracker_and_there_is_no_group_yet(jobs):
    start = """
    import sys, ranktrack
    tracker = ranktrack.make_tracker(mode="disabled", rank=0)
    assert "torch" not in sys.modules
    import torch
    """
    assert "one break" in jobs.python(start + TRAIN).output
