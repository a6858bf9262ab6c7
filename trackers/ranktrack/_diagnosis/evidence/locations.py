"""Tells from a thread's frames where it is in the user's code, and whether it waits for other ranks."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from typing import Literal

from ranktrack._capture.stacks import Frame
from ranktrack._model.evidence import Location
from ranktrack._model.text import cut, printable

Origin = Literal["user", "library", "plumbing"]

_MOST_LINES = 10
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep  # noqa: PTH120 - as the frames spell it
_PYTHON = os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep  # noqa: PTH120
_PACKAGE = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_NEVER_OWN = {"torch", "ranktrack", "click"}
_LAUNCHER = re.compile(r"/ranktrack_integrations/_run/|/bin/ranktrack$")  # `ranktrack run`
_PLUMBING = re.compile(r"/torch/(_ops|_tensor|overrides|utils/_contextlib)\.py$")
_GENERATED = re.compile(r"^<eval_with_key>|/torchinductor")
_COMMUNICATING = re.compile(
    r"/torch/distributed/(?!checkpoint/)|/torch/nn/parallel/distributed\.py$|/deepspeed/comm/"
    rf"|^{re.escape(_OURS)}_transport/(collective|verdict)\.py$"
)
_SYNCHRONIZING = re.compile(r"/torch/(autograd/(graph|__init__)|cuda/(__init__|streams))\.py$")
_PIPELINE = re.compile(r"/torch/distributed/pipelining/|/deepspeed/runtime/pipe/|/pipeline_parallel/")
_JOINED = re.compile(r"^join\.py:\d+ in __exit__$", re.MULTILINE)
_POINT_TO_POINT = frozenset(["send", "recv", "isend", "irecv", "batch_isend_irecv"])
# These are written in C, so they have no frame, and only the line that calls them shows them.
_WAITS = re.compile(r"\.wait\(")
_WAITS_FOR_GPU = re.compile(
    r"\.(item|cpu|tolist|numpy|to|cuda|any|all)\(|\b(float|int|bool|isnan|isinf|isfinite)\("
)
_READS_A_TENSOR = re.compile(r"/torch/_tensor(_str)?\.py$")  # to print it, for one


class Locator:
    """Make it on the training thread. After that only the observer's thread calls it.

    An installed package counts as the user's if it was on the stack then, or once it runs as `__main__`.
    """

    def __init__(self) -> None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        self._own_packages = _packages_of(files)
        self._origin = functools.lru_cache(4096)(self._find_origin)
        self._locate = functools.lru_cache(1024)(self._find_location)
        self.has_seen_pipeline = False

    def locate(self, frames: Sequence[Frame]) -> Location:
        main = getattr(sys.modules.get("__main__"), "__file__", None)
        new = _packages_of([str(main)]) - self._own_packages
        if new:
            self._own_packages |= new
            self._origin.cache_clear()
            self._locate.cache_clear()
        is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)
        return self._locate(tuple(frames), is_initialized())

    def _find_location(self, frames: Sequence[Frame], has_gpu: bool) -> Location:
        own = [index for index, frame in enumerate(frames) if self._origin(frame[0]) == "user"]
        first = own[0] if own else 0
        inner = next((frame for frame in frames if self._origin(frame[0]) != "plumbing"), frames[0])
        self.has_seen_pipeline |= any(_is_in_pipeline(frame) for frame in frames)
        shown = sorted({0, max(first - 1, 0), *own})[:_MOST_LINES]
        stack = "\n".join(_describe(frames[index]) for index in shown)
        line = linecache.getline(*inner[:2]) if inner is frames[0] else ""
        if any(file.startswith("<frozen importlib") for file, _, _ in (frames[:first] if own else frames)):
            return Location(_describe(frames[first]), stack, "working")
        if _COMMUNICATING.search(inner[0]) or _WAITS.search(line):
            return Location(_describe(frames[first]), stack, "communicating")
        reads_gpu = has_gpu and (_WAITS_FOR_GPU.search(line) or _READS_A_TENSOR.search(frames[0][0]))
        may_wait = reads_gpu or _SYNCHRONIZING.search(inner[0])
        return Location(_describe(frames[first]), stack, "synchronizing" if may_wait else "working")

    def _find_origin(self, file: str) -> Origin:
        if _PLUMBING.search(file) or file == f"{_OURS}_runtime.py":
            return "plumbing"
        if _LAUNCHER.search(file):
            return "library"
        package = _PACKAGE.match(file)
        if package:
            return "user" if package[1] in self._own_packages else "library"
        if file.startswith(_PYTHON) or file.startswith("<frozen "):
            return "plumbing"
        torch = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _OURS)  # noqa: PTH120
        return "library" if file.startswith((_OURS, torch + os.sep)) or _GENERATED.search(file) else "user"


def has_run_out_of_data(location: Location) -> bool:
    """Under torch's `Join`, such a rank only answers the others' collectives until the epoch ends."""
    return location.activity == "communicating" and _JOINED.search(location.stack) is not None


def _packages_of(files: Iterable[str]) -> set[str]:
    """The installed packages that hold these files, and that may be the user's."""
    matches = (_PACKAGE.match(file) for file in files if not _LAUNCHER.search(file))
    return {match[1] for match in matches if match} - _NEVER_OWN


def _is_in_pipeline(frame: Frame) -> bool:
    file, _, function = frame
    return bool(_PIPELINE.search(file) or (function in _POINT_TO_POINT and _COMMUNICATING.search(file)))


def _describe(frame: Frame) -> str:
    file, line, function = frame
    return printable(cut(f"{file.rpartition(os.sep)[2]}:{line} in {function}", 200)).replace("\n", " ")
