"""Keeps `torch.compile` out of `log_metrics`, `phase`, `check_same` and the training loop's hooks.

`torch.compiler.disable` would do that, but it imports the compiler, which takes seconds, and it wraps each
call. This module uses two private parts of torch instead, which nothing else touches: the attribute
`_torchdynamo_disable`, and `set_code_exec_strategy`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_skipped_codes: dict[CodeType, bool] = {}
"""It says for each whether what it calls is skipped too."""


def never_traced(function: F, *, with_callees: bool = True) -> F:
    """Make Dynamo break its graph at a call of `function`. It adds no wrapper, and so no cost."""
    vars(function)["_torchdynamo_disable"] = _DisableMark()
    return never_compiled(function, with_callees=with_callees)


def never_compiled(function: F, *, with_callees: bool = True) -> F:
    """Have `skip_frames` cover `function`, which code that Dynamo has left to run eagerly may call."""
    _skipped_codes[function.__code__] = with_callees
    return function


def skip_frames() -> None:
    """If torch is loaded, tell it not to compile those functions on their own, nor what they call."""
    with contextlib.suppress(KeyError, AttributeError, TypeError):  # If this fails, compiling is only slower.
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        actions = frames._FrameAction
        for code, with_callees in list(_skipped_codes.items()):
            for_callees = actions.SKIP if with_callees else actions.DEFAULT
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, for_callees))


class _DisableMark:
    """A true value that calls `skip_frames` when Dynamo tests it.

    If torch is imported after the tracker is made, that test is the only notice that we get.
    """

    def __bool__(self) -> bool:
        skip_frames()
        return True
