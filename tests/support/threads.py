"""Makes ranktrack's own threads fail, and finds what it then tells the user."""

import ctypes
import threading
import time
from pathlib import Path


def internal_threads():
    found = (thread for thread in threading.enumerate() if thread.name.startswith("ranktrack-"))
    return sorted(found, key=lambda thread: thread.name)


def raise_in(thread, witness):
    """Raise an error in `thread` if it ever runs again. The file `witness` then gets the time."""
    witness = Path(witness).absolute()

    class InjectedError(Exception):
        def __init__(self, *args):
            super().__init__(*args)
            witness.write_text(str(time.time()))

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(InjectedError))


def warnings_in(output):
    """ranktrack's lines, except those that give a backend's link."""
    said = (line for line in output.splitlines() if line.startswith("ranktrack: "))
    return [line for line in said if not line.startswith("ranktrack: see the run on")]
