"""Finds the process that has a W&B run, and calls the run's `RunStream` there.

A run belongs to the process that has started it. Ranks that this process spawns take the run over while they
live, and any other child logs through its parent. Runs are known here by the SDK's `settings.run_id`.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from ranktrack_integrations._run import parent
from ranktrack_integrations._run.patching import report
from ranktrack_integrations._run.tracking import tracking
from ranktrack_integrations._run.wandb.stream import RunStream

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_streams: dict[str, RunStream] = {}


def add(key: str, stream: RunStream) -> None:
    """Registers a run that this process has started."""
    _streams[key] = stream


def own() -> list[RunStream]:
    """Returns this process's streams, also the finished ones.

    A fork has copies of its parent's streams, which it must not use.
    """
    return [stream for stream in list(_streams.values()) if stream.process_id == os.getpid()]


def own_by_key(key: str) -> RunStream | None:
    stream = _streams.get(key)
    return stream if stream and stream.process_id == os.getpid() else None


def tell(
    key: str,
    method: Callable[Concatenate[RunStream, _Arguments], object],
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> None:
    """Calls a method of the run's stream, here or in the parent.

    It neither raises nor waits for the parent.
    """
    try:
        parent.catch_up()
        stream = find(key)
        if stream:
            method(stream, *args, **kwargs)
        else:
            tracking.tell_parent(tell, key, method, *args, **kwargs)
    except Exception as error:
        report(f"a W&B call is not carried over: {str(error) or type(error).__name__}", method.__name__)


def ask(
    key: str,
    method: Callable[Concatenate[RunStream, _Arguments], _Result],
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> _Result:
    """Calls a method of the run's stream, here or in the parent, and returns the result.

    Raises `OSError` or `EOFError` if no living process has the run.
    """
    parent.catch_up()
    stream = find(key)
    if stream:
        return method(stream, *args, **kwargs)
    result: Any = tracking.ask_parent(ask, key, method, *args, **kwargs)
    return result  # type: ignore[no-any-return]


def finish(key: str, exit_code: int) -> None:
    """Finishes the run if this process has it. A child that only logs through its parent cannot end it."""
    parent.catch_up()
    stream = find(key)
    if stream:
        stream.finish(exit_code)


def find(key: str) -> RunStream | None:
    """Returns the run's stream if it is in this process. A rank takes the run over from its parent."""
    stream = own_by_key(key)
    if stream:
        return stream
    if not (tracking.has_group and tracking.tracker) or tracking.is_made_by_script:
        return None
    with tracking.lock:
        if not own_by_key(key):
            state = tracking.ask_parent(ask, key, RunStream.lend)
            _streams[key] = RunStream(state)
            _streams[key].start()
            _streams[key].watch(state.folder, {})
        return _streams[key]
