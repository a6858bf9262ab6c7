"""Lets a child process call functions in its parent, through a socket that only the user can reach.

A child's calls are made in its order. It waits only for those that it `ask`s, so a parent that is busy does
not slow it down. What it has told survives in the socket even if the child is killed.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import os
import pickle
import select
import socket
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ranktrack._model.secrets import NewSecrets, process_masker
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import start_thread
from ranktrack_integrations._run.patching import reporting

_Result = TypeVar("_Result")
_HEADER = struct.Struct("<Q?")
"""What begins each frame: the size of the pickle that follows, and whether an answer is wanted."""
_MAX_UNSENT_BYTES = 64 << 20
"""A child with more than this unsent waits for its parent, so that its memory stays bounded."""
_READ_BYTES = 1 << 22
"""One read takes all that a socket holds, since each read costs a wait for the GIL."""
_MAX_WAITING_CONNECTIONS = 1024
"""All the workers of a large pool may connect while the parent is busy."""

_servers: dict[int, _ChildServer] = {}
"""This process's server, by process id, since a fork inherits its parent's server but not its thread."""


def own_address() -> str:
    """Returns the address for this process's children. The first call starts to listen."""
    if os.getpid() not in _servers:
        _servers[os.getpid()] = _ChildServer()
    return _servers[os.getpid()].address


def catch_up() -> None:
    """Makes the calls that this process's children have sent so far. The caller must hold no lock."""
    if _servers and os.getpid() in _servers:  # Each `wandb.log` comes here, and few scripts have children.
        _servers[os.getpid()].catch_up()


