"""What all recording trackers of one process share: how the process ends."""

from __future__ import annotations

import dataclasses
import time
from typing import Protocol

from ranktrack._capture import exits, signals
from ranktrack._model.endings import SIGNAL_WINDOW
from ranktrack._model.entries import Cause
from ranktrack._model.records import Status
from ranktrack._worker.pump import Pump


class Member(Protocol):
    signal: Cause | None
    pump: Pump

    def note_signal(self, cause: Cause) -> None: ...
    def begin_finish(self, cause: Cause | None) -> None: ...
    def wait(self) -> None: ...


members: list[Member] = []
_exit_hook: exits.ExitHook | None = None


def join(member: Member) -> None:
    global _exit_hook
    members.append(member)
    _exit_hook = _exit_hook or exits.ExitHook(_on_exit)
    signals.watch(_on_signal)


def leave(member: Member) -> None:
    if member in members:
        members.remove(member)
    if not members:
        signals.unwatch()
        _cancel_exit_hook()


def forget_in_child() -> None:
    members.clear()
    _cancel_exit_hook()


def _cancel_exit_hook() -> None:
    global _exit_hook
    hook, _exit_hook = _exit_hook, None
    if hook:
        hook.cancel()


def ending(
    member: Member, status: Status | None, error: BaseException | None, *, at_exit: bool = False
) -> Cause | None:
    """Why this rank's part ends; None if all is well."""
    cause = exits.cause_of(error)
    if status == "finished":
        return None
    if status:
        text = cause.text if cause else f"the program called finish({status!r})"
        return Cause(status, text, time.time())
    signals.catch_up()
    signal = member.signal
    if signals.is_in_handler():
        return Cause("killed", "finished by its signal handler", signal.time if signal else time.time())
    if signal:
        went_on = member.pump.call(lambda: member.pump.last_logged) > signal.time
        asked_to_exit = isinstance(error, SystemExit) and time.time() - signal.time < SIGNAL_WINDOW
        # At exit a handler's sys.exit cannot be seen, nor a KeyboardInterrupt that mp.spawn has swallowed.
        unexplained = at_exit and not exits.is_interactive() and signals.last_survived() < signal.time
        if asked_to_exit or (not went_on and (cause or unexplained)):
            text = cause.text if cause else f"ended after {signal.text.split()[0]}"
            return dataclasses.replace(signal, text=text, handled=False)
    return cause


def _on_signal(cause: Cause) -> None:
    present = list(members)
    for member in present:
        (member.note_signal if cause.handled else member.begin_finish)(cause)
    if not cause.handled:
        for member in present:
            member.wait()


def _on_exit(error: BaseException | None) -> None:
    present = list(members)
    for member in present:
        member.begin_finish(ending(member, None, error, at_exit=True))
    for member in present:
        member.wait()
    members.clear()
