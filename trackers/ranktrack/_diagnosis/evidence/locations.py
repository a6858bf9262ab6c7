"""Tells from a thread's frames where it is in the user's code, and whether it waits for other ranks.

Each frame's file has one of three origins. The innermost *user* frame is the line that findings name.
The innermost frame that is not *plumbing*, such as the standard library or a decorator of torch's, shows what
the thread is doing. All other files are *libraries*.
"""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Sequence
from typing import Literal

from ranktrack._capture.stacks import Frame, frames_of
from ranktrack._model.evidence import Activity, Location
from ranktrack._model.text import cut, printable

_Origin = Literal["user", "library", "plumbing"]

_MOST_FRAMES = 10
_LONGEST_FRAME = 200
"""A location shows at most so many frames of so many characters, since every heartbeat carries one."""

# Paths are compared as the frames spell them, so they are not resolved.
_RANKTRACK_FOLDER = __file__.rsplit(os.sep, 3)[0] + os.sep
_PYTHON_FOLDERS = os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep  # noqa: PTH120
_INSTALLED_PACKAGE = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_NEVER_THE_USERS = {"torch", "ranktrack", "click"}
_RANKTRACK_RUN = re.compile(r"/ranktrack_integrations/_run/|/bin/ranktrack$")
_PLUMBING = re.compile(
    rf"/torch/(_ops|_tensor|overrides|utils/_contextlib)\.py$|^{re.escape(_RANKTRACK_FOLDER)}_runtime/"
)
_GENERATED_BY_TORCH = re.compile(r"^<eval_with_key>|/torchinductor")

# These patterns match the files in which a thread waits for other ranks, or may do so.
_COMMUNICATING = re.compile(
    r"/torch/distributed/(?!checkpoint/)|/torch/nn/parallel/distributed\.py$|/deepspeed/comm/"
    rf"|^{re.escape(_RANKTRACK_FOLDER)}_worker/all_reduce/(collective|agreement)\.py$"
)
_SYNCHRONIZING = re.compile(r"/torch/(autograd/(graph|__init__)|cuda/(__init__|streams))\.py$")
_PRINTS_A_TENSOR = re.compile(r"/torch/_tensor(_str)?\.py$")

# These patterns match the text of a line. What it calls is written in C, and so has no frame of its own.
_CALLS_WAIT = re.compile(r"\.wait\(")
_READS_FROM_GPU = re.compile(
    r"\.(item|cpu|tolist|numpy|to|cuda|any|all)\(|\b(float|int|bool|isnan|isinf|isfinite)\("
)

_PIPELINE = re.compile(r"/torch/distributed/pipelining/|/deepspeed/runtime/pipe/|/pipeline_parallel/")
_POINT_TO_POINT = frozenset(["send", "recv", "isend", "irecv", "batch_isend_irecv"])
_LEAVING_JOIN = re.compile(r"^join\.py:\d+ in __exit__$", re.MULTILINE)