def tell(address: str, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """Has the parent call `function`, and does not wait. Raises `OSError` if the parent has gone."""
    _connection(address, os.getpid()).tell(functools.partial(function, *args, **kwargs))


def ask(address: str, function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    """Has the parent call `function`, and returns the result.

    Raises what the function raises, and `OSError` or `EOFError` if the parent has gone.
    """
    result: _Result = _connection(address, os.getpid()).ask(functools.partial(function, *args, **kwargs))
    if isinstance(result, Exception):
        raise result
    return result


def _frame(content: object, *, wants_answer: bool = False) -> bytes:
    data = pickle.dumps(content)  # multiprocessing's own pickler would put tensors into shared memory.
    return _HEADER.pack(len(data), wants_answer) + data


class _ParentConnection:
    """Owns a child's socket to its parent, and what is still to be sent. Any thread may call it."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(address)
        self._answers = self._socket.makefile("rb")
        self._unsent = bytearray()
        """The bytes that the socket had no room for. The thread "parent" sends them."""
        self._has_sender = False
        self._secrets = NewSecrets()
        self._lock = threading.RLock()
        # This runs after the tracker's exit hook, whose priority is -1.
        multiprocessing.util.Finalize(None, self._send_rest, exitpriority=-3)

    def tell(self, call: Callable[[], object]) -> None:
        frame = _frame(call)
        with self._lock:
            self._queue(frame)
            self._send_what_fits()
            if len(self._unsent) > _MAX_UNSENT_BYTES:
                self._send_all()
            if self._unsent and not self._has_sender:
                self._has_sender = True
                start_thread("parent", self._keep_sending)

    def ask(self, call: Callable[[], object]) -> Any:
        frame = _frame(call, wants_answer=True)
        with self._lock:
            self._queue(frame)
            self._send_all()
            try:
                if not _wait_for([self._socket], select.POLLIN, timeouts.LAUNCHER_PARENT_ANSWER):
                    raise TimeoutError("the parent process does not answer")
                header = self._answers.read(_HEADER.size)
                if len(header) < _HEADER.size:
                    raise EOFError("the parent process has gone")
                return pickle.loads(self._answers.read(_HEADER.unpack(header)[0]))
            except BaseException:  # The answer may yet come, and must not be taken for the next one's.
                _connection.cache_clear()
                raise

    def _queue(self, frame: bytes) -> None:
        secrets = self._secrets.take()
        if secrets:  # They go first, since the call may quote one.
            self._unsent += _frame(functools.partial(_remember_secrets, secrets))
        self._unsent += frame

    def _send_what_fits(self) -> None:
        with contextlib.suppress(BlockingIOError):
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_DONTWAIT)]

    def _send_all(self) -> None:
        while self._unsent:
            if not _wait_for([self._socket], select.POLLOUT, timeouts.LAUNCHER_PARENT_ANSWER):
                raise TimeoutError("the parent process does not answer")
            self._send_what_fits()

    def _keep_sending(self) -> None:
        with reporting("what this process logs"):
            while self._has_sender:
                _wait_for([self._socket], select.POLLOUT, timeouts.LAUNCHER_PARENT_ANSWER)
                with self._lock:
                    self._send_what_fits()
                    self._has_sender = bool(self._unsent)

    def _send_rest(self) -> None:
        with self._lock, reporting("what this process logs"):
            self._send_all()


@functools.cache
def _connection(address: str, _process_id: int) -> _ParentConnection:
    """Returns this process's connection. The process id is in the cache's key so that a fork gets its own."""
    return _ParentConnection(address)


def _remember_secrets(secrets: list[str]) -> None:
    process_masker.remember(secrets)


class _ChildServer:
    """Owns a parent's sockets to its children, and makes their calls.

    Its thread, "children", makes the calls as they come. Any other thread makes them too when it catches up,
    so that what a child logged earlier is stored before what the parent logs next.
    """

    def __init__(self) -> None:
        self.address = str(Path(multiprocessing.util.get_temp_dir(), f"ranktrack-{os.getpid()}"))
        self._listener = socket.create_server(
            self.address, family=socket.AF_UNIX, backlog=_MAX_WAITING_CONNECTIONS
        )
        self._received: dict[socket.socket, bytearray] = {}
        self._is_serving = False
        self._lock = threading.RLock()
        # A connection that another thread accepts must get into this thread's next wait.
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        start_thread("children", self._run)

    def catch_up(self) -> None:
        if not self._lock.acquire(timeout=timeouts.LAUNCHER_CHILDREN_CATCH_UP):
            return
        try:
            if not self._is_serving:  # A child's call may itself ask to catch up.
                self._is_serving = True
                try:
                    self._serve()
                finally:
                    self._is_serving = False
        finally:
            self._lock.release()

    def _run(self) -> None:
        while True:
            ready = _wait_for(
                [self._listener, self._wakeup_reader, *list(self._received)], select.POLLIN, None
            )
            if self._wakeup_reader in ready:
                self._wakeup_reader.recv(1 << 12)
            self.catch_up()

    def _serve(self) -> None:
        """Accepts new children, and makes the calls that have arrived. It does not wait for more."""
        while _wait_for([self._listener], select.POLLIN, 0):
            self._received[self._listener.accept()[0]] = bytearray()
            self._wakeup_writer.send(b".")
        for child in _wait_for(list(self._received), select.POLLIN, 0):
            data = b""
            with contextlib.suppress(OSError):
                data = child.recv(_READ_BYTES)
            self._received[child] += data
            self._make_calls(child, self._received[child])
            if not data:  # The child has ended.
                del self._received[child]
                child.close()

    def _make_calls(self, child: socket.socket, received: bytearray) -> None:
        """Makes the call in each complete frame, and leaves the start of an incomplete one in `received`."""
        while len(received) >= _HEADER.size:
            size, wants_answer = _HEADER.unpack_from(received)
            end = _HEADER.size + size
            if len(received) < end:
                return
            data = received[_HEADER.size : end]
            del received[:end]
            with reporting("a call of a child process"):
                if wants_answer:
                    child.sendall(_answer(data))
                else:
                    pickle.loads(data)()


def _answer(data: bytearray) -> bytes:
    """Makes a call, and returns the frame with its result or its error."""
    try:
        return _frame(pickle.loads(data)())
    except Exception as error:
        return _frame(error)


def _wait_for(sockets: list[socket.socket], event: int, seconds: float | None) -> list[socket.socket]:
    """Returns the sockets that are ready. Unlike `select.select`, it takes descriptors above 1,023."""
    by_descriptor = {each.fileno(): each for each in sockets if each.fileno() >= 0}
    poller = select.poll()
    for descriptor in by_descriptor:
        poller.register(descriptor, event)
    return [by_descriptor[ready] for ready, _ in poller.poll(None if seconds is None else seconds * 1000)]
