"""Makes the Python programs of a job start and end quickly, if possible by handing them to a fork server.

`Jobs` puts this folder on PYTHONPATH, so Python runs this file at the start of every process of a job,
whoever starts it: the test, torchrun, mpirun or Lightning. `server.py` describes the whole mechanism.
"""

import atexit
import gc
import os
import sys


def _program():
    """Returns the command line after Python's own name and `-u`, such as `["-m", "module", "--flag"]`."""
    words = sys.orig_argv[1:]
    return words[1:] if words[:1] == ["-u"] else words


def _choose_server(program):
    """Returns the name of the server that is to fork the program, or None for a real start."""
    if not program:
        return None
    name = program[1] if program[0] == "-m" else os.path.basename(program[0])  # noqa: PTH119
    if name in ("torch.distributed.run", "torchrun"):
        return "torch"
    if name == "ranktrack":  # `ranktrack run` is meant to come before the script's imports.
        return None
    # Python's own options need a real start. So do uploaders, which start by `-c` and watch their parent.
    if name.startswith("-") and "--multiprocessing-fork" not in program:
        return None
    return os.environ.get("TEST_PRELOADED")


def _open_descriptors():
    """Returns the descriptors that this process has inherited."""
    listed = os.listdir("/proc/self/fd")  # noqa: PTH208
    # The listing includes its own descriptor, which is closed by now.
    return [int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")]


def _stand_in(address, program):
    """Has the server run the program, and ends as the program does. It returns if there is no server."""
    import marshal
    import signal
    import socket

    descriptors = _open_descriptors()
    with socket.socket(socket.AF_UNIX) as server:
        if server.connect_ex(f"\0{address}"):  # This process is in another network namespace.
            return
        request = {
            "command": sys.orig_argv,
            "program": program,
            "executable": sys.executable,
            "path": sys.path,
            "environ": dict(os.environ),
            "folder": os.getcwd(),  # noqa: PTH109
            "descriptors": descriptors,
        }
        data = marshal.dumps(request)
        socket.send_fds(server, [len(data).to_bytes(4, "little")], descriptors)
        server.sendall(data)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: server.send(bytes([number]), socket.MSG_NOSIGNAL))
        answer = server.recv(16)

    if not answer:
        os.write(2, b"The tests' fork server has died.\n")
        os._exit(1)
    code = int(answer)
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _skip_last_collections():
    """Spares Python's shutdown the second that it would spend on collecting torch's objects."""
    if "torch" in sys.modules:
        gc.freeze()


def _main():
    # With the default of 700, a third of the time that importing torch takes goes into collecting.
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collections)  # As the first hook, it runs after all others.
    program = _program()
    server = _choose_server(program)
    if server and "TEST_FORK_SERVERS" in os.environ:
        _stand_in(f"{os.environ['TEST_FORK_SERVERS']}-{server}", program)


_main()
