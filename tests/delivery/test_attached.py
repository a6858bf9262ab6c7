"""What attached processes log reaches each backend once, in the training's run."""

import os
import random
import shutil
import socket
import sys
import threading
from pathlib import Path

import numpy
import pytest

from ranktrack import Point, make_tracker, read_run
from ranktrack._delivery import cursors, leases, sender
from ranktrack._delivery.leases import Lease
from ranktrack.testing import MemoryBackend
from tests.backends.conftest import mlflow_server, places  # noqa: F401
from tests.backends.places import LOCAL, ONLINE
from tests.delivery.syncing import sync_to
from tests.support.jobs import until

QUIET = {"system_metrics": False, "console": "off"}


def offline(role=None, **settings):
    place = {"attach": "r", "role": role} if role else {"run_id": "r"}
    return make_tracker(mode="offline", **place | QUIET | settings)


def synced(memory=None):
    memory = memory or MemoryBackend()
    assert sync_to(lambda: memory, "memory")
    return memory


def is_complete():
    return cursors.is_complete(Path("runs/r"), cursors.furthest(Path("runs/r"), "memory"))


def test_roles_add_to_the_run_and_change_nothing_of_the_trainings():
    Path("model.pt").write_text("weights")
    with offline(params={"lr": 1}, tags=["mine"]) as training:
        training.log_metrics({"loss": 1}, 0)
        training.log_artifact("model.pt")
    with offline("eval", params={"lr": 2}) as first, offline("eval") as second:
        for number, tracker in enumerate([first, second]):
            tracker.define_metric("*", x="seen")
            tracker.define_metric("loss", best="max")
            tracker.log_metrics({"loss": 9 - number, "seen": number}, 5)
            tracker.log_table("answers", [{"n": number}], 5)
            tracker.log_image("sample", numpy.zeros((2, 2), "uint8"), 5)
        first.log_artifact("model.pt")
        first.annotate(tags=["theirs"], notes="theirs")
    with pytest.raises(ValueError, match="no data"), offline("judge", console="python"):
        print("judging")
        raise ValueError("no data")

    memory = synced()
    assert (memory.status, memory.params, memory.tags, memory.notes) == (
        "finished",
        {"lr": 1},
        ["mine"],
        None,
    )
    assert memory.metrics == {"loss": [(0, 1)], "eval/loss": [(5, 9), (5, 8)], "seen": [(5, 0), (5, 1)]}
    assert (memory.summary, memory.console) == ({"eval/loss.best": 9}, "")
    assert (memory.axes["eval/loss"], {"*", "loss"} & memory.axes.keys()) == ("seen", set())
    rows = {key: [row["n"] for row in table] for key, table in memory.tables.items()}
    assert rows == {"answers": [0], "answers-eval.2": [1]}
    assert set(memory.images) == {"sample", "sample-eval.2"}
    assert set(memory.artifacts) == {"model.pt", "eval/model.pt"}
    assert "The attached process judge.1 has failed" in memory.texts["attached/judge.1/attempt-1"]
    assert "judging\n" in memory.texts["attached/judge.1/attempt-1-console"]
    assert is_complete()


def test_a_key_that_a_second_role_logs_later_is_sent_once_more_under_its_new_name():
    with offline():
        pass
    with offline("a") as tracker:
        tracker.log_metrics({"score": 1, "only": 1}, 0)
    memory = synced()
    for role, step in ("b", 0), ("a", 1):
        with offline(role) as tracker:
            tracker.log_metrics({"score": 2}, step)
        assert not is_complete()
        synced(memory)
    assert memory.metrics == {
        "score": [(0, 1)],
        "only": [(0, 1)],
        "a/score": [(0, 1), (1, 2)],
        "b/score": [(0, 2)],
    }


