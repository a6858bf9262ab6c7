"""Makes ranktrack's own threads fail, and finds what it then tells the user."""

import ctypes
import sys
import threading
import time
from pathlib import Path


def internal_threads():
    """Returns ranktrack's threads in this process, by name."""
    found = (thread for thread in threading.enumerate() if thread.name.startswith("ranktrack-"))
    return sorted(found, key=lambda thread: thread.name)


def raise_in(thread, time_file):
    """Raises an error in `thread` if it ever runs again, and then writes the time to `time_file`."""
    time_file = Path(time_file).absolute()

    class InjectedError(Exception):
        def __init__(self, *args):
            super().__init__(*args)
            time_file.write_text(str(time.time()))

    # A thread that is being started still has its starter's id. It would get the error, and hang its starter.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(10)
    while threading._limbo:
        time.sleep(0.01)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(InjectedError))
    sys.setswitchinterval(interval)


def warnings_in(output):
    """Returns ranktrack's lines in the output, except those that give a backend's link."""
    ours = (line for line in output.splitlines() if line.startswith("ranktrack: "))
    return [line for line in ours if not line.startswith("ranktrack: see the run on")]
