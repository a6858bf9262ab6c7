"""Which line a stack is named by, and what its thread is taken to do. `test_places.py` has the real jobs."""

import _thread
import concurrent.futures
import contextlib
import multiprocessing.popen_fork
import os
import queue
import runpy
import subprocess
import sys
import threading
import time
import types

import pytest
import torch

from ranktrack._diagnosis.evidence.locations import Locator, has_left_program, has_run_out_of_data
from ranktrack._runtime import threads
from ranktrack._worker import shutdown
from ranktrack._worker.all_reduce import collective
from tests.support.jobs import until

TORCH = os.path.dirname(torch.__file__)  # noqa: PTH120
C10D = f"{TORCH}/distributed/distributed_c10d.py"
USER = [("/home/me/data.py", 41, "read_shard"), ("/home/me/train.py", 88, "main")]
BACKWARD = [(f"{TORCH}/autograd/graph.py", 1, "_engine_run_backward"), (f"{TORCH}/_tensor.py", 1, "backward")]


def locate(frames, *other_threads):
    return Locator().locate_frozen(0, dict(enumerate([frames, *other_threads])), 0)


def torchs(file, function):
    return f"{TORCH}/{file}.py", 1, function


@pytest.mark.parametrize(
    ("inner", "activity", "call"),
    [
        ([], "working", None),
        ([(threading.__file__, 1, "wait"), torchs("utils/data/dataloader", "__next__")], "working", None),
        ([("/tmp/torchinductor_me/ab/cab.py", 1, "call")], "working", None),
        ([torchs("distributed/pipelining/stage", "forward_one_chunk")], "working", None),
        ([torchs("distributed/fsdp/_fully_shard/_fsdp_param", "all_gather_inputs")], "working", None),
        ([torchs("distributed/tensor/_dispatch", "dispatch")], "working", None),
        ([torchs("distributed/checkpoint/filesystem", "_write_item")], "working", None),
        ([torchs("nn/parallel/distributed", "forward")], "working", None),
        ([(C10D, 1, "get_rank")], "working", None),
        ([("<frozen importlib._bootstrap>", 1, "_load"), (C10D, 1, "init_process_group")], "working", None),
        (BACKWARD, "synchronizing", None),
        ([torchs("cuda/streams", "synchronize")], "synchronizing", None),
        ([(C10D, 1, "barrier"), torchs("distributed/c10d_logger", "wrapper")], "communicating", "barrier"),
        ([(C10D, 1, "all_gather"), (C10D, 1, "all_gather_object")], "communicating", "all_gather_object"),
        ([(C10D, 1, "_new_group_with_tag"), (C10D, 1, "new_group")], "communicating", "new_group"),
        (
            [(C10D, 1, "gather"), torchs("distributed/checkpoint/utils", "gather_object")],
            "communicating",
            "gather",
        ),
        (
            [torchs("distributed/rendezvous", "_create_c10d_store"), (C10D, 1, "init_process_group")],
            "communicating",
            "init_process_group",
        ),
        (
            [torchs("_ops", "__call__"), torchs("distributed/_functional_collectives", "all_reduce")],
            "communicating",
            "all_reduce",
        ),
        ([(collective.__file__, 1, "_agree")], "communicating", None),
    ],
)
def test_the_location_is_the_users_innermost_line_and_the_activity_is_torchs(inner, activity, call):
    location = locate([*inner, *USER])
    assert (location.where, location.activity, location.call) == ("data.py:41 in read_shard", activity, call)
    assert location.stack.endswith("data.py:41 in read_shard\ntrain.py:88 in main")


def test_the_users_code_that_a_collective_calls_is_at_work():
    assert locate([USER[0], (C10D, 1, "all_gather_object"), USER[1]]).activity == "working"


def test_ddps_forward_communicates_only_where_it_does():
    code = torch.nn.parallel.DistributedDataParallel._pre_forward.__code__
    frames = [(code.co_filename, line, code.co_name) for _, _, line in code.co_lines() if line]
    assert {locate([frame, *USER]).activity for frame in frames} == {"working", "communicating"}


