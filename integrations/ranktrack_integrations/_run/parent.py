"""Lets a child process call a function in its parent, through a socket that only the user can reach."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import threading
from collections.abc import Callable
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_LONGEST_WAIT = 120.0  # the parent may be delivering its run


def own_address() -> str:
    """For this process's children. The first call starts to listen."""
    return _listen(os.getpid())


def ask(address: str, function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    """Raises what the function does, and `OSError` or `EOFError` if the parent has gone."""
    # Plain pickle: `send` would put tensors into shared memory.
    question = pickle.dumps((function, args, kwargs))
    with Client(address) as connection:
        connection.send_bytes(question)
        if not connection.poll(_LONGEST_WAIT):
            raise TimeoutError("the parent process does not answer")
        result: _Result = pickle.loads(connection.recv_bytes())
    if isinstance(result, Exception):
        raise result
    return result


@functools.cache
def _listen(_process_id: int) -> str:
    listener = Listener(family="AF_UNIX", backlog=1024)
    threading.Thread(target=_serve, args=[listener], name="ranktrack-children", daemon=True).start()
    return str(listener.address)


def _serve(listener: Listener) -> None:
    with contextlib.suppress(OSError):
        while True:
            with listener.accept() as connection, contextlib.suppress(Exception):
                _answer(connection)


def _answer(connection: Connection[Any, Any]) -> None:
    try:
        function, args, kwargs = pickle.loads(connection.recv_bytes())
        result = function(*args, **kwargs)
    except Exception as error:
        result = error
    connection.send_bytes(pickle.dumps(result))
