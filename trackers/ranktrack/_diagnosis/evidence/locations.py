"""Makes a `Location` of a thread's stack: the line that findings name, and what the thread does there.

The line is the innermost one of the user's own code, as `origins.py` defines that. While the thread only
waits for a helper, which is a loader's worker or autograd's thread, the helper's frames count as the inner
part of its stack. A location's `detail` keeps whichever line that choice has passed over.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ranktrack._capture.stacks import TRAINING_HOOKS, Frame, Stack, stack_of
from ranktrack._diagnosis.evidence import activities, helpers, origins
from ranktrack._model.evidence import Location
from ranktrack._model.text import cut, printable

_MOST_FRAMES = 10
_LONGEST_FRAME = 200
"""A location shows at most so many frames of so many characters, since every heartbeat carries one."""
_MOST_OTHER_THREADS = 2
"""A thread that waits for some other thread is described with the lines of at most this many."""
_RECENT_SAMPLES = 6
"""A thread that is at one instruction in this many samples in a row is taken to have stayed there."""
_FEWEST_MOVES = 2
"""One that has moved this often among them runs Python code. A single move may have been into a wait."""

_PIPELINE = re.compile(r"/torch/distributed/pipelining/|/deepspeed/runtime/pipe/|/pipeline_parallel/")
_BLOCKING_SENDS = frozenset(["send", "recv", "send_object_list", "recv_object_list"])
_ASYNCHRONOUS_SENDS = frozenset(["isend", "irecv", "batch_isend_irecv"])
_TRACEBACK_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)', re.MULTILINE)
_LEAVING_JOIN = re.compile(r"^join\.py:\d+ in __exit__$", re.MULTILINE)


class _Helper(NamedTuple):
    """Whoever does the work that the training thread waits for."""

    frames: tuple[Frame, ...]
    kind: str
    """This is equal on all ranks, so that their stacks still fold."""
    name: str


class Locator:
    """Finds where the training thread is, and caches its conclusions. Only the observer's thread calls it."""

    def __init__(self) -> None:
        self.has_seen_pipeline = False
        """This turns true once any stack has shown pipeline parallelism, in which ranks differ by design."""
        self.has_seen_stages = False
        """This is alike, but ignores asynchronous sends, which equal ranks use too, as in ring attention."""
        self._bystanders: frozenset[int] = frozenset()
        """These threads ran Python code outside a backward pass, so none of them is autograd's."""
        self._instructions: deque[tuple[Frame, int]] = deque(maxlen=_RECENT_SAMPLES)
        self._location = functools.lru_cache(1024)(self._find_location)

    def locate_thread(self, thread: int, *, is_stuck: bool) -> Location | None:
        """Returns where a thread is, or else the main thread; or None if it has left the user's program.

        With `is_stuck`, the rank has made no progress for unusually long, so a closer look is worth its cost.
        """
        stack = stack_of(thread)
        if stack is None:
            thread = threading.main_thread().ident or 0
            stack = stack_of(thread)
        if stack is None or has_left_program(stack.frames):
            return None

        autograds = None
        if activities.is_in_backward(stack.frames):
            others = map(stack_of, stack.threads - self._bystanders - {thread})
            autograds = helpers.autograds_stack(filter(None, others))
        else:
            self._bystanders = stack.threads
            worker = helpers.awaited_worker(thread, stack.frames, is_stuck=is_stuck)
            if worker:
                return self._in_worker(stack, worker)

        running = autograds or stack
        self._instructions.append((running.frames[0], running.offset))
        if not is_stuck:
            return self._in_process(stack, autograds, stands_still=False)

        moves = sum(earlier != later for earlier, later in itertools.pairwise(self._instructions))
        stands_still = moves == 0 and len(self._instructions) == _RECENT_SAMPLES
        location = self._in_process(stack, autograds, stands_still=stands_still)
        tasks = helpers.tasks_of_autograd(os.getpid()) if autograds else [task_of(thread)]
        location = _with_evidence_of_host(location, running, tasks, is_moving=moves >= _FEWEST_MOVES)
        if location.activity == "working" and not autograds and activities.awaits_work(stack):
            location = replace(location, awaits_work=True)
        if location.activity == "working" and _waits_for_a_thread(stack):
            return self._among_other_threads(thread, stack, location)
        return location

    def locate_frozen(self, pid: int, stacks: Mapping[int, Sequence[Frame]], thread: int) -> Location | None:
        """Returns where a frozen neighbour's thread is, given each thread's frames, the main one's last."""
        by_thread = {each: Stack(tuple(frames)) for each, frames in stacks.items() if frames}
        stack = by_thread.pop(thread, None)
        if stack is None:
            return None
        autograds = None
        if activities.is_in_backward(stack.frames):
            autograds = helpers.autograds_stack(by_thread.values())
        tasks = []
        if autograds:
            tasks = helpers.tasks_of_autograd(pid)
        elif thread == list(stacks)[-1]:
            tasks = [Path(f"/proc/{pid}/task/{pid}")]
        location = self._in_process(stack, autograds, stands_still=True)
        if _waits_for_a_thread(stack):  # The thread that holds the GIL is another, and may wait for anything.
            return location
        return _with_evidence_of_host(location, autograds or stack, tasks, is_moving=False)

    def _in_process(self, stack: Stack, autograds: Stack | None, *, stands_still: bool) -> Location:
        helper = _Helper(autograds.frames, "autograd's thread", "autograd's thread") if autograds else None
        return self._location(stack.frames, helper, autograds or stack, has_gpu_context(), stands_still)

    def _find_location(
        self,
        frames: Sequence[Frame],
        helper: _Helper | None,
        running: Stack,
        has_gpu: bool,
        stands_still: bool,
    ) -> Location:
        call = activities.blocking_call(running.frames)
        is_in_stage = call in _BLOCKING_SENDS or any(_PIPELINE.search(file) for file, _, _ in frames)
        self.has_seen_stages |= is_in_stage
        self.has_seen_pipeline |= is_in_stage or call in _ASYNCHRONOUS_SENDS
        activity = activities.activity_of(running, has_gpu=has_gpu, stands_still=stands_still)
        return replace(_place(frames, helper), activity=activity, call=call)

    def _in_worker(self, stack: Stack, worker: helpers.LoaderWorker) -> Location:
        state = ", stopped" if worker.is_stopped else ""
        name = f"loader worker {worker.number} [pid {worker.pid}{state}]"
        location = _place(stack.frames, _Helper(worker.frames, "a loader's worker", name))
        return replace(location, is_on_host=True)

    def _among_other_threads(self, thread: int, stack: Stack, location: Location) -> Location:
        """Adds what the other threads do to the location of one that waits for some thread.

        Nothing shows for which it waits. But a thread that a loader keeps waiting is taken to prefetch.
        """
        lines: set[tuple[bool, str]] = set()
        for other in sorted(stack.threads - {thread}):
            others = stack_of(other)
            if others is None or _is_ranktracks(others):
                continue
            worker = helpers.awaited_worker(other, others.frames, is_stuck=True)
            if worker:
                return self._in_worker(stack, worker)
            if activities.activity_of(others, has_gpu=has_gpu_context(), stands_still=True) != "working":
                location = replace(location, is_on_host=False)
            own = origins.own_frames([*others.frames, *origins.within_program(stack.frames)])
            if own and own[0] < len(others.frames):
                lines.add((_waits_for_a_thread(others), _describe(others.frames[own[0]])))
        shown = [line for _, line in sorted(lines)[:_MOST_OTHER_THREADS]]
        if not shown:
            return location
        subject = "another thread is" if len(shown) == 1 else "other threads are"
        return replace(location, detail=f"waiting, while {subject} in {' and '.join(shown)}")


