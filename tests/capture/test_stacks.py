"""The main thread's real frames, read from another thread, with a launcher around the user's program."""

import gc
import re
import runpy
import subprocess
import sys
import threading
import traceback
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import click
import pytest

from ranktrack._capture import stacks
from ranktrack._capture.child_stacks import frames_of_child
from ranktrack._diagnosis.evidence.locations import Locator
from tests.support.jobs import until

LAUNCHER = "/env/site-packages/ranktrack_integrations/_run/start.py"
CHECKED_OUT_LAUNCHER = "/src/integrations/ranktrack_integrations/_run/start.py"
PROGRAM = "def fit():\n    return library(wrapper, look)\nfor _ in [0]: seen = fit()\n"


def caller_in(file):
    """A function whose frame is in `file`, and which calls its first argument with the others."""
    names = {}
    exec(compile("def call(function, *args):\n    return function(*args)", file, "exec"), names)
    return names["call"]


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def launch(program, look, *, launcher=LAUNCHER, library="/env/site-packages/datasets/table.py"):
    """Makes a locator and runs `program` as `ranktrack run` does. Returns what `look(locator)` saw inside."""
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(PROGRAM)
    call = caller_in(launcher)

    @click.command()
    def command():
        locator = call(Locator)
        names = {"library": caller_in(library), "wrapper": call, "look": lambda: look(locator)}
        return call(runpy.run_path, str(program), names, "__main__")["seen"]

    return caller_in("/env/bin/ranktrack")(lambda: command([], standalone_mode=False))


def location(locator):
    """Without the frames of this file and of pytest."""
    frames = on_another_thread(lambda: stacks.stack_of(threading.main_thread().ident)).frames
    frames = frames[: [file for file, _, _ in frames].index("/env/bin/ranktrack") + 1]
    frames = [frame for frame in frames if frame[0] not in (__file__, threading.__file__)]
    return locator.locate_frozen(0, {0: frames}, 0)


@pytest.mark.parametrize("launcher", [LAUNCHER, CHECKED_OUT_LAUNCHER])
@pytest.mark.parametrize("program", ["train.py", "site-packages/trainer/train.py"])
def test_of_a_launched_program_only_its_own_lines_count_as_the_users(tmp_path, program, launcher):
    seen = launch(tmp_path / program, location, launcher=launcher)
    assert seen.where == "train.py:2 in fit"
    assert seen.stack.splitlines()[1:] == ["table.py:2 in call", seen.where, "train.py:3 in <module>"]


def test_the_launcher_does_not_make_the_other_integrations_the_users(tmp_path):
    adapter = "/env/site-packages/ranktrack_integrations/lightning.py"
    assert launch(tmp_path / "train.py", location, library=adapter).where == "train.py:2 in fit"


def test_the_main_stack_starts_at_the_launched_program(tmp_path):
    def look(locator):
        return on_another_thread(stacks.main_stack)

    stack = launch(program := tmp_path / "train.py", look)
    files = re.findall(r'File "(.*)", line', stack)
    assert files[:4] == [str(program), str(program), "/env/site-packages/datasets/table.py", LAUNCHER]
    assert stack.splitlines()[0].endswith("in <module>")


def test_the_main_stack_is_whole_if_no_frame_is_the_main_modules(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))  # as in a spawned child
    stack = on_another_thread(stacks.main_stack)
    assert traceback.extract_stack()[0].filename in stack.splitlines()[0]
    assert __file__ in stack


@pytest.mark.parametrize(
    "read",
    [stacks.main_stack, stacks.is_calling_other_ranks, lambda: stacks.stack_of(threading.get_ident())],
)
@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_the_garbage_collector_pauses_while_frames_are_read_and_is_left_as_it_was(monkeypatch, switch, read):
    current_frames, was_enabled = sys._current_frames, []
    monkeypatch.setattr(stacks, "_MUST_PAUSE_GC", True)
    monkeypatch.setattr(
        sys, "_current_frames", lambda: was_enabled.append(gc.isenabled()) or current_frames()
    )
    switch()
    try:
        read()
        assert was_enabled == [False] and gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


def test_reading_a_stack_keeps_none_of_its_variables_alive():
    def step():
        batch = {1}
        on_another_thread(lambda: stacks.stack_of(threading.main_thread().ident))
        on_another_thread(stacks.is_calling_other_ranks)
        return weakref.ref(batch)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


CHILD = """import sys, threading, time
class Shard:
    def __init__(self):
        sys.stdin.read()
def größe():
    yield Shard()
def 读():
    return list(größe())
threading.Thread(target=time.sleep, args=[999], daemon=True).start()
读()
"""


def test_a_childs_stack_is_read_from_its_memory(tmp_path):
    """It fails on a version of Python whose structs `child_stacks.py` does not know."""
    script = tmp_path / "🐍.py"
    script.write_text(CHILD)
    lines = [(4, "__init__"), (6, "größe"), (8, "读"), (10, "<module>")]
    with subprocess.Popen([sys.executable, "-S", script], stdin=subprocess.PIPE) as child:
        until(lambda: frames_of_child(child.pid) == [(str(script), *line) for line in lines])
    assert child.returncode == 0


def test_a_child_that_is_no_python_or_has_ended_has_no_stack():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert frames_of_child(child.pid) == []
    assert frames_of_child(child.pid) == []
