"""Makes a cause of what a sentinel has seen, and delivers it. Only the sentinel's process runs this.

A cause goes both to the run folder, which this node may not see, and to rank 0, which may be dead. Each way
has a thread, since either may block.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
import threading
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ranktrack._capture.descendants import kill_descendants
from ranktrack._diagnosis.evidence import beacons, origins
from ranktrack._diagnosis.evidence.locations import line_in_traceback
from ranktrack._journal import causes
from ranktrack._journal.layout import is_run
from ranktrack._model.causes import explained
from ranktrack._model.entries import CauseEntry
from ranktrack._model.secrets import process_masker
from ranktrack._model.text import printable
from ranktrack._transport import obituaries
from ranktrack._worker.sentinel.process import Death, Watch

_CRASHES = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
    "Trace": signal.SIGTRAP,
    "Bad system call": signal.SIGSYS,
}
_DUMP_BEGINS = re.compile(rf"Fatal Python error: ({'|'.join(_CRASHES)})")
_UNCAUGHT = "terminate called after"
"""C++ begins with these words when an exception ends the process."""
_TORCHRUN_REACTS = re.compile(r"^[WE]\d{4} .* torch/distributed/elastic/multiprocessing/", re.MULTILINE)
_NO_WORDS = (
    r"\s*$|frame #\d+: |(Current t|T)hread 0x|  <no Python frame>|  File .*, line \d+ in |Extension modules"
)
"""This matches the lines of stacks, as C++ and `faulthandler` print them."""
_MOST_WORDS = 6000
_STORING = 3.0
"""An abort leaves these seconds for storing the evidence, before a frozen rank is killed."""

_decode = msgspec.msgpack.Decoder(CauseEntry).decode


def report_death(watches: list[Watch], death: Death) -> None:
    """Delivers a cause for each open tracker. One that the rank itself has given explains its death."""
    for watch in watches:
        has_exited = death.status is not None and os.WIFEXITED(death.status)
        if has_exited and not watch.causes and _aborted_at(watch):  # `abort_on` has made it exit.
            continue
        cause = watch.causes[-1] if watch.causes else msgspec.msgpack.encode(cause_of(death, watch))
        leave(watch, cause)
        if watch.store:
            arguments = (*watch.store, watch.rank, watch.join, _finished(_decode(cause), watch))
            threading.Thread(target=obituaries.post, args=arguments).start()


def leave(watch: Watch, cause: bytes) -> threading.Thread:
    """Leaves an encoded cause in the run folder. Returns the thread that does so."""

    def write() -> None:
        if watch.folder:
            causes.leave(Path(os.fsdecode(watch.folder)), watch.attempt, _finished(_decode(cause), watch))

    thread = threading.Thread(target=write)
    thread.start()
    return thread


def should_abort(watch: Watch, seconds: float, *, is_stopped: bool) -> bool:
    """Returns whether a rank that has been frozen for these seconds is to be ended now."""
    assert watch.freeze
    if watch.folder and is_run(Path(os.fsdecode(watch.folder))):
        aborted_at = _aborted_at(watch)
        if aborted_at:
            return time.time() - aborted_at > _STORING
        if is_stopped and watch.has_peers:  # A rank that runs would end the job. So all may be stopped.
            return False
    return seconds >= watch.freeze[0]


def _aborted_at(watch: Watch) -> float | None:
    """Returns when `abort_on` ended the attempt, if the run folder shows that."""
    left = causes.read(Path(os.fsdecode(watch.folder)), watch.attempt) if watch.folder else []
    return min((cause.time for cause in left if cause.reason == "aborted"), default=None)


def abort(pid: int, watch: Watch, seconds: float, *, is_stopped: bool) -> bytes:
    """Stores the stack of a frozen rank, and kills the rank. Returns the encoded cause."""
    assert watch.freeze
    _, descriptor, observer, _ = watch.freeze
    state = "was stopped" if is_stopped else "held the GIL"
    text = f"abort_on ended the rank, in which no Python had run for {seconds:.0f} s: it {state}"
    dump = ""
    with contextlib.suppress(OSError):
        dump = beacons.dump_stacks(pid, descriptor, observer, wakes=is_stopped)
    stack = _stack(dump, watch.thread)
    text += f" at:\n{stack}" if stack else ""
    where = line_in_traceback(stack)
    entry = CauseEntry("failed", text, time.time(), reason="aborted", where=where, restart_helps=True)
    cause = msgspec.msgpack.encode(entry)
    leave(watch, cause).join(_STORING)
    kill_descendants(pid)
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)
    return cause


def cause_of(death: Death, watch: Watch) -> CauseEntry:
    """Returns the cause for a rank that has died without a word."""
    words, dump = _split(death.words, watch)
    dump = death.dump or dump
    last_words = f"The last words where its stderr leads:\n{words}" if words else ""
    status = death.status
    if status is None:
        named = _DUMP_BEGINS.search(dump)
        number = _CRASHES[named[1]] if named else None
    elif os.WIFEXITED(status):
        text = f"exited with status {os.WEXITSTATUS(status)}, unseen by Python\n{last_words}"
        return explained(CauseEntry("failed", text, death.time))
    else:
        number = next((each for each in signal.Signals if each == os.WTERMSIG(status)), None)

    if number and number in _CRASHES.values():
        current = re.search(r"^Current thread (0x[0-9a-f]+).*\n  File", dump, re.MULTILINE)
        stack = _stack(dump, int(current[1], 16) if current else watch.thread)
        place = " at:" if current else " in a thread of C code, while the program was at:"
        text = f"{number.name}{place if stack else ''}\n{stack}{last_words}"
        return explained(CauseEntry("failed", text, death.time, where=line_in_traceback(stack)))
    if number and number != signal.SIGKILL:
        return explained(CauseEntry("killed", f"killed by {number.name}", death.time, reason="signal"))
    if death.is_out_of_memory:
        text = "killed for lack of memory: it died as the kernel counted an out-of-memory kill"
        return explained(CauseEntry("failed", text, death.time, reason="host_memory"))
    text = "killed by SIGKILL, from a sender that is not known" if number else "died without a word"
    return explained(CauseEntry("failed", text, death.time, reason="lost"))


def _split(output: str, watch: Watch) -> tuple[str, str]:
    """Returns the rank's last words in its recent output, and the dump that its own `faulthandler` put there.

    Other ranks may write to the same file. torch marks their lines, and a dump has this rank's thread.
    """
    dump = ""
    begins = [match.start() for match in _DUMP_BEGINS.finditer(output)]
    for begin, end in reversed(list(itertools.pairwise([*begins, len(output)]))):
        if f"{watch.main_thread:016x}" in output[begin:end]:
            dump = output[begin:end]
            output = output[:begin]
            break
    output = _TORCHRUN_REACTS.split(output)[0]
    not_its_own = re.compile(rf"\[rank(?!{watch.rank}\])\d+\]:|{_NO_WORDS}")
    lines = [line.rstrip().rpartition("\r")[2] for line in process_masker.text(output).split("\n")]
    words = "".join(f"{line}\n" for line in lines if not not_its_own.match(line))
    if _UNCAUGHT in words:
        # C++ indents the message, which `classify` would take for source code.
        return words[words.rindex(_UNCAUGHT) :].replace("  what():", "what():")[:_MOST_WORDS], dump
    return words[-_MOST_WORDS:], dump


def _stack(dump: str, thread: int) -> str:
    """Returns a thread's frames as a traceback has them, or else those of the main thread."""
    stacks = beacons.stacks_in(dump)
    frames = stacks.get(thread) or next(reversed(stacks.values()), [])
    frames = frames[::-1]
    # What lies outside the program, such as `ranktrack run`, is left out.
    frames = list(itertools.dropwhile(lambda frame: not origins.is_programs(frame), frames)) or frames
    return "".join(f'  File "{file}", line {line}, in {function}\n' for file, line, function in frames)


def _finished(cause: CauseEntry, watch: Watch) -> CauseEntry:
    """Does to a cause what rank 0 does to one that it stores."""
    return replace(cause, rank=watch.rank, text=printable(process_masker.text(cause.text)))
