"""Reads the stack of a child process, such as a loader's worker, out of that process's memory.

The child takes no part: it gets no signal, thread or hook, and is not paused. So it cannot be harmed, and
the read works however the child was started, and while it is stopped or holds the GIL. Linux lets a process
read its own descendants. py-spy and its kin would run as a sibling, which Ubuntu's default settings refuse.

The child must run the same interpreter, since the way to its frames is learnt from this process. It goes on
running during a read, so each object's type is checked, and a read that meets anything unexpected fails.
This is the one place that knows CPython's private structs.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from ranktrack._capture.stacks import DEEPEST, Frame


class _Layout(NamedTuple):
    """The offsets of the fields that are read, in bytes, as in CPython's headers for 64-bit machines."""

    innermost_frame: tuple[int, ...]
    """These pointers lead from a thread's state to its innermost frame."""
    # These are fields of a frame.
    caller: int
    code: int
    instruction: int
    # These are fields of a code object.
    first_line: int
    file: int
    function: int
    line_table: int


_LAYOUTS = {
    (3, 10): _Layout((24,), 24, 32, 96, 40, 104, 112, 120),
    (3, 11): _Layout((56, 8), 48, 32, 56, 72, 112, 120, 136),
    (3, 12): _Layout((56, 0), 8, 0, 56, 68, 112, 120, 136),
    (3, 13): _Layout((72,), 8, 0, 56, 68, 112, 120, 136),
    (3, 14): _Layout((72,), 8, 0, 56, 68, 112, 120, 136),
}

# These offsets are the same in all of those versions.
_WORD = 8
_OLDER_THREAD = 8
_TYPE = 8
_LENGTH = 16
_BYTES_DATA = 32
_STRING_FLAGS = 32

_ASCII_DATA = sys.getsizeof("") - 1
_OTHER_STRING_DATA = str.__basicsize__ - _WORD
_IS_ASCII = 0b1000000
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
"""A string's flags give the bytes that each of its characters takes."""
_TAG_BITS = 0b11
"""From Python 3.14 on, a frame keeps flags in these bits of the pointer to its code."""
_SHIMS = ("<shim>", "__init__")
"""Frames with these file names are the interpreter's own, and tracebacks leave them out too."""

_SEARCHED_BYTES = 16384
"""The pointers to the interpreter and to its threads are within this many bytes of their structs' starts."""
_LONGEST_OBJECT = 1 << 20
_MOST_THREADS = 1024
"""These limits end a read that has been led astray by memory that changed under it."""


def frames_of_child(pid: int, *, inside: str | None = None) -> list[Frame]:
    """Returns the frames of a child's main thread, the innermost first, or none if they cannot be read.

    With `inside`, they end before the first frame of the function of that name.
    """
    layout = _LAYOUTS.get(sys.version_info[:2])
    if layout is None:
        return []
    try:
        with _Memory(pid) as memory:
            return list(itertools.takewhile(lambda frame: frame[2] != inside, _frames(memory, layout)))
    except (OSError, ValueError, OverflowError, KeyError):
        return []


class _Memory:
    """The memory of a process that runs this interpreter. A read of a bad address raises, and is harmless.

    Each page is read only once, since after every system call this thread has to wait for the GIL again.
    """

    def __init__(self, pid: int) -> None:
        self.shift = _load_address(pid) - _load_address(os.getpid())
        """The interpreter's static objects lie this much higher in that process than in this one."""
        self._descriptor = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._pages: dict[int, bytes] = {}

    def __enter__(self) -> _Memory:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def read(self, address: int, size: int) -> bytes:
        if size > _LONGEST_OBJECT:
            raise ValueError("no name or line table is that long")
        skipped = address % mmap.PAGESIZE
        pages = map(self._page, range(address - skipped, address + size, mmap.PAGESIZE))
        return b"".join(pages)[skipped : skipped + size]

    def number(self, address: int, size: int = _WORD) -> int:
        return int.from_bytes(self.read(address, size), sys.byteorder)

    def is_a(self, address: int, kind: type) -> bool:
        return self.number(address + _TYPE) == id(kind) + self.shift

    def bytes_at(self, address: int) -> bytes:
        return self.read(address + _BYTES_DATA, self._length(address, bytes))

    def string_at(self, address: int) -> str:
        length = self._length(address, str)
        flags = self.number(address + _STRING_FLAGS, 1)
        width = (flags >> 2) & 0b111
        start = _ASCII_DATA if flags & _IS_ASCII else _OTHER_STRING_DATA
        return self.read(address + start, length * width).decode(_ENCODINGS[width], "surrogatepass")

    def offset_of(self, pointer: int, *, inside: int) -> int:
        """Returns the offset of the first field of a struct that holds `pointer`."""
        words = memoryview(os.pread(self._descriptor, _SEARCHED_BYTES, inside)).cast("Q")
        return words.tolist().index(pointer) * _WORD

    def _page(self, address: int) -> bytes:
        if address not in self._pages:
            self._pages[address] = os.pread(self._descriptor, mmap.PAGESIZE, address)
        return self._pages[address]

    def _length(self, address: int, kind: type) -> int:
        if not self.is_a(address, kind):
            raise ValueError("the object has been freed")
        return self.number(address + _LENGTH)


