import os

import pytest
import torch

from ranktrack._diagnosis.evidence.locations import Locator, has_run_out_of_data
from ranktrack._runtime import threads
from ranktrack._worker import shutdown

TORCH, PYTHON = os.path.dirname(torch.__file__), os.path.dirname(os.__file__)  # noqa: PTH120
USER = [("/home/me/data.py", 41, "read_shard"), ("/home/me/train.py", 88, "main")]


@pytest.mark.parametrize(
    ("inner", "activity"),
    [
        ([], "working"),
        ([f"{PYTHON}/threading.py", f"{TORCH}/utils/data/dataloader.py"], "working"),
        (["/env/site-packages/datasets/table.py"], "working"),
        (["/tmp/torchinductor_me/ab/cab.py"], "working"),
        ([f"{TORCH}/nn/modules/linear.py", f"{TORCH}/distributed/pipelining/stage.py"], "working"),
        ([f"{TORCH}/distributed/checkpoint/filesystem.py"], "working"),
        ([f"{TORCH}/distributed/fsdp/api.py", "<frozen importlib._bootstrap>"], "working"),
        ([f"{TORCH}/autograd/graph.py", f"{TORCH}/_tensor.py"], "synchronizing"),
        ([f"{TORCH}/distributed/distributed_c10d.py"], "communicating"),
        ([f"{TORCH}/_ops.py", f"{TORCH}/distributed/_functional_collectives.py"], "communicating"),
    ],
)
def test_the_location_is_the_users_innermost_line_and_the_activity_is_the_librarys(inner, activity):
    location = Locator().locate([*((file, 1, "call") for file in inner), *USER])
    assert (location.where, location.activity) == ("data.py:41 in read_shard", activity)
    assert location.stack.endswith("data.py:41 in read_shard\ntrain.py:88 in main")


def test_a_rank_that_has_joined_is_told_from_one_that_waits():
    waiting = (f"{TORCH}/distributed/distributed_c10d.py", 1, "all_reduce")
    joining = (torch.distributed.algorithms.Join.__exit__.__code__.co_filename, 9, "__exit__")
    assert has_run_out_of_data(Locator().locate([waiting, joining, *USER]))
    assert not has_run_out_of_data(Locator().locate([waiting, *USER]))


def test_a_line_that_waits_in_c_is_told_by_its_text(tmp_path):
    script = tmp_path / "loop\x1b.py"
    script.write_text("work.wait()\n")
    location = Locator().locate([(str(script), 1, "main")])
    assert (location.where, location.activity) == (r"loop\x1b.py:1 in main", "communicating")


def test_an_installed_program_counts_as_the_users_own_code():
    file = "/env/site-packages/trainer/loop.py"
    names = {"Locator": Locator}
    exec(compile("locator = Locator()", file, "exec"), names)
    assert names["locator"].locate([(file, 5, "fit"), *USER]).where == "loop.py:5 in fit"


def test_a_stack_of_only_ranktracks_frames_says_nothing_about_the_program():
    at_exit = [(threads.__file__, 1, "wait_until"), (shutdown.__file__, 1, "_on_exit")]
    assert Locator().has_left_program(at_exit)
    assert not Locator().has_left_program([*at_exit, *USER])
    assert not Locator().has_left_program([(f"{TORCH}/distributed/distributed_c10d.py", 1, "barrier")])