class Locator:
    """Turns stacks into locations, and caches them. Make it on the training thread.

    After that only the observer's thread calls it. An installed package counts as the user's own code if it
    was on the stack when the locator was made, or once it runs as `__main__`.
    """

    def __init__(self) -> None:
        self.has_seen_pipeline = False
        """This turns true once any stack has shown pipeline parallelism, in which ranks differ by design."""
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        self._users_packages = _packages_of(files)
        self._origin = functools.lru_cache(4096)(self._find_origin)
        self._location = functools.lru_cache(1024)(self._find_location)

    def locate_thread(self, thread: int, *, is_stuck: bool) -> Location | None:
        """Returns where a thread is, or else the main thread; or None if it has left the user's program.

        With `is_stuck`, the rank has made no progress for unusually long, so a closer look is worth its cost.
        """
        frames = frames_of(thread) or frames_of(threading.main_thread().ident)
        return self.locate(frames) if frames and not self.has_left_program(frames) else None

    def locate(self, frames: Sequence[Frame]) -> Location:
        """Returns the location of a stack whose innermost frame comes first."""
        main = getattr(sys.modules.get("__main__"), "__file__", None)
        new_packages = _packages_of([str(main)]) - self._users_packages
        if new_packages:
            self._users_packages |= new_packages
            self._origin.cache_clear()
            self._location.cache_clear()
        is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
        return self._location(tuple(frames), bool(is_initialized and is_initialized()))

    def has_left_program(self, frames: Sequence[Frame]) -> bool:
        """Returns whether the thread is in ranktrack with none of the user's code around it, as at exit."""
        is_in_ranktrack = frames[0][0].startswith(_RANKTRACK_FOLDER)
        return is_in_ranktrack and not any(self._origin(file) == "user" for file, _, _ in frames)

    def _find_location(self, frames: Sequence[Frame], has_gpu: bool) -> Location:
        self.has_seen_pipeline |= any(_is_in_pipeline(frame) for frame in frames)
        users = [index for index, (file, _, _) in enumerate(frames) if self._origin(file) == "user"]
        innermost = users[0] if users else 0
        # The stack shows the innermost frame of all, the call that the user made, and the user's frames.
        shown = sorted({0, max(innermost - 1, 0), *users})[:_MOST_FRAMES]
        stack = "\n".join(_describe(frames[index]) for index in shown)

        # A thread that imports torch.distributed is inside its files, but waits for nobody.
        called = frames[:innermost] if users else frames
        is_importing = any(file.startswith("<frozen importlib") for file, _, _ in called)
        activity = "working" if is_importing else self._activity(frames, has_gpu)
        return Location(_describe(frames[innermost]), stack, activity)

    def _activity(self, frames: Sequence[Frame], has_gpu: bool) -> Activity:
        active = next((frame for frame in frames if self._origin(frame[0]) != "plumbing"), frames[0])
        file, line_number, _ = active
        line = linecache.getline(file, line_number) if active is frames[0] else ""
        if _COMMUNICATING.search(file) or _CALLS_WAIT.search(line):
            return "communicating"
        if has_gpu and (_READS_FROM_GPU.search(line) or _PRINTS_A_TENSOR.search(frames[0][0])):
            return "synchronizing"
        return "synchronizing" if _SYNCHRONIZING.search(file) else "working"

    def _find_origin(self, file: str) -> _Origin:
        if _PLUMBING.search(file):
            return "plumbing"
        if _RANKTRACK_RUN.search(file):
            return "library"
        package = _INSTALLED_PACKAGE.match(file)
        if package:
            return "user" if package[1] in self._users_packages else "library"
        if file.startswith((*_PYTHON_FOLDERS, "<frozen ")):
            return "plumbing"
        # ranktrack and torch may run from a checkout, outside site-packages.
        torch_file = getattr(sys.modules.get("torch"), "__file__", None)
        is_torch = torch_file and file.startswith(os.path.dirname(torch_file) + os.sep)  # noqa: PTH120
        if is_torch or file.startswith(_RANKTRACK_FOLDER) or _GENERATED_BY_TORCH.search(file):
            return "library"
        return "user"


def has_run_out_of_data(location: Location) -> bool:
    """Returns whether the rank, under torch's `Join`, only answers the others until the epoch ends."""
    return location.activity == "communicating" and _LEAVING_JOIN.search(location.stack) is not None


def _packages_of(files: Iterable[str]) -> set[str]:
    """Returns the installed packages that hold these files, and that may be the user's."""
    matches = (_INSTALLED_PACKAGE.match(file) for file in files if not _RANKTRACK_RUN.search(file))
    return {match[1] for match in matches if match} - _NEVER_THE_USERS


def _is_in_pipeline(frame: Frame) -> bool:
    file, _, function = frame
    return bool(_PIPELINE.search(file) or (function in _POINT_TO_POINT and _COMMUNICATING.search(file)))


def _describe(frame: Frame) -> str:
    """Returns one printable line, as in "data.py:41 in read_shard"."""
    file, line, function = frame
    text = f"{file.rpartition(os.sep)[2]}:{line} in {function}"
    return printable(cut(text, _LONGEST_FRAME)).replace("\n", " ")
