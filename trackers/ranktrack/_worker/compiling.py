"""Keeps `torch.compile` out of `log_metrics`, `phase` and `check_same`.

`torch.compiler.disable` would do that, but it imports the compiler, which takes seconds, and it wraps each
call. This module uses two private parts of torch instead, which nothing else touches: the attribute
`_torchdynamo_disable`, and `set_code_exec_strategy`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_untraced_functions: list[Callable[..., Any]] = []


def never_traced(function: F) -> F:
    """Make Dynamo break its graph at a call of `function`. It adds no wrapper, and so no cost."""
    vars(function)["_torchdynamo_disable"] = _DisableMark()
    _untraced_functions.append(function)
    return function


def skip_frames() -> None:
    """If torch is loaded, tell it not to compile those functions on their own, nor anything they call."""
    with contextlib.suppress(KeyError, AttributeError, TypeError):  # If this fails, compiling is only slower.
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in _untraced_functions:
            frames.set_code_exec_strategy(function.__code__, skip)


class _DisableMark:
    """A true value that calls `skip_frames` when Dynamo tests it.

    If torch is imported after the tracker is made, that test is the only notice that we get.
    """

    def __bool__(self) -> bool:
        skip_frames()
        return True
