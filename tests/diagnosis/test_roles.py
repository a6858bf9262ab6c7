"""An attached process that waits for work is no stall, while one that hangs is."""

import queue
import socket
import threading
import time

import pytest

from ranktrack._capture.stacks import stack_of
from ranktrack._diagnosis.diagnoser import Diagnoser, RunStatus
from ranktrack._diagnosis.evidence.locations import Locator
from ranktrack._diagnosis.rules.values import ValueWatch
from ranktrack._model.entries import FindingEntry
from ranktrack._model.evidence import CollectiveCounts, GroupCounts, Heartbeat, Location
from ranktrack._runtime.warnings import Warnings
from tests.support.jobs import until

WORKS = Location("eval.py:3 in score", "eval.py:3 in score", "working", is_on_host=True)
AWAITS = Location("eval.py:9 in poll", "eval.py:9 in poll", "working", is_on_host=True, awaits_work=True)
IN_BROADCAST = Location("eval.py:5 in share", "eval.py:5 in share", "communicating", "broadcast")


def test_a_queue_a_socket_and_a_sleep_are_waits_for_work_and_a_lock_is_none():
    tasks = queue.Queue()
    near, far = socket.socketpair()
    lock = threading.Lock()
    done = []

    def on_queue():
        tasks.get()

    def on_socket():
        near.recv(1)

    def polling():
        while not done:
            time.sleep(0.05)

    def on_lock():
        lock.acquire()

    threads = [threading.Thread(target=each, daemon=True) for each in (on_queue, on_socket, polling, on_lock)]
    with near, far, lock:
        for thread in threads:
            thread.start()
        for thread in threads[:3]:
            until(lambda thread=thread: is_in(thread, "wait", "on_socket", "polling") and awaits(thread))
        until(lambda: is_in(threads[3], "on_lock"))
        assert not awaits(threads[3])
        tasks.put(None)
        far.send(b".")
        done.append(True)
        threads[1].join()


def is_in(thread, *functions):
    return stack_of(thread.ident).frames[0][2] in functions


def awaits(thread):
    return Locator().locate_thread(thread.ident, is_stuck=True).awaits_work


def first_stall(folder, *ranks):
    """Returns the second at which a stall is found, and its suspects. A rank gives its place at a second."""
    folder.mkdir(parents=True)
    diagnoser = Diagnoser(ValueWatch([], [], str), Warnings())
    began = time.monotonic()
    for second in range(200):
        now = began + second
        diagnoser.tick(len(ranks), folder, now)
        for rank, place in enumerate(ranks):
            is_waiting = place(second) is IN_BROADCAST
            heartbeat = Heartbeat(
                location=place(second), idle=second, usual_gap=0.1, is_idle=True, is_waiting=is_waiting
            )
            group = GroupCounts(
                "0", ((0, len(ranks), 1),), queued=1 + is_waiting, completed=1, is_pending=is_waiting
            )
            diagnoser.add(rank, CollectiveCounts((group,)), now)
            diagnoser.add(rank, heartbeat, now)
        hosts = dict.fromkeys(range(len(ranks)), "node")
        status = RunStatus(len(ranks), folder, hosts, dict.fromkeys(hosts, now), set(), has_failed=False)
        diagnoser.check(status, now, final=False)
        for entry in diagnoser.take_entries():
            if isinstance(entry, FindingEntry):
                return second, entry.ranks
    return None


@pytest.mark.parametrize("others", [(), (lambda second: IN_BROADCAST,)])
def test_a_role_stalls_only_once_it_has_stopped_waiting_for_work(tmp_path, others):
    role = tmp_path / "attached"
    assert first_stall(role / "polls.1", lambda second: AWAITS if second % 7 else WORKS, *others) is None
    assert first_stall(role / "hangs.1", lambda second: AWAITS if second <= 100 else WORKS, *others) == (
        110,
        (0,),
    )
    assert first_stall(tmp_path / "training", lambda second: AWAITS, *others) == (10, (0,))