def _frames(memory: _Memory, layout: _Layout) -> Iterator[Frame]:
    frame = _main_thread(memory)
    for offset in layout.innermost_frame:
        frame = memory.number(frame + offset)

    # The frames come and go much faster than their code objects, so they are all read first.
    positions: list[tuple[int, int]] = []
    while frame and len(positions) < DEEPEST:
        code = memory.number(frame + layout.code) & ~_TAG_BITS
        if sys.version_info >= (3, 11):
            offset = memory.number(frame + layout.instruction) - code - CodeType.__basicsize__
        else:  # Here the field counts instructions of two bytes each.
            offset = 2 * memory.number(frame + layout.instruction, 4)
        positions.append((code, offset))
        frame = memory.number(frame + layout.caller)

    for code, offset in positions:
        if memory.is_a(code, CodeType):
            described = _frame(memory, layout, code, offset)
            if described[0] not in _SHIMS:
                yield described


def _frame(memory: _Memory, layout: _Layout, code: int, offset: int) -> Frame:
    """Describes a frame that is at `offset` in the code object at the address `code`."""
    first_line = memory.number(code + layout.first_line, 4)
    line_table = memory.bytes_at(memory.number(code + layout.line_table))
    # Python decodes the table itself, once a code object has it. That object is never run.
    holder = _frame.__code__.replace(co_firstlineno=first_line, co_linetable=line_table)
    line = next((line for start, end, line in holder.co_lines() if start <= offset < end), None)
    file = memory.string_at(memory.number(code + layout.file))
    function = memory.string_at(memory.number(code + layout.function))
    return file, line or first_line, function


def _main_thread(memory: _Memory) -> int:
    """Returns the address of the oldest thread's state, which is the last in the interpreter's list."""
    interpreter_pointer, newest_thread_offset = _way_to_threads()
    interpreter = memory.number(interpreter_pointer + memory.shift)
    thread = memory.number(interpreter + newest_thread_offset)
    for _ in range(_MOST_THREADS):
        older = memory.number(thread + _OLDER_THREAD)
        if not older:
            return thread
        thread = older
    raise ValueError("the list of threads has no end")


@functools.cache
def _way_to_threads() -> tuple[int, int]:
    """Returns the address of the static pointer to the interpreter, and the offset of its list of threads.

    These two move even between patch releases, so they are found by looking for this process's own values.
    """
    runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    get_interpreter = ctypes.PYFUNCTYPE(ctypes.c_void_p)
    get_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    interpreter = get_interpreter(("PyInterpreterState_Main", ctypes.pythonapi))()
    newest_thread = get_thread(("PyInterpreterState_ThreadHead", ctypes.pythonapi))(interpreter)
    with _Memory(os.getpid()) as memory:
        interpreter_offset = memory.offset_of(interpreter, inside=runtime)
        return runtime + interpreter_offset, memory.offset_of(newest_thread, inside=interpreter)


@functools.lru_cache(256)
def _load_address(pid: int) -> int:
    """Returns the address at which a process has loaded the file of this interpreter."""
    interpreter = _interpreters_file()
    for start, _, file in _mappings(pid):
        if file == interpreter:
            return start
    raise ValueError("the process runs another interpreter")


@functools.cache
def _interpreters_file() -> bytes:
    for start, end, file in _mappings(os.getpid()):
        if start <= id(CodeType) < end:
            return file
    raise ValueError("the interpreter is in no file")


def _mappings(pid: int) -> list[tuple[int, int, bytes]]:
    """Returns the start and end of each mapping of a process, and the device and inode of its file."""
    mappings = []
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        addresses, _, _, device, inode = line.split()[:5]
        start, end = addresses.split(b"-")
        mappings.append((int(start, 16), int(end, 16), b" ".join([device, inode])))
    return mappings