def line_in_traceback(text: str) -> str | None:
    """Returns the user's innermost line in a traceback."""
    frames = [(file, int(line), function) for file, line, function in _TRACEBACK_FRAME.findall(text)]
    return _place(frames[::-1], None).where if frames else None


def has_left_program(frames: Sequence[Frame]) -> bool:
    """Returns whether the thread is in ranktrack with none of the program's code around it, as at exit."""
    return frames[0][0].startswith(origins.RANKTRACK_FOLDER) and not any(map(origins.is_programs, frames))


def has_run_out_of_data(location: Location) -> bool:
    """Returns whether the rank, under torch's `Join`, only answers the others until the epoch ends."""
    return location.activity == "communicating" and _LEAVING_JOIN.search(location.stack) is not None


def _with_evidence_of_host(
    location: Location, running: Stack, tasks: Sequence[Path], *, is_moving: bool
) -> Location:
    """Marks the location of a stuck thread if something shows that its host holds it up, and no GPU."""
    if location.activity == "communicating":
        return location
    if any(map(activities.sleeps_on_host, tasks)):
        return replace(location, activity="working", is_on_host=True)
    if location.activity == "working" and (
        is_moving or not has_gpu_context() or activities.is_in_python(running)
    ):
        return replace(location, is_on_host=True)
    return location


