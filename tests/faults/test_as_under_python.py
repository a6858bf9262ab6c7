"""A program sees the same, prints the same and exits the same, with a tracker and without."""

import os
import pickle
import signal
import sys
import textwrap

import pytest

from ranktrack import list_runs, make_tracker
from ranktrack._capture import signals
from ranktrack._runtime.warnings import Warnings
from tests.run.common import LOCAL, RUN
from tests.support.jobs import until

pytestmark = pytest.mark.slow

START = """\
import os, signal, sys, threading, time
from os import kill, getpid
from signal import getsignal, signal as install, SIG_DFL, SIG_IGN, SIGINT, SIGTERM, SIGUSR1
from sys import exit as leave

def begin():
    if "TRACKED" in os.environ:
        import ranktrack
        ranktrack.make_tracker().log_metrics({"a": 1}, 0)

def show(*values):
    print(*(getattr(value, "__name__", None) or repr(value) for value in values), flush=True)

def send(number):
    kill(getpid(), number)

def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()

def chaining(number, frame):
    show("saving", previous, frame.f_code.co_name)
    if callable(previous):
        previous(number, frame)
    else:
        install(number, previous)
        send(number)
        show("survived")
"""

SIGNALS = {
    "what it sees": (
        "finished",
        """
        import faulthandler, socket, warnings
        warnings.simplefilter('ignore')  # Python 3.12 warns of a fork beside any thread
        def first(*_): show("first")
        def second(*_): show("second")
        install(signal.SIGHUP, first)
        faulthandler.register(SIGUSR1, open(os.devnull, "w"))
        begin()
        show(*map(getsignal, range(1, 32)), *map(signal.getsignal, range(1, 32)))
        send(SIGUSR1)
        for number in (SIGTERM, SIGINT, signal.SIGHUP, signal.SIGUSR2):
            previous = install(number, second)
            send(number)
            show(previous, install(number, SIG_IGN))
            send(number)
            show(signal.signal(number, previous), getsignal(number))
        send(signal.SIGHUP)
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        show(signal.set_wakeup_fd(writer.fileno()))
        send(signal.SIGHUP)
        show(reader.recv(9), signal.set_wakeup_fd(-1) == writer.fileno(), signal.set_wakeup_fd(-1))
        for wrong in (lambda: install(SIGTERM, "text"), lambda: signal.set_wakeup_fd(reader.fileno())):
            try:
                wrong()
            except (TypeError, ValueError) as error:
                show(type(error))
        child = os.fork()
        if not child:
            show(getsignal(SIGTERM), getsignal(signal.SIGHUP), signal.set_wakeup_fd(-1))
            send(signal.SIGHUP)
            send(SIGTERM)
        show(os.waitpid(child, 0)[1])
        """,
    ),
    "chains after": ("killed", "begin(); previous = install(SIGTERM, chaining); send(SIGTERM)"),
    "chains before": ("killed", "previous = install(SIGUSR1, chaining); begin(); send(SIGUSR1)"),
    "chains to Ctrl-C": (
        "killed",
        "begin(); previous = install(SIGINT, chaining); sys.tracebacklimit = 0; send(SIGINT)",
    ),
    "restores the default": (
        "killed",
        "begin(); install(SIGTERM, install(SIGTERM, print)); send(SIGTERM); show('survived')",
    ),
    "a warning without a handler": ("killed", "begin(); send(SIGUSR1); show('survived')"),
    "a handler with os._exit": ("killed", "begin(); install(SIGTERM, lambda *_: os._exit(9)); send(SIGTERM)"),
    "asyncio's handler and Ctrl-C": (
        "killed",
        """
        import asyncio
        async def main():
            got = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(SIGTERM, got.set)
            send(SIGTERM)
            await got.wait()
            try:
                send(SIGINT)
                await asyncio.sleep(99)
            except asyncio.CancelledError:
                show("cancelled")
                raise
        begin()
        sys.excepthook = lambda kind, *_: show(kind)
        asyncio.run(main())
        """,
    ),
    "stuck in C beside an event loop": (
        "killed",
        """
        import asyncio, ctypes
        begin()
        loop = asyncio.new_event_loop()
        loop.add_signal_handler(signal.SIGHUP, print)
        lock = ctypes.create_string_buffer(64)
        threading.Timer(0.2, send, [SIGTERM]).start()
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(lock)
        """,
    ),
    "made in a thread": (
        "killed",
        "in_thread(begin); show(getsignal(SIGTERM)); send(SIGTERM); time.sleep(99)",
    ),
    "made in a thread, after a handler": (
        "killed",
        "install(SIGTERM, lambda *_: sys.exit(143)); in_thread(begin); send(SIGTERM)",
    ),
    "made in a thread, and chains": (
        "killed",
        "in_thread(begin); previous = install(SIGTERM, chaining); send(SIGTERM)",
    ),
}
EXITS = {
    "a number": ("failed", "begin(); sys.exit(1)"),
    "a text": ("failed", "begin(); sys.exit('no data')"),
    "an empty text": ("failed", "begin(); sys.exit('')"),
    "the builtin": ("failed", "begin(); exit(1)"),
    "raised": ("failed", "begin(); raise SystemExit(2)"),
    "imported earlier": ("failed", "begin(); leave(3)"),
    "looked up earlier": ("failed", "sys.exit(begin() or 4)"),
    "argparse": ("failed", "import argparse; begin(); argparse.ArgumentParser('x').parse_args(['--wrong'])"),
    "zero": ("finished", "sys.exit(begin() or 0)"),
    "caught, or in a thread": (
        "finished",
        """
        begin()
        in_thread(lambda: sys.exit(1))
        for arguments in [(), (None,), (1,), ("text",), ((1, 2),), (1, 2)]:
            try:
                sys.exit(*arguments)
            except (SystemExit, TypeError) as error:
                show(error, getattr(error, "code", None))
                show(sys.version_info < (3, 11) or error.__traceback__.tb_next)
        print(sys.exit, sys.exit is leave)
        """,
    ),
    "changed on its way": (
        "finished",
        """
        begin()
        try:
            sys.exit(1)
        except SystemExit as error:
            error.code = 0
            raise
        """,
    ),
    "objects are freed before threads are joined": (
        "failed",
        """
        class Pool:
            def __init__(self):
                self.stop = threading.Event()
                threading.Thread(target=self.stop.wait).start()
            def __del__(self):
                self.stop.set()
        def main():
            begin()
            pool = Pool()
            sys.exit(1)
        main()
        """,
    ),
    "os._exit(0)": ("finished", "begin(); os._exit(0)"),
    "os._exit(5)": ("failed", "begin(); in_thread(lambda: os._exit(5))"),
    "exec": (
        "finished",
        """
        try:
            os.execvp("no-such-program", ["x"])
        except FileNotFoundError:
            begin()
        os.execvp("echo", ["echo", "replaced"])
        """,
    ),
}
CASES = SIGNALS | EXITS
LAUNCHED = [
    "what it sees",
    "chains after",
    "asyncio's handler and Ctrl-C",
    "looked up earlier",
    "os._exit(5)",
]