def test_a_roles_backlog_does_not_hold_up_the_training_or_another_role(monkeypatch):
    monkeypatch.setattr(sender, "POINT_BATCH", 1)
    keys = []

    class Watched(MemoryBackend):
        def write(self, records):
            if isinstance(records[0], Point):
                keys.append(records[0].key)
                if keys == ["much"]:
                    training.log_metrics({"loss": 1}, 0)
                    training.finish()

    training = offline()
    training.flush()
    for role in ["much"] * 5 + ["some"]:  # Each attempt writes a line of its own.
        with offline(role) as tracker:
            tracker.log_metrics({role: 1})
    synced(Watched())
    assert (sorted(keys[:3]), keys[3:]) == (["loss", "much", "some"], ["much"] * 4)


def test_an_attached_process_leaves_a_live_offline_training_running_and_gives_way_to_sync():
    memory = MemoryBackend()
    with offline() as training:
        training.log_metrics({"loss": 1}, 0)
        training.flush()
        with make_tracker(memory, attach="r", role="first", **QUIET) as tracker:
            tracker.log_metrics({"one": 1}, 0)
        assert (memory.status, memory.metrics["one"]) == ("running", [(0, 1)])
    with make_tracker(memory, attach="r", role="second", **QUIET) as tracker:
        until(lambda: "loss" in memory.metrics)
        (name,) = cursors.begun(Path("runs/r"))
        assert sync_to(lambda: memory, name)
        tracker.log_metrics({"two": 1}, 0)
    assert (memory.status, memory.metrics) == ("finished", {key: [(0, 1)] for key in ("loss", "one", "two")})


def test_the_end_of_an_offline_training_shows_while_an_attached_process_goes_on():
    closed = []

    class Watched(MemoryBackend):
        def close(self, status):
            closed.append(status)

    memory = Watched()
    training = offline()
    training.log_metrics({"loss": 1}, 0)
    training.flush()
    with make_tracker(memory, attach="r", **QUIET) as tracker:
        until(lambda: memory.provenance)
        training.finish()
        until(lambda: closed)
        tracker.log_metrics({"added": 1}, 0)
    assert (set(closed), memory.metrics) == ({"finished"}, {"loss": [(0, 1)], "added": [(0, 1)]})


@pytest.mark.parametrize("name", ["format-1", "format-1-killed", "format-2"])
def test_an_older_folder_and_cursor_take_an_attached_process(name):
    shutil.copytree(Path(__file__).parents[1] / "data" / name, "runs/r")
    memory = synced()
    (file,) = Path("runs/r/delivery/memory").glob("*.json")
    file.write_text(file.read_text().replace(',"parts":{},"names":{}', ""))
    status, metrics = memory.status, {key: list(points) for key, points in memory.metrics.items()}
    with offline("eval", attach="runs/r") as tracker:
        tracker.log_metrics({"added": 1}, 0)
    synced(memory)
    assert (memory.status, memory.metrics) == (status, metrics | {"added": [(0, 1)]})