def test_a_rank_that_has_joined_is_told_from_one_that_waits():
    waiting = (C10D, 1, "all_reduce")
    joining = (torch.distributed.algorithms.Join.__exit__.__code__.co_filename, 9, "__exit__")
    assert has_run_out_of_data(locate([waiting, joining, *USER]))
    assert not has_run_out_of_data(locate([waiting, *USER]))


def test_a_stack_of_only_ranktracks_frames_says_nothing_about_the_program():
    at_exit = [(threads.__file__, 1, "wait_until"), (shutdown.__file__, 1, "_on_exit")]
    assert has_left_program(at_exit)
    assert not has_left_program([*at_exit, *USER])
    assert not has_left_program([(C10D, 1, "barrier")])


def test_a_files_name_is_made_printable():
    assert locate([("/home/me/loop\x1b.py", 1, "main")]).where == r"loop\x1b.py:1 in main"


# Whose code it is. In each of these sources, the frame is at the last line.

CALL = "def run():\n    for name in names:\n        check(name)\n    call()"
LOOP = (
    "def run():\n    for item in (\n        items\n    ):\n# a comment\n        if item:\n            call()"
)
TORCH_LOOP = f"import torch\n{LOOP}"
TRAINING_LOOP = f"import torch\ndef step(): loss.backward()\n{LOOP}"


@pytest.mark.parametrize(
    ("outermost_first", "where", "detail"),
    [
        ({"train": TORCH_LOOP, "data": CALL, "PIL/image": LOOP}, "data", "inside PIL, at image"),
        ({"train": LOOP, "numpy/sums": LOOP}, "train", "inside numpy, at sums"),
        ({"train": TORCH_LOOP, "transformers/llama": TORCH_LOOP}, "train", "inside transformers, at llama"),
        ({"train": CALL, "ours/loop": TORCH_LOOP, "ours/data": CALL}, "data", "under train"),
        ({"train": CALL, "ours/loop": LOOP, "ours/data": CALL, "PIL/image": LOOP}, "data", "under train"),
        ({"train": CALL, "ours/setup": CALL}, "setup", "under train"),
        ({"ours/main": CALL, "ours/loop": LOOP, "PIL/image": LOOP}, "loop", "inside PIL, at image"),
        ({"train": CALL, "fire/core": LOOP, "ours/loop": TORCH_LOOP}, "loop", "under train"),
        ({"seeds": TORCH_LOOP, "ours/loop": TRAINING_LOOP, "ours/data": CALL}, "data", "under seeds"),
        ({"train": CALL, "lightning/fit": TORCH_LOOP, "model": CALL}, "model", None),
        ({"hf/fit": TRAINING_LOOP, "collate": CALL, "hf/tokens": LOOP}, "collate", "inside hf, at tokens"),
        ({"ours/main": CALL, "lightning/fit": TORCH_LOOP, "ours/model": CALL}, "model", None),
    ],
)
def test_the_packages_that_lead_to_the_training_loop_are_the_users(tmp_path, outermost_first, where, detail):
    frames = []
    for name, source in outermost_first.items():
        file = tmp_path / ("site-packages" if "/" in name else "") / f"{name}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
        frames.insert(0, (str(file), len(source.splitlines()), "run"))
    location = locate(frames)
    assert location.where.partition(".py")[0] == where
    assert (location.detail and location.detail.partition(".py")[0]) == detail
    assert os.path.basename(frames[0][0]) in location.stack  # noqa: PTH119


@pytest.mark.parametrize("starter", [runpy.run_path, multiprocessing.popen_fork.Popen._launch])
def test_the_loop_that_has_started_the_ranks_is_not_the_training_loop(tmp_path, starter):
    package = tmp_path / "site-packages/ours.py"
    package.parent.mkdir()
    package.write_text(LOOP)
    launcher = tmp_path / "launch.py"
    launcher.write_text(TORCH_LOOP)
    started_by = [(starter.__code__.co_filename, 1, starter.__name__), (str(launcher), 8, "run")]
    location = locate([(str(package), 7, "run"), USER[1], *started_by])
    assert location.stack == "ours.py:7 in run\ntrain.py:88 in main"
    assert location.where == "ours.py:7 in run"


