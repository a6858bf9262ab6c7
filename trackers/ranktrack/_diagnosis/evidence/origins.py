"""Tells whose code a frame runs, so that a finding names a line which the user can change.

The user's own code is everything outside Python's library and the installed packages, and also the installed
packages through which the stack leads to the training loop. So a trainer that is installed behind a thin
script is the user's, and an image library that its loop calls is not. The rule needs nothing but the stack
and its source files, so all ranks judge one stack alike.
"""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from typing import Literal

from ranktrack._capture.stacks import TRAINING_HOOKS, Frame

Origin = Literal["script", "installed", "framework", "python"]
"""The "framework" is torch and ranktrack, "python" is the standard library, and a "script" is any other file
that is not installed."""

# Paths are compared as the frames spell them, so they are not resolved.
RANKTRACK_FOLDER = __file__.rsplit(os.sep, 3)[0] + os.sep
_PYTHON_FOLDERS = os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep  # noqa: PTH120
_INSTALLED_PACKAGE = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_FRAMEWORK_PACKAGES = {"torch", "ranktrack", "click"}
"""click is among them because `ranktrack run` has it around every script."""
_RANKTRACK_RUN = re.compile(r"/ranktrack_integrations/_run/|/bin/ranktrack$")
_STARTS_PROGRAM = re.compile(r"^<frozen runpy>$|/runpy\.py$|/multiprocessing/popen_fork\.py$")
GENERATED_BY_TORCH = re.compile(r"^<eval_with_key>|/torchinductor")

_SIGNS_OF_TRAINING = (
    re.compile(r"\.backward\("),
    re.compile(r"^\s*(import|from) torch\b", re.MULTILINE),
    re.compile(""),
)
"""The training loop is the outermost loop in a file that calls `backward`, or else in one that imports torch,
or else in any. That passes over the loops of argument parsers, sweeps and retries."""
_BEGINS_LOOP = re.compile(r"(async )?(for|while)\b")
_BEGINS_FUNCTION = re.compile(r"(async )?def\b")
_BEGINS_NO_STATEMENT = ("#", ")", "]", "}")


@functools.lru_cache(4096)
def origin_of(file: str) -> Origin:
    if _RANKTRACK_RUN.search(file):
        return "framework"
    package = package_of(file)
    if package:
        return "framework" if package in _FRAMEWORK_PACKAGES else "installed"
    if file.startswith((*_PYTHON_FOLDERS, "<frozen ")):
        return "python"
    # ranktrack and torch may run from a checkout, outside site-packages.
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    is_torch = torch_file and file.startswith(os.path.dirname(torch_file) + os.sep)  # noqa: PTH120
    if is_torch or file.startswith(RANKTRACK_FOLDER) or GENERATED_BY_TORCH.search(file):
        return "framework"
    return "script"


@functools.lru_cache(4096)
def package_of(file: str) -> str | None:
    """Returns the name of the installed package or module that a file belongs to."""
    match = _INSTALLED_PACKAGE.match(file)
    return match[1].removesuffix(".py") if match else None


def is_programs(frame: Frame) -> bool:
    """Returns whether the frame is in a script or a package, as opposed to Python, torch and ranktrack."""
    return origin_of(frame[0]) in ("script", "installed")


def within_program(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Leaves out our hooks, and what has started the program: a launcher, or a forked parent's frames."""
    frames = [frame for frame in frames if frame[0] != TRAINING_HOOKS] or frames
    main_file = getattr(sys.modules.get("__main__"), "__file__", None)
    for index, (file, _, function) in enumerate(frames):
        is_main_module = function == "<module>" and file == main_file
        if is_main_module or _STARTS_PROGRAM.search(file):
            return frames[: index + 1]
    return frames


def own_frames(frames: Sequence[Frame]) -> list[int]:
    """Returns the indexes of the user's own frames, in a stack whose innermost frame comes first."""
    programs = [index for index, frame in enumerate(frames) if is_programs(frame)]
    loop = _training_loop(frames, programs)
    own_packages = {package_of(frames[index][0]) for index in programs if index >= loop}
    own_packages.add(None)  # A script is in no package.
    # If the loop has called back into a script, then to that script every package is a library.
    scripts = [index for index in programs if _is_scripts_file(frames[index][0])]
    innermost = scripts[0] if scripts and scripts[0] < loop else 0
    return [
        index for index in programs if index >= innermost and package_of(frames[index][0]) in own_packages
    ]


def _is_scripts_file(file: str) -> bool:
    """Returns whether a file is a script's, and no package's or generated code such as a dataclass's."""
    return package_of(file) is None and file != "<string>"


def _training_loop(frames: Sequence[Frame], programs: Sequence[int]) -> int:
    """Returns which of the program's frames holds the training loop, or 0 if there is no loop."""
    if any(package_of(frames[index][0]) for index in programs):  # Otherwise no source needs to be read.
        for sign in _SIGNS_OF_TRAINING:
            for index in reversed(programs):
                file, line, _ = frames[index]
                if _is_in_loop(file, line) and _has_sign(file, sign):
                    return index
    return 0


@functools.lru_cache(1024)
def _has_sign(file: str, sign: re.Pattern[str]) -> bool:
    return sign.search("".join(linecache.getlines(file))) is not None


@functools.lru_cache(4096)
def _is_in_loop(file: str, line_number: int) -> bool:
    """Returns whether a line is part of a loop within its function.

    It goes by the indentation, since parsing a large file would take the GIL from the training for long.
    """
    depth = sys.maxsize
    for line in reversed(linecache.getlines(file)[:line_number]):
        statement = line.lstrip()
        indentation = len(line) - len(statement)
        if not statement or statement.startswith(_BEGINS_NO_STATEMENT) or indentation >= depth:
            continue
        if _BEGINS_LOOP.match(statement):
            return True
        if indentation == 0 or _BEGINS_FUNCTION.match(statement):
            return False
        depth = indentation
    return False
