"""Tells from a thread's stack whether it works, waits for other ranks, or may be waiting for its GPU.

A thread is "communicating" only inside a call that blocks for other ranks, and not in whatever else runs
under torch.distributed. It is "synchronizing" in a backward pass, and in an operation that reads from a GPU.
Any other operation of torch's can wait too, since a launch blocks once the GPU's queue is full. But that is
assumed only of a thread that has stayed in one such operation while its rank is stuck.

That a thread is *on its host* is a stronger claim than "working": nothing in it can be a wait for a GPU.

Functions that are written in C have no frames, so they are told by the instruction that the caller is at.
"""

from __future__ import annotations

import dis
import functools
import itertools
import linecache
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from ranktrack._capture.stacks import Frame, Stack
from ranktrack._diagnosis.evidence import origins
from ranktrack._model.evidence import Activity

# These patterns match the files and names of Python functions.
_DISTRIBUTED_API = re.compile(r"/torch/distributed/(distributed_c10d|_functional_collectives)\.py$")
_BLOCKS_FOR_RANKS = re.compile(
    r"all_|reduce|broadcast|gather|scatter|i?send|i?recv|batch_isend_irecv|(monitored_)?barrier"
    r"|(init|destroy)_process_group|(new|split|shrink)_(sub)?group"
)
_TRACKERS_ALL_REDUCE = re.compile(
    rf"^{re.escape(origins.RANKTRACK_FOLDER)}_worker/all_reduce/(collective|agreement)\.py$"
)
_AUTOGRAD = re.compile(r"/torch/autograd/(graph|__init__)\.py$")
_RUNS_BACKWARD = frozenset(["_engine_run_backward", "backward", "grad"])
_WAITS_FOR_GPU = frozenset(["synchronize", "empty_cache"])
_PRINTS_A_TENSOR = re.compile(r"/torch/_tensor_str\.py$")
_DISPATCHES = re.compile(r"/torch/(_ops|overrides)\.py$")
"""These files only pass a call on to C, so their caller's line shows what is called."""
_PYTHONS_WAITS = re.compile(
    r"/(queue|threading|selectors|socket|ssl|subprocess|multiprocessing/(connection|queues|synchronize))\.py$"
)

# These patterns match what is called in C, as the source spells it, such as "self.work.wait".
_CALLS_RANKS = re.compile(
    r"(?<!\bos)\.wait$|\bwait_tensor\b|\b_?store\.(multi_)?get$|\bTCPStore$"
    r"|\._(rebuild_buckets|broadcast_coalesced|verify_params_across_processes|end_coalescing)$"
)
_READS_FROM_GPU = re.compile(
    r"\.(item|cpu|tolist|numpy|to|cuda|nonzero|equal|allclose|synchronize)$"
    r"|^(float|int|bool|math\.is(nan|inf|finite))$"
)
_CALLS_WAIT = re.compile(r"(^|\.)(sleep|recv\w*|accept|select|poll|get|wait\w*|pause|input|stdin\.\w+)$")
_CALLS_HOST = re.compile(rf"^({'|'.join(sorted(sys.stdlib_module_names))})\.|\.acquire$")

# These patterns match a line of source, where the instruction is unknown.
_CALLEE = re.compile(r"([\w.]+)\s*\(")
_TESTS_TRUTH_IN_SOURCE = re.compile(r"\b(if|elif|while|assert)\b.*\.(any|all|isnan|isinf|isfinite)\(")

# These patterns match the names of instructions. Python does not hand the GIL over at the first two kinds, so
# a thread that is found there is in C code which has released it, as a tensor's methods do.
_TESTS_TRUTH = re.compile(r"(POP_JUMP_(FORWARD_)?|JUMP_)IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT")
_APPLIES_OPERATOR = re.compile(r"BINARY_|STORE_(SUBSCR|SLICE)|COMPARE_OP|UNARY_")
_LOOPS_OR_LOCKS = re.compile(r"(POP_)?JUMP_BACKWARD|BEFORE_WITH")
_LOADS_VARIABLE = re.compile(r"LOAD_(GLOBAL|NAME|FAST|DEREF)")
_LOADS_ATTRIBUTE = re.compile(r"LOAD_(ATTR|METHOD|SUPER_ATTR)")

_SLEEPS_ON_HOST = re.compile(r"nanosleep|pipe_|wait_for_partner|do_wait|wait_woken|sk_wait|unix_stream")
"""A thread sleeps in these functions of Linux for a timer, a pipe, a child or a socket. A wait for a GPU
spins, or sleeps in the driver, in `poll` or on a futex."""


class _Operation(NamedTuple):
    """What a frame does that has no frame of its own."""

    callees: Sequence[str] = ()
    tests_truth: bool = False
    applies_operator: bool = False
    loops_or_locks: bool = False


def blocking_call(frames: Sequence[Frame]) -> str | None:
    """Returns the name of the function of torch.distributed that the thread is blocked in, if any."""
    for file, _, function in reversed(_inside_last_call(frames)):
        if _BLOCKS_FOR_RANKS.match(function) and _DISTRIBUTED_API.search(file):
            return function
    return None


def is_in_backward(frames: Sequence[Frame]) -> bool:
    """Returns whether the thread is inside autograd's engine, and in no hook that the engine has called."""
    file, _, function = frames[0]
    return function in _RUNS_BACKWARD and _AUTOGRAD.search(file) is not None