def test_a_dataclass_of_the_users_package_does_not_hide_what_it_calls(tmp_path):
    file = tmp_path / "site-packages/ours.py"
    file.parent.mkdir()
    file.write_text(LOOP)
    frames = [(str(file), 1, "__post_init__"), ("<string>", 3, "__init__"), (str(file), 7, "run")]
    assert locate(frames).where == "ours.py:1 in __post_init__"


def test_the_scripts_line_stays_in_the_stack_of_a_deep_package():
    deep = [("/env/site-packages/ours/model.py", line, "forward") for line in range(1, 40)]
    assert locate([*deep, USER[1]]).stack.endswith("train.py:88 in main")


def test_a_frozen_ranks_hook_is_found_on_autograds_thread():
    hook = [("/home/me/model.py", 7, "clip")]
    monitor = [("/home/me/monitor.py", 3, "watch"), (threading.__file__, 1, "_bootstrap")]
    location = locate([*BACKWARD, *USER], monitor, [], hook)
    assert (location.where, location.activity) == ("model.py:7 in clip", "working")
    assert location.detail == "in autograd's thread, for which data.py:41 in read_shard waits"
    assert locate([*BACKWARD, *USER], monitor).where == locate(USER, hook).where == "data.py:41 in read_shard"


# What a live thread does.


class Blocked:
    """Runs a statement on a thread. Its `tensor`, `work` and `store` block in C, as the real ones do."""

    def __init__(self, folder, cleanup):
        self.gate = threading.Lock()
        self.gate.acquire()
        self._folder = folder
        self._cleanup = cleanup

    def run(self, statement, **names):
        methods = ["item", "wait", "get", "matmul", "__bool__", "__getitem__"]
        blocker = type("Blocker", (), dict.fromkeys(methods, self.gate.acquire))()
        names |= {"tensor": blocker, "work": blocker, "store": blocker, "gate": self.gate}
        file = self._folder / "train.py"
        file.write_text(statement)
        thread = threading.Thread(target=exec, args=[compile(statement, file, "exec"), names], daemon=True)
        thread.start()
        self._cleanup.callback(thread.join, 60)
        self._cleanup.callback(self.gate.release)
        return thread.ident


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def blocked(tmp_path, cleanup, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    return Blocked(tmp_path, cleanup)


def settled(thread, *, is_stuck, condition=lambda location: True):
    """Returns the thread's location in `train.py`, once it has been the same for many samples."""
    locator = Locator()

    def look():
        locations = []
        for _ in range(20):
            locations.append(locator.locate_thread(thread, is_stuck=is_stuck))
            time.sleep(0.001)
        location = locations[-1]
        is_settled = set(locations[10:]) == {location} and location.where.startswith("train.py")
        return is_settled and condition(location) and location

    return until(look)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="instructions have no columns")
@pytest.mark.parametrize(
    ("statement", "usually", "when_stuck"),
    [
        ("work.wait()", "communicating", "communicating"),
        ("store.get(True)", "communicating", "communicating"),
        ("total = (\n    'é',\n    tensor\n    .item(\n    ),\n)", "synchronizing", "synchronizing"),
        ("if tensor: pass", "synchronizing", "synchronizing"),
        ("str(bool(tensor))", "synchronizing", "synchronizing"),
        ("tensor[True]", "working", "synchronizing"),
        ("tensor.matmul(True)", "working", "synchronizing"),
        ("int(gate.acquire())", "working", "working"),
        ("gate.acquire(bool(1)) or work.wait()", "working", "working"),
    ],
)
def test_a_call_into_c_is_told_by_its_instruction(blocked, statement, usually, when_stuck):
    thread = blocked.run(statement)
    for is_stuck, activity in [(False, usually), (True, when_stuck)]:
        location = settled(thread, is_stuck=is_stuck, condition=lambda seen: seen.activity == activity)  # noqa: B023
    assert location.is_on_host == (when_stuck == "working")


def test_an_unknown_call_into_c_is_not_taken_to_be_on_the_host(blocked):
    location = settled(blocked.run("kernel()", kernel=blocked.gate.acquire), is_stuck=True)
    assert (location.activity, location.is_on_host) == ("working", False)