@pytest.mark.parametrize("has_locks", [True, False])
def test_one_of_many_takes_a_lease_and_a_silent_holder_loses_it(has_locks, tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError("no locks")

    if not has_locks:
        monkeypatch.setattr("fcntl.flock", no_locks)
    everyone = [Lease(tmp_path / "x.json") for _ in range(16)]
    winners = []
    threads = [threading.Thread(target=lambda it=it: it.acquire() and winners.append(it)) for it in everyone]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (first,) = winners
    first.release()
    second, third = Lease(tmp_path / "x.json"), Lease(tmp_path / "x.json")
    assert second.acquire() and not third.acquire()

    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    monkeypatch.setattr(leases, "SILENCE", 0)
    assert third.acquire()
    until(lambda: second.is_lost)
    second.release()
    third.release()
    assert [path.name for path in tmp_path.glob("x.*")] == ["x.lease-3"]


PROCESS = """
    import os, sys, time
    from pathlib import Path
    from ranktrack import make_tracker

    number, role, mode = sys.argv[1:]
    place = {"run_id": "r"} if role == "training" else {"attach": "r", "role": role}
    with make_tracker(mode=mode, system_metrics=False, **place) as tracker:
        for order in range(1000):
            while not (file := Path(f"order-{number}-{order}")).exists():
                time.sleep(0.05)
            words = file.read_text().split()
            if words == ["end"]:
                break
            assert words != ["crash"]
            for step in map(int, words):
                tracker.log_metrics({"loss": step, f"{role}-only": -step}, step)
            tracker.log_table(f"{role}-rows", [{"n": step}], step)
            tracker.flush()
            file.unlink()
"""


class Process:
    """A real process, which logs or ends when it is told to."""

    def __init__(self, jobs, number, role, mode):
        self.role = role
        self._orders = (Path(f"order-{number}-{order}") for order in range(1000))
        self.job = jobs.start(sys.executable, "script.py", number, role, mode)

    def tell(self, *words):
        Path("draft").write_text(" ".join(map(str, words)))
        return Path("draft").rename(next(self._orders))


@pytest.mark.slow
def test_processes_that_come_and_die_at_random_are_all_delivered_once(places, jobs, monkeypatch):  # noqa: F811
    """TEST_SEED chooses another, longer sequence. An odd one delivers to servers."""
    seed = int(os.environ.get("TEST_SEED", 0))
    chance = random.Random(seed)
    everywhere = [places(name) for name in (ONLINE if seed % 2 else LOCAL)]
    monkeypatch.setenv("RANKTRACK_BACKEND", ",".join(place.name for place in everywhere))
    monkeypatch.setenv("RANKTRACK_FINISH_TIMEOUT", "200")
    jobs.script(PROCESS)
    logged = {"training": [], "rollout": [], "eval": []}
    started, alive, statuses = [], [], []

    def log(process):
        first = sum(map(len, logged.values()))
        steps = range(first, first + chance.randint(1, 5))
        order = process.tell(*steps)
        until(lambda: not order.exists() or process.job.process.poll() is not None)
        assert not order.exists(), process.job.output
        logged[process.role] += steps
        rows[process.role].append(steps[-1])

    def start(role, mode):
        started.append(Process(jobs, len(started), role, mode))
        alive.append(started[-1])
        log(started[-1])

    def end(process, how):
        alive.remove(process)
        process.job.process.kill() if how == "kill" else process.tell(how)
        if process.role == "training":  # Others go on ending while the next thing happens.
            process.job.wait(check=False, timeout=240)
            statuses.append({"end": {"finished"}, "crash": {"failed"}, "kill": {"failed", "killed"}}[how])

    rows = {role: [] for role in logged}
    start("training", chance.choice(["online", "offline"]))
    for _ in range(20 if seed else 8):
        action = chance.choice(["start", "start", "log", "end"]) if alive else "start"
        if action == "start":
            is_training = any(process.role == "training" for process in alive)
            role = chance.choice(["rollout", "eval"] + ["training"] * (0 if is_training else 2))
            start(role, chance.choice(["online", "online", "offline"]))
        elif action == "log":
            log(chance.choice(alive))
        else:
            end(chance.choice(alive), chance.choice(["end", "crash", "kill", "kill"]))
    start("eval", "online")
    *others, last = alive
    for process in others:
        end(process, chance.choice(["end", "kill"]))
    for process in started[:-1]:
        process.job.wait(check=False, timeout=240)
    end(last, "crash")
    until(lambda: not jobs.alive(), timeout=240)
    assert not [each.job.output for each in started if "does not have the whole run" in each.job.output]

    expected = {}
    for role, steps in logged.items():
        if steps:
            expected["loss" if role == "training" else f"{role}/loss"] = [(step, step) for step in steps]
            expected[f"{role}-only"] = [(step, -step) for step in steps]
    run = read_run("runs/r")
    assert run.status in statuses[-1]
    assert run.metrics == expected
    for place in everywhere:
        found = place.run
        assert (place.name, found.status) == (place.name, run.status)
        assert {key: sorted(points) for key, points in found.metrics.items()} == expected, place.name
        for role, numbers in rows.items():
            tables = [table for key, table in found.tables.items() if key.startswith(f"{role}-rows")]
            assert sorted(int(row["n"]) for table in tables for row in table) == numbers, place.name