@pytest.mark.parametrize(
    ("case", "launcher"),
    [
        *(pytest.param(case, [], id=case) for case in CASES),
        *(pytest.param(case, RUN, id=f"{case}, launched") for case in LAUNCHED),
    ],
)
def test_the_program_cannot_tell_and_the_run_has_its_ending(jobs, case, launcher):
    status, body = CASES[case]
    script = jobs.script(START + textwrap.dedent(body))
    plain = jobs.run(sys.executable, script, check=False)
    tracked = jobs.run(sys.executable, *launcher, script, env={**LOCAL, "TRACKED": 1}, check=False)
    assert (tracked.returncode, tracked.output) == (plain.returncode, plain.output)
    until(lambda: not jobs.alive())
    (run,) = list_runs()
    assert (run.status, run.metrics) == (status, {"a": [(0, 1)]})
    if status == "failed":
        assert 'script.py", line' in run.console, "the log says where it exited"


def test_submitits_handlers_requeue_and_the_run_is_killed(jobs):
    source = """
        import os, signal, types, ranktrack
        from submitit.core.job_environment import SignalHandler
        from submitit.local.local import LocalJobEnvironment

        os.environ.update(SUBMITIT_LOCAL_JOB_ID="1")
        environment = LocalJobEnvironment()
        environment._requeue = lambda countdown: print("requeued")
        delayed = types.SimpleNamespace(function=None, _timeout_min=99, _timeout_countdown=3, _done=False)
        delayed._checkpoint_function = lambda: None
        delayed.set_timeout = delayed.dump = lambda *_: None
        environment._handle_signals(types.SimpleNamespace(submitted_pickle=None), delayed)
        ranktrack.make_tracker().log_metrics({"a": 1}, 0)
        assert isinstance(signal.getsignal(signal.SIGUSR2).__self__, SignalHandler)
        os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGUSR2)
    """
    job = jobs.python(source, check=False)
    assert (job.returncode, "requeued" in job.output) == (255, True), job.output
    (run,) = list_runs()
    assert (run.status, run.metrics) == ("killed", {"a": [(0, 1)]})


def test_callbacks_are_called_in_order_even_one_that_another_adds():
    called = []

    def first(cause):
        called.append("first")
        signals.watch(second, Warnings())

    def second(cause):
        called.append("second")

    previous = signal.signal(signal.SIGUSR1, lambda *_: called.append("handler"))
    signals.watch(first, Warnings())
    try:
        os.kill(os.getpid(), signal.SIGUSR1)
    finally:
        signals.unwatch(first)
        signals.unwatch(second)
        signal.signal(signal.SIGUSR1, previous)
    assert called == ["first", "second", "handler"]


def test_the_ways_to_exit_can_still_be_pickled():
    with make_tracker():
        for function in (sys.exit, os._exit, os.execv):
            assert pickle.loads(pickle.dumps(function)) is function