def test_a_thread_that_spins_in_python_is_on_its_host(blocked, cleanup):
    goes_on = [True]
    thread = blocked.run("while goes_on: pass", goes_on=goes_on)
    cleanup.callback(goes_on.clear)
    locator = Locator()
    until(lambda: locator.locate_thread(thread, is_stuck=True).is_on_host)


@pytest.mark.parametrize(
    ("line", "activity", "is_on_host"),
    [
        ("values[index]", "synchronizing", False),
        ("values.view(size, -1)", "synchronizing", False),
        ("flash_attention.forward(values)", "working", False),
        ("gc.collect()", "working", True),
    ],
)
def test_a_rank_that_holds_the_gil_may_wait_for_its_gpu(blocked, tmp_path, line, activity, is_on_host):
    script = tmp_path / "train.py"
    script.write_text(line)
    location = locate([(str(script), 1, "main")])
    assert (location.activity, location.is_on_host) == (activity, is_on_host)


def test_code_with_odd_constants_can_be_located(blocked):
    """torch.compile makes such code."""

    def compiled(tensor):
        tensor.item()

    compiled.__code__ = compiled.__code__.replace(co_filename="train.py", co_consts=(None, [], slice(1)))
    settled(blocked.run("compiled(tensor)", compiled=compiled), is_stuck=True, condition=is_synchronizing)


def is_synchronizing(location):
    return location.activity == "synchronizing"


def test_without_a_gpu_nothing_is_read_from_one(blocked, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert settled(blocked.run("tensor.item()"), is_stuck=True).activity == "working"


def test_waiting_for_an_event_or_a_child_is_no_communication(blocked, cleanup):
    event = threading.Event()
    child = cleanup.enter_context(start_cat())
    thread = blocked.run("event.wait()\nchild.wait()", event=event, child=child)
    cleanup.callback(child.stdin.close)
    assert settled(thread, is_stuck=True).activity == "working"
    event.set()
    assert settled(thread, is_stuck=True, condition=lambda seen: seen.is_on_host).activity == "working"


def start_cat():
    return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_linux_shows_that_a_thread_is_on_its_host_whatever_its_line(blocked, cleanup):
    child = cleanup.enter_context(start_cat())
    thread = blocked.run("pipe.item()", pipe=types.SimpleNamespace(item=child.stdout.read))
    cleanup.callback(child.stdin.close)
    assert settled(thread, is_stuck=True, condition=lambda seen: seen.is_on_host).activity == "working"


@pytest.mark.parametrize("statement", ["batches.get()", "future.result()"])
def test_a_wait_for_some_thread_says_where_the_others_are(blocked, cleanup, monkeypatch, statement):
    # Earlier tests in this process may have left threads, which would take the few places.
    monkeypatch.setattr("ranktrack._diagnosis.evidence.locations._MOST_OTHER_THREADS", 1000)
    batches = queue.Queue()
    released = threading.Lock()
    released.acquire()

    def prefetch():
        released.acquire()
        batches.put(None)

    pool = cleanup.enter_context(concurrent.futures.ThreadPoolExecutor(1))
    thread = blocked.run(statement, batches=batches, future=pool.submit(prefetch))
    cleanup.callback(released.release)
    settled(thread, is_stuck=True, condition=lambda seen: " in prefetch" in (seen.detail or ""))


def test_a_thread_that_ran_before_the_backward_pass_is_not_autograds(blocked, cleanup):
    def monitor():
        has_started.set()
        is_over.wait()

    has_started = threading.Event()
    is_over = threading.Event()
    cleanup.callback(is_over.set)
    _thread.start_new_thread(monitor, ())
    has_started.wait()
    event = threading.Event()
    names = {"gate": blocked.gate}
    exec(compile("def _engine_run_backward(): gate.acquire()", BACKWARD[0][0], "exec"), names)
    thread = blocked.run("event.wait()\nbackward()", event=event, backward=names["_engine_run_backward"])
    locator = Locator()
    locator.locate_thread(thread, is_stuck=False)
    event.set()
    until(lambda: locator.locate_thread(thread, is_stuck=False).activity == "synchronizing")
