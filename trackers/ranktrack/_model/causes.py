"""Reads the text of an ending: a traceback, or the last words of a process.

`classify` looks the text up in `_SIGNS`, which has the messages of Python, torch, gloo, NCCL, CUDA and Slurm.
It needs nothing but the text, so it also serves for errors that only C code printed, and for journals whose
causes have no reason. `outcome.py` then compares the causes of all ranks.
"""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ranktrack._model.entries import CauseEntry
from ranktrack._model.records import Reason
from ranktrack._model.text import cut

Role = Literal["original", "lost", "signal", "timeout", "broken"]
"""How an ending relates to those of the other ranks. Only an "original" one is known to follow from none.

A "lost" rank left no word. A "signal" may be the launcher's answer to another rank's end. A "timeout" and a
"broken" collective or store show only that some other rank did not take part.
"""


class Reading(NamedTuple):
    """What the text of an ending says."""

    reason: Reason
    role: Role = "original"
    restart_helps: bool | None = None
    may_be_machine: bool = False
    """Whether the rank's host may be at fault, as opposed to the program or the scheduler."""
    line: str = ""
    """This is the one line that says most."""
    part: str = ""
    """Of several chained tracebacks, this is the one that has that line."""

    @property
    def is_consequence(self) -> bool:
        """Whether the ending may merely follow from another rank's."""
        return self.role not in ("original", "lost")


_BY_REASON: dict[Reason, Reading] = {
    reading.reason: reading
    for reading in (
        Reading("exception"),
        Reading("cuda_error"),
        Reading("gpu_memory", restart_helps=False),
        Reading("host_memory", restart_helps=True),
        Reading("disk_full", restart_helps=False),
        Reading("native_crash"),
        Reading("collective_timeout", "timeout", restart_helps=True, may_be_machine=True),
        Reading("signal", "signal", restart_helps=True),
        Reading("aborted"),
        Reading("lost", "lost", restart_helps=True, may_be_machine=True),
    )
}

SIZES_DIFFER = re.compile(r"op\.preamble\.length <= op\.|Detected mismatch between collectives")
"""A rank says this when it receives a collective that does not fit its own, whichever of the two is wrong."""
DEAD_WORKER = re.compile(r"DataLoader worker \(pid.*\) (is killed by signal|exited unexpectedly)")

_SIGNS: dict[str, Reading] = {
    r"Slurm's time limit|CANCELLED AT .* DUE TO (TIME LIMIT|PREEMPTION|JOB REQUEUE|NODE FAILURE)": Reading(
        "signal", restart_helps=True
    ),
    r"^SIG[A-Z0-9]+ received at|^KeyboardInterrupt|is killed by signal: (Terminated|Interrupt|Hangup)": (
        _BY_REASON["signal"]
    ),
    # What was printed before these crashes is not about them, as it may be before an abort.
    r"^SIG(SEGV|ILL|FPE)\b|^Fatal Python error: (Segmentation|Illegal|Floating)": _BY_REASON["native_crash"],
    r"uncorrectable (ECC|NVLink) error|\bXid\b|fallen off the bus|"
    r"GPU is lost|CUDA-capable device\(s\) is/are busy or unavailable": Reading(
        "cuda_error", restart_helps=True, may_be_machine=True
    ),
    r"(CUDA|HIP)( error:| driver error:| ran)? out of memory|Cuda failure (2 )?'out of memory'|"
    r"CU(BLAS|DNN)_STATUS_ALLOC_FAILED": _BY_REASON["gpu_memory"],
    r"device-side assert triggered": Reading("cuda_error", restart_helps=False),
    # A GPU says this when the one at the other end of the link has failed.
    r"Invalid access of peer GPU memory": Reading("cuda_error", "broken", restart_helps=True),
    r"(CUDA|CUDA driver|cuDNN|HIP) error: |CUBLAS_STATUS_|ncclUnhandledCudaError": _BY_REASON["cuda_error"],
    # Shared memory comes before the disks, since it reports the same error number.
    r"out of shared memory\. Please|insufficient shared memory|unable to allocate shared memory|"
    r"unable to (write to|resize) file </torch_|(/dev/shm/|shared memory segment).*No space left|"
    r"Error while creating shared memory segment|^(\w+\.)*_?(Array)?MemoryError\b|"
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc": Reading(
        "host_memory", restart_helps=False
    ),
    r"Cannot allocate memory|oom[-_]kill event|killed for lack of memory": _BY_REASON["host_memory"],
    # `torch.save` drops the error number of a write that fails.
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing file|"
    r"inline_container\.cc.*unexpected pos \d+ vs \d+": _BY_REASON["disk_full"],
    SIZES_DIFFER.pattern: Reading("native_crash", restart_helps=False),
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for \w+ operation|"
    r"^RuntimeError: Operation timed out!|failed to pass monitoredBarrier|"
    r"timed out in (monitoredBarrier|blocking wait)|"
    r"dump signal due to a collective timeout|Timed out after \d+ seconds waiting for clients|"
    r"wait timeout after \d+ms|Dist\w*Error: .*(Socket Timeout|timed out)": _BY_REASON["collective_timeout"],
    r"ncclInvalid(Usage|Argument)": Reading("exception", restart_helps=False),
    r"gloo.*(closed|Connection (reset|refused)|Read error|Broken pipe|"
    r"pair closure)|Gloo connectFullMesh failed|nccl(Remote|System)Error|remote process exit|"
    r"NCCL communicator was aborted|dump signal from another rank|Failed to recv, got 0 bytes|"
    r"\bDist(Backend|Network|Store)Error": Reading("exception", "broken", restart_helps=True),
    r"^SIG(ABRT|BUS|TRAP|SYS)\b|^Fatal Python error|^terminate called|"
    r"is killed by signal: (Segmentation|Bus|Abort|Floating|Illegal)": _BY_REASON["native_crash"],
    DEAD_WORKER.pattern: Reading("exception", restart_helps=True),
    r"^vanished without a word": _BY_REASON["lost"],
}
"""The first pattern that any line matches decides, so the more telling ones come first."""