def has_gpu_context() -> bool:
    """Returns whether this process has begun to use a GPU. It makes no CUDA call."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def _waits_for_a_thread(stack: Stack) -> bool:
    """Returns whether the thread is in `threading`, as all are that wait for a queue, event or future."""
    return stack.frames[0][0] == threading.__file__


def _is_ranktracks(stack: Stack) -> bool:
    return any(
        file.startswith(origins.RANKTRACK_FOLDER) and file != TRAINING_HOOKS for file, _, _ in stack.frames
    )


def task_of(thread: int) -> Path:
    """Returns the folder in /proc of one of this process's threads. It may not exist."""
    native_ids = {each.ident: each.native_id for each in threading.enumerate()}
    native_ids[threading.main_thread().ident] = os.getpid()  # After a fork, Python may have the parent's.
    return Path(f"/proc/self/task/{native_ids.get(thread)}")


def _place(threads_frames: Sequence[Frame], helper: _Helper | None) -> Location:
    """Chooses and describes the lines of a thread and its helper. The activity is left as "working"."""
    helpers_frames = helper.frames if helper else ()
    frames = [*helpers_frames, *origins.within_program(threads_frames)]
    first_of_thread = len(helpers_frames)
    own = origins.own_frames(frames)
    programs = [index for index, frame in enumerate(frames) if origins.is_programs(frame)]
    scripts = [index for index in own if origins.origin_of(frames[index][0]) == "script"]

    threads_line = next((index for index in own if index >= first_of_thread), first_of_thread)
    # A helper may run none of the user's code, as when the data set is a library's.
    helpers_line = next((index for index in [*own, *programs] if index < first_of_thread), None)
    named = threads_line if helpers_line is None else helpers_line

    detail = None
    if helper and helpers_line is None:
        detail = f"waiting for {helper.name}" + (f" in {_describe(frames[0])}" if helper.frames else "")
    elif helper:
        detail = f"in {helper.name}, for which {_describe(frames[threads_line])} waits"
    elif scripts and scripts[0] != named:
        detail = f"under {_describe(frames[scripts[0]])}"
    elif programs and programs[0] != named:
        library = frames[programs[0]]
        detail = printable(f"inside {origins.package_of(library[0])}, at {_describe(library)}")

    # The stack has the innermost frame of all, the call that the user made, and then the user's frames.
    by_importance = [0, named, threads_line, max(named - 1, 0), *programs[:1], *scripts[:1], *own]
    shown = sorted(list(dict.fromkeys(by_importance))[:_MOST_FRAMES])
    lines = [_describe(frames[index]) for index in shown]
    if helper and helper.frames:
        lines.insert(sum(index < first_of_thread for index in shown), f"(the above is in {helper.kind})")
    return Location(_describe(frames[named]), "\n".join(lines), "working", detail=detail)


def _describe(frame: Frame) -> str:
    """Returns one printable line, as in "data.py:41 in read_shard"."""
    file, line, function = frame
    text = f"{file.rpartition(os.sep)[2]}:{line} in {function}"
    return printable(cut(text, _LONGEST_FRAME)).replace("\n", " ")