def activity_of(stack: Stack, *, has_gpu: bool, stands_still: bool) -> Activity:
    """Judges a stack. With `stands_still`, the thread has long been at this very instruction."""
    frames = stack.frames
    inside = _inside_last_call(frames)
    if blocking_call(frames) or any(_TRACKERS_ALL_REDUCE.search(file) for file, _, _ in inside):
        return "communicating"
    file, _, function = frames[0]
    origin = origins.origin_of(file)
    if origin == "python":
        return "working"
    operation = _operation_of(stack)
    if any(map(_CALLS_RANKS.search, operation.callees)):
        return "communicating"
    if is_in_backward(frames) or (origin == "framework" and function in _WAITS_FOR_GPU):
        return "synchronizing"
    if not has_gpu:
        return "working"
    reads = operation.tests_truth or any(map(_READS_FROM_GPU.search, operation.callees))
    if reads or _PRINTS_A_TENSOR.search(file) or (stands_still and _may_launch(file, operation)):
        return "synchronizing"
    return "working"


def is_in_python(stack: Stack) -> bool:
    """Returns whether a working thread is in the interpreter or its library, neither of which uses a GPU."""
    if origins.origin_of(stack.frames[0][0]) == "python":
        return True
    operation = _operation_of(stack)
    return operation.loops_or_locks or any(map(_CALLS_HOST.search, operation.callees))


def awaits_work(stack: Stack) -> bool:
    """Returns whether a thread sleeps, or waits for something to arrive. A lock or a file is not that."""
    file = stack.frames[0][0]
    if _PYTHONS_WAITS.search(file) and origins.origin_of(file) == "python":
        return True
    return any(map(_CALLS_WAIT.search, _operation_of(stack).callees))


def sleeps_on_host(task: Path) -> bool:
    """Returns whether Linux shows a thread, given by its folder in /proc, as waiting for what is no GPU."""
    try:
        state = (task / "stat").read_bytes().rpartition(b")")[2].split()[0]
        return state == b"D" or _SLEEPS_ON_HOST.search((task / "wchan").read_text()) is not None
    except (OSError, IndexError):
        return False


def _inside_last_call(frames: Sequence[Frame]) -> list[Frame]:
    """Returns the frames of Python, torch and ranktrack inside the program's innermost call or import."""

    def is_inside(frame: Frame) -> bool:
        return not origins.is_programs(frame) and not frame[0].startswith("<frozen importlib")

    return list(itertools.takewhile(is_inside, frames))


def _may_launch(file: str, operation: _Operation) -> bool:
    """Returns whether the operation may be one of torch's, going by its name."""
    if operation.applies_operator or _DISPATCHES.search(file) or origins.GENERATED_BY_TORCH.search(file):
        return True
    torch = sys.modules["torch"]
    # `vars` is used because asking torch for an attribute can import a module.
    owners = [torch, torch._C, torch._C.TensorBase, torch.nn.functional, torch.linalg, torch.cuda.CUDAGraph]
    names = [callee.rpartition(".")[2] for callee in operation.callees if "." in callee]
    return any(name in vars(owner) for name in names for owner in owners)


def _operation_of(stack: Stack) -> _Operation:
    """Reads the instruction that the thread is at. If that is unknown, its whole line has to do."""
    if sys.version_info >= (3, 11) and stack.code and not _DISPATCHES.search(stack.frames[0][0]):
        # Code that torch has compiled can have constants which must be neither hashed nor printed.
        code = stack.code.replace(co_consts=(None,) * len(stack.code.co_consts))
        return _operations_in(code).get(stack.offset, _Operation())

    callers = (frame for frame in stack.frames if not _DISPATCHES.search(frame[0]))
    file, line_number, _ = next(callers, stack.frames[0])
    line = linecache.getline(file, line_number)
    callees = _CALLEE.findall(line)
    tests_truth = bool(_TESTS_TRUTH_IN_SOURCE.search(line))
    return _Operation(callees, tests_truth, applies_operator="[" in line and not callees)


@functools.lru_cache(256)
def _operations_in(code: CodeType) -> dict[int, _Operation]:
    """Returns the operations of a function by their offsets. It needs the columns that came with Python 3.11.

    A call begins at the same column as the instructions that load its callee, and its arguments do not.
    """
    operations = {}
    loaded: dict[object, str] = {}
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        line, _, column, _ = instruction.positions  # type: ignore[attr-defined,misc,unused-ignore]
        start = (line, column)
        if _LOADS_VARIABLE.match(name):
            loaded[start] = str(instruction.argval)
        elif _LOADS_ATTRIBUTE.match(name):
            loaded[start] = f"{loaded.get(start, '')}.{instruction.argval}"
        elif "CALL" in name:
            operations[instruction.offset] = _Operation([loaded.get(start, "")])
        elif _TESTS_TRUTH.match(name):
            operations[instruction.offset] = _Operation(tests_truth=True)
        elif _APPLIES_OPERATOR.match(name):
            operations[instruction.offset] = _Operation(applies_operator=True)
        elif _LOOPS_OR_LOCKS.match(name):
            operations[instruction.offset] = _Operation(loops_or_locks=True)
    return operations
