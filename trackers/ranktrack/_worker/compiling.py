"""Keeps `torch.compile` out of `log_metrics`, `phase` and `check_same`.

`torch.compiler.disable` would do that, but it imports the compiler, which takes seconds, and it wraps each
call. This uses two private parts of torch instead, and nothing else touches them.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_functions: list[Callable[..., Any]] = []


class _Mark:
    """True. Dynamo tests it as it traces, which is the only notice if torch came after the tracker."""

    def __bool__(self) -> bool:
        skip_frames()
        return True


def never_traced(function: F) -> F:
    """Dynamo breaks its graph at a call of `function`, which then runs as it is."""
    vars(function)["_torchdynamo_disable"] = _Mark()
    _functions.append(function)
    return function


def skip_frames() -> None:
    """If torch is loaded, tell it not to compile those functions on their own, nor anything they call."""
    with contextlib.suppress(KeyError, AttributeError, TypeError):  # without it, compiling is only slower
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in _functions:
            frames.set_code_exec_strategy(function.__code__, skip)