_LAST_ERRORS: dict[str, Reading] = {
    r"Input/output error|Stale file handle": Reading("exception", restart_helps=True, may_be_machine=True),
    r"^[\w.]*(Connection\w*Error|Timeout(Error)?)\b|DataLoader timed out": Reading(
        "exception", restart_helps=True
    ),
    r"^(Name|UnboundLocal|Attribute|Type|Import|ModuleNotFound|Syntax|NotImplemented)Error\b": Reading(
        "exception", restart_helps=False
    ),
}
"""Programs often catch these errors, so they count only at the end of a chain."""

_LONGEST_LINE = 500
_DECORATION = re.compile(r"^(\[rank\d+\]: ?| +\| | *what\(\): +)", re.MULTILINE)
"""Before the lines of an error, torch puts the rank, Python a bar in a group of errors, and C++ a "what"."""
BETWEEN_CHAINED = re.compile(
    r"^(?:During handling of the above exception|The above exception was the direct cause).*\n", re.MULTILINE
)
_AFTER_FRAMES = re.compile(r'^  File ".*\n(?:[ \t].*\n)*(\S.*)', re.MULTILINE)


def classify(text: str) -> Reading:
    """Reads a traceback or last words. Of chained errors, the earliest that has a known sign decides."""
    parts = BETWEEN_CHAINED.split(_DECORATION.sub("", text))
    for part in parts:
        # Indented lines are source code, which may mention any error.
        lines = [line for line in part.splitlines() if line and not line[0].isspace()]
        reading = _look_up(lines, _SIGNS)
        if reading:
            return reading._replace(part=part)
    # A script that catches an error and exits says less than that error.
    telling = [part for part in parts if not _error_line(part).startswith(("SystemExit", "os._exit"))]
    part = (telling or parts)[-1]
    line = _error_line(part)
    reading = _look_up([line], _LAST_ERRORS) or _BY_REASON["exception"]
    return reading._replace(line=cut(line, _LONGEST_LINE), part=part)


def reading_of(cause: CauseEntry) -> Reading:
    """Reads a cause. What its maker has filled in overrides what the text says."""
    reading = classify(cause.text)
    reason = cause.reason or ("signal" if cause.status == "killed" else reading.reason)
    if reason != reading.reason:
        line = reading.line if cause.text.startswith("Traceback") else _first_line(cause.text)
        reading = _BY_REASON[reason]._replace(line=cut(line, _LONGEST_LINE), part=reading.part)
    if cause.restart_helps is None:
        return reading
    return reading._replace(restart_helps=cause.restart_helps)


def explained(cause: CauseEntry) -> CauseEntry:
    """Returns `cause` with its `reason` and `restart_helps` filled in."""
    reading = reading_of(cause)
    return replace(cause, reason=reading.reason, restart_helps=reading.restart_helps)


def _look_up(lines: list[str], signs: dict[str, Reading]) -> Reading | None:
    # A message may hold a whole batch, on which patterns with `.*` would take quadratic time.
    text = "\n".join(line[: 2 * _LONGEST_LINE] for line in lines)
    for pattern, reading in signs.items():
        matches = list(re.finditer(pattern, text, re.MULTILINE))
        if matches:
            start = text.rfind("\n", 0, matches[-1].start()) + 1
            return reading._replace(line=cut(_first_line(text[start:]), _LONGEST_LINE))
    return None


def _error_line(part: str) -> str:
    """Returns the line that follows the last frames, which is a worker's error if the text includes one."""
    errors: list[str] = _AFTER_FRAMES.findall(part)
    return errors[-1].strip() if errors else _first_line(part)


def _first_line(text: str) -> str:
    """Returns the first line, without the words that introduce a stack."""
    line = text.strip().partition("\n")[0].strip()
    return line.removesuffix(" at:").removesuffix(", which came")
