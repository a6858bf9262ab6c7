"""A fork server, which spares the tests' Python programs the seconds that importing torch takes.

Usage: python -u server.py DESCRIPTOR MODULE...

A program still starts as a real process, but `sitecustomize.py` stops it before its first line. That process,
the stand-in, sends its command line, environment, folder and open descriptors to this server, which has
imported the modules already. The server forks twice:

    stand-in  --- signals -->  monitor  --- forks, signals and waits for -->  program
              <-- exit code --

The program runs as `__main__` and leaves through Python's own shutdown, and the stand-in then ends in the
same way. If the stand-in is killed, so is the program. The server never imports ranktrack.

A program can tell that it was forked: the modules are loaded before its first line, its output is
unbuffered, and its process id and its parent are not the ones that its launcher knows. A test of any of
these, or of SIGSTOP, needs a real start, which is what `Jobs` gives unless the test is marked `preloaded`.
"""

import builtins
import contextlib
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import struct
import sys
import threading
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path

MOST_DESCRIPTORS = 253  # Linux passes no more in one message.


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    wait_for_stand_in(listener)  # A session that starts no job pays for no import.
    preload(sys.argv[2:])
    connection = fork_for_each_connection(listener)
    request, descriptors = receive_request(connection)
    fork_and_monitor(connection, descriptors)
    take_descriptors(descriptors, request["descriptors"])
    take_settings(request)
    run(request["program"])


def wait_for_stand_in(listener):
    """Waits for a connection. It exits when pytest has ended, which closes the server's standard input."""
    readable, _, _ = select.select([listener, sys.stdin], [], [])
    if sys.stdin in readable:
        os._exit(0)


def preload(modules):
    """Imports the modules, and hides them from the garbage collector, which would copy every page."""
    gc.disable()
    for name in modules:
        with contextlib.suppress(ImportError):  # The program that needs the module will report it.
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def fork_for_each_connection(listener):
    """Serves for ever. It returns only in a new monitor, with the connection to that monitor's stand-in."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the monitors.
    while True:
        wait_for_stand_in(listener)
        connection, _ = listener.accept()
        if is_from_this_user(connection) and os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()


def is_from_this_user(connection):
    """Checks who has connected, since an abstract socket has no file permissions."""
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.getuid()


def receive_request(connection):
    """Returns what the stand-in has sent, and copies of its descriptors."""
    size, descriptors, _, _ = socket.recv_fds(connection, 4, MOST_DESCRIPTORS)
    data = connection.recv(int.from_bytes(size, "little"), socket.MSG_WAITALL)
    return marshal.loads(data), descriptors


def fork_and_monitor(connection, descriptors):
    """Returns only in the program's process. The monitor exits once it has reported the exit code."""
    program = os.fork()
    if program == 0:
        connection.close()
        os.setsid()
        return

    def forward_signals():
        with contextlib.suppress(OSError):
            while number := connection.recv(1):
                os.kill(program, number[0])
        with contextlib.suppress(OSError):
            os.kill(program, signal.SIGKILL)

    for descriptor in descriptors:
        os.close(descriptor)
    threading.Thread(target=forward_signals, daemon=True).start()
    _, status = os.waitpid(program, 0)
    with contextlib.suppress(OSError):
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def take_descriptors(received, numbers):
    """Gives each received descriptor the number that it has in the stand-in."""
    out_of_the_way = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def take_settings(request):
    """Makes this process look as if it had been started in the stand-in's place."""
    os.chdir(request["folder"])
    show_mark(request["environ"]["TEST_JOB_MARK"])
    os.environ.clear()
    os.environ.update(request["environ"])
    sys.orig_argv = request["command"]
    sys.executable = request["executable"]
    sys.path[:] = request["path"]
    importlib.invalidate_caches()

    # These modules have taken values at their import that each process must have for itself.
    multiprocessing = sys.modules["multiprocessing"]
    multiprocessing.process.ORIGINAL_DIR = request["folder"]
    multiprocessing.current_process().authkey = os.urandom(32)
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()


def show_mark(mark):
    """Writes the job's mark over the server's own, which has the same length.

    `Jobs.alive` reads /proc/PID/environ, which shows the memory that the first environment lay in.
    """
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    assert len(mark) == len(os.environ["TEST_JOB_MARK"])
    ctypes.memmove(getenv(b"TEST_JOB_MARK"), mark.encode(), len(mark))


def run(program):
    """Runs `-m MODULE ...`, `-c CODE ...` or `SCRIPT ...` in a new `__main__`, as Python would."""
    module = types.ModuleType("__main__")
    module.__builtins__ = builtins
    sys.modules["__main__"] = module
    sys.modules["__mp_main__"] = module  # `multiprocessing` has made this alias at its import.
    if program[0] == "-m":
        sys.argv[:] = ["-m", *program[2:]]
        sys.path.insert(0, str(Path.cwd()))
        runpy._run_module_as_main(program[1])
    elif program[0] == "-c":
        sys.argv[:] = ["-c", *program[2:]]
        sys.path.insert(0, "")
        exec(program[1], vars(module))
    else:
        script = Path(program[0]).absolute()
        sys.argv[:] = program
        sys.path.insert(0, str(script.resolve().parent))
        module.__file__ = str(script)
        module.__loader__ = SourceFileLoader("__main__", str(script))
        exec(compile(script.read_bytes(), str(script), "exec"), vars(module))


if __name__ == "__main__":
    main()
