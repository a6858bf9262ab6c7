"""The tests' own machinery, where a fault would let other tests pass without checking anything."""

import json
import re
import signal
import sys

import pytest

from ranktrack._runtime import timeouts
from tests.support.jobs import ROOT, until

needs_fork_server = pytest.mark.skipif(sys.platform != "linux", reason="the fork servers need Linux")

DESCRIBE = """
    import atexit, json, os, sys, threading, time

    seen = [sys.argv, sys.path, __name__, __file__, os.getcwd(), os.environ["GIVEN"], sys.stdin.read()]
    print(json.dumps(seen), "torch" in sys.modules, sep="\\n", flush=True)
    atexit.register(print, "exit hook")
    threading.Timer(0.1, print, ["thread"]).start()
    sys.exit(3)
"""
WAIT_BESIDE_A_CHILD = """
    import os, time

    if os.fork():
        print("ready", flush=True)
    time.sleep(999)
"""


def test_every_timeout_that_a_test_sets_exists():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    assert set(re.findall(r"\btimeouts\.([A-Z_]+)\b", sources)) - set(vars(timeouts)) == set()


@needs_fork_server
@pytest.mark.slow
@pytest.mark.preloaded("torch")
def test_a_forked_program_sees_what_a_started_one_does_and_exits_alike(jobs):
    command = [sys.executable, jobs.script(DESCRIBE), "--flag"]
    forked = jobs.run(*command, env={"GIVEN": 1}, check=False)
    started = jobs.run(*command, env={"GIVEN": 1, "TEST_PRELOADED": None}, check=False)
    seen = started.output.splitlines()[0]
    assert json.loads(seen)[0] == [str(command[1]), "--flag"]
    assert (started.returncode, started.output.splitlines()) == (3, [seen, "False", "thread", "exit hook"])
    assert (forked.returncode, forked.output.splitlines()) == (3, [seen, "True", "thread", "exit hook"])


@needs_fork_server
@pytest.mark.slow
@pytest.mark.preloaded("torch")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_a_forked_program_and_the_clean_up_finds_its_child(jobs, number):
    job = jobs.start(sys.executable, jobs.script(WAIT_BESIDE_A_CHILD))
    until(lambda: "ready" in job.output)
    job.process.send_signal(number)
    assert job.wait(check=False).returncode == -number
    until(lambda: len(jobs.alive()) == 1)
    jobs.clean_up()
    until(lambda: not jobs.alive())
