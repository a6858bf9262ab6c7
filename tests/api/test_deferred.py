"""A tracker that records at once, and whose runs are named later."""

import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranktrack import TrackerError, list_runs, make_tracker, read_run
from ranktrack._diagnosis.rules import stalls
from ranktrack._runtime import timeouts
from tests.support.jobs import free_port, torchrun, until
from tests.support.runs import the_run

slow = pytest.mark.slow


@pytest.fixture
def short_wait(monkeypatch):
    monkeypatch.setattr(timeouts, "COORDINATOR_RUN_NAME", 0.05)


@pytest.fixture(autouse=True)
def _no_internal_error(capfd):
    yield
    printed = capfd.readouterr().err + "".join(log.read_text() for log in Path().glob(".*.log"))
    assert "internal error" not in printed


def by_name():
    return {run.name: run for run in list_runs()}


def stored(condition):
    """Whether any run meets it. A pending run may vanish while it is read."""
    try:
        return any(map(condition, list_runs()))
    except (TrackerError, OSError):
        return False


def test_start_run_names_the_run_and_keeps_what_came_before(ledger):
    Path("early.txt").write_text("early")
    with make_tracker(defer=True, tags=["outer"], params={"lr": 1}, system_metrics=True) as tracker:
        print("before")
        tracker.log_text("note", "kept")
        until(lambda: stored(lambda run: any(key.startswith("system/") for key in run.metrics)))
        tracker.log_artifact("early.txt")
        tracker.log_metrics({"loss": 1})
        tracker.start_run("ledger", project="p", name="n", tags=["inner"], group="g", notes="x", run_id="id")
        assert (tracker.run_id, tracker.run_dir) == ("id", Path("runs/id").absolute())
        tracker.log_metrics({"loss": 2})
    run = the_run()
    assert (run.id, run.project, run.name, run.group, run.notes) == ("id", "p", "n", "g", "x")
    assert (run.tags, run.params, run.texts) == (("outer", "inner"), {"lr": 1}, {"note": "kept"})
    assert run.metrics["loss"] == ledger.points("loss") == [(0, 1), (1, 2)]
    assert (run.console, ledger.console, ledger.statuses) == ("before\n", "before\n", ["finished"])
    assert run.artifacts["early.txt"].read_text() == "early"
    assert "python" in run.provenance
    assert any(key.startswith("system/") for key in run.metrics)
    assert list(Path("runs").iterdir()) == [Path("runs/id")]


@slow
def test_a_run_that_is_never_named_reaches_its_backend(ledger):
    with make_tracker("ledger", defer=True) as tracker:
        print("only this")
        run_id = tracker.run_id
    assert (the_run().id, the_run().status, ledger.console) == (run_id, "finished", "only this\n")


def test_each_later_call_ends_a_run_and_starts_another():
    with make_tracker(defer=True, run_id="given") as tracker:
        for number, previous in enumerate(["killed", "failed", "finished"]):
            tracker.start_run(name=str(number), previous=previous)
            print(number)
            tracker.log_metrics({"loss": number})
            tracker.log_table("rows", [{"run": number}])
            tracker.log_image("picture", torch.zeros(2, 2))
        until(lambda: by_name()["1"].status == "finished")
    found = by_name()
    assert [found[name].status for name in "012"] == ["failed", "finished", "finished"]
    assert found["0"].id == "given"
    for number in range(3):
        run = found[str(number)]
        assert (run.metrics, run.console) == ({"loss": [(0, number)]}, f"{number}\n")
        assert run.tables["rows"] == [{"run": number, "step": 0, "rank": 0}]
        assert (len(run.images["picture"]), "python" in run.provenance) == (1, True)


def test_start_run_resumes_and_forks_even_the_run_that_it_ends():
    with make_tracker(defer=True) as tracker:
        for value, labels in enumerate([{"run_id": "a"}, {"run_id": "a"}, {"run_id": "b", "fork": "a@0"}]):
            tracker.start_run(**labels)
            tracker.log_metrics({"loss": value})
    assert {run.id: run.metrics["loss"] for run in list_runs()} == {
        "a": [(0, 0), (1, 1)],
        "b": [(0, 0), (1, 2)],
    }


def test_a_run_that_cannot_be_opened_is_reported_and_replaced(capfd):
    with make_tracker(defer=True) as tracker:
        tracker.start_run(name="n", fork="missing@1")
        tracker.log_metrics({"loss": 1})
    assert (the_run().name, the_run().metrics) == ("n", {"loss": [(0, 1)]})
    assert "cannot fork missing@1" in the_run().console


BEGINNINGS = {
    "second step": lambda tracker: tracker.log_metrics({"early": 2}, 1),
    "flush": lambda tracker: tracker.flush(),
}


@slow
@pytest.mark.parametrize("begin", BEGINNINGS)
def test_the_backends_open_when_the_training_begins_and_a_later_call_still_names_the_run(
    ledger, short_wait, begin
):
    with make_tracker("ledger", name="unnamed", defer=True) as tracker:
        tracker.log_metrics({"early": 1}, 0)
        BEGINNINGS[begin](tracker)
        until(lambda: tracker.urls)
        tracker.start_run(name="named", tags=["late"])
        tracker.log_metrics({"loss": 2})
    assert (the_run().name, the_run().tags) == ("named", ("late",))
    assert (ledger.points("early")[0], ledger.points("loss")) == ((0, 1), [(0, 2)])
    assert [record["name"] for record in ledger.records("open")] == ["unnamed", "named"]


@slow
@pytest.mark.parametrize("project", [None, "first"])
def test_a_late_project_does_not_move_a_run_that_a_backend_has(ledger, short_wait, capfd, project):
    with make_tracker("ledger", project=project, defer=True) as tracker:
        tracker.flush()
        until(lambda: tracker.urls)
        tracker.start_run(project="late")
    assert the_run().project == project
    assert "the project 'late' was given after" in capfd.readouterr().err
    make_tracker("ledger", run_id=the_run().id, project="late").finish()
    assert the_run().project == project


@slow
def test_a_single_value_opens_no_backend(ledger, short_wait):
    with make_tracker("ledger", defer=True) as tracker:
        tracker.log_metrics({"size": 1000}, 0)
        until(lambda: stored(lambda run: run.metrics))
        time.sleep(0.5)
        tracker.start_run(project="p", run_id="a")
    assert [record["id"] for record in ledger.records("open")] == ["a"]
    assert (the_run().project, ledger.points("size")) == ("p", [(0, 1000)])


@pytest.mark.parametrize("run_id", [None, "new"])
def test_naming_a_run_appends_to_its_journal(run_id):
    with make_tracker(defer=True) as tracker:
        print("before")
        until(lambda: stored(lambda run: run.console))
        with (tracker.run_dir / "journal.jsonl").open("rb") as journal:
            tracker.start_run(name="named", run_id=run_id)
            assert os.path.samestat(os.fstat(journal.fileno()), (tracker.run_dir / "journal.jsonl").stat())
    (the_run().dir / "run.json").unlink()
    assert (the_run().name, the_run().console) == ("named", "before\n")
    assert the_run().id == the_run().dir.name == (run_id or tracker.run_id)


@slow
@pytest.mark.parametrize("backend", ["local", "ledger"])
def test_a_late_call_may_still_continue_another_run(ledger, short_wait, backend, capfd):
    with make_tracker(run_id="old") as tracker:
        tracker.log_metrics({"loss": 1})
    with make_tracker(backend, defer=True) as tracker:
        tracker.log_metrics({"early": 1}, 0)
        tracker.flush()
        until(lambda: not json.loads((tracker.run_dir / "run.json").read_text())["is_pending"])
        first = tracker.run_id
        tracker.start_run(run_id="old")
        tracker.log_metrics({"loss": 2})
    found = {run.id: run.metrics for run in list_runs()}
    early = {"early": [(0, 1)]}
    loss = {"loss": [(0, 1), (1, 2)]}
    assert found == ({"old": loss | early} if backend == "local" else {"old": loss, first: early})
    assert (f"stays in the run {first}" in capfd.readouterr().err) == (backend == "ledger")


def test_the_next_tracker_takes_over_an_unused_run_as_it_is():
    with make_tracker(defer=True) as first:
        print("before")
        with (first.run_dir / "journal.jsonl").open("rb") as journal, make_tracker(name="own") as tracker:
            assert os.path.samestat(os.fstat(journal.fileno()), (tracker.run_dir / "journal.jsonl").stat())
    assert (the_run().name, the_run().console, the_run().status) == ("own", "before\n", "finished")


@pytest.mark.parametrize("mode", ["online", "disabled"])
def test_bad_calls_are_refused_in_every_mode(mode):
    with make_tracker(mode=mode) as tracker, pytest.raises(TrackerError, match="defer=True"):
        tracker.start_run()
    with make_tracker(mode=mode, defer=True) as tracker:
        for bad in [{"backend": "wnadb"}, {"run_id": "a/b"}, {"previous": "running"}, {"fork": "a"}]:
            with pytest.raises(TrackerError):
                tracker.start_run(**bad)


def test_disabled_mode_has_ids_and_totals_but_no_folder():
    with make_tracker(mode="disabled", defer=True, run_id="given") as tracker:
        tracker.start_run("wandb", name="n")
        tracker.log_metrics({"loss": 1})
        assert (tracker.run_id, tracker.all_reduce()) == ("given", {"loss": 1})
        tracker.start_run()
        assert tracker.run_id not in (None, "given")
    assert not Path("runs").exists()


def test_a_disabled_tracker_displaces_it_and_leaves_nothing():
    with make_tracker(defer=True):
        print("before")
        make_tracker(mode="disabled").finish()
    assert not Path("runs").exists()


@pytest.mark.parametrize("use", ["start_run", "metric", "text"])
def test_the_next_tracker_continues_a_run_that_was_used(use, short_wait):
    with make_tracker(defer=True) as first:
        print("before")
        if use == "start_run":
            first.start_run(project="p")
        elif use == "metric":
            first.log_metrics({"loss": 0})
        else:
            first.log_text("note", "kept")
        with make_tracker(name="own") as tracker:
            tracker.log_metrics({"loss": 1})
    run = the_run()
    assert (run.id, run.name, run.console, run.status) == (first.run_id, "own", "before\n", "finished")
    assert run.metrics["loss"] == ([(0, 0), (1, 1)] if use == "metric" else [(0, 1)])


@slow
@pytest.mark.parametrize("callers", [(0, 1), (1,)])
def test_any_rank_names_the_run_and_the_lowest_wins(ranks, ledger, callers):
    def work(rank):
        with make_tracker(defer=True) as tracker:
            print("before")
            for caller in (1, 0):
                if rank == caller and caller in callers:
                    tracker.start_run("ledger", name=f"of {rank}")
                dist.barrier()
            tracker.log_metrics({"loss": rank})
            urls = until(lambda: tracker.urls)
            dist.barrier()
            return tracker.run_id, urls

    answers = ranks(work)
    run = the_run()
    assert answers == [(run.id, {"ledger": f"ledger://{run.id}"})] * 2
    assert (run.name, ledger.points("loss")) == (f"of {callers[0]}", [(0, 0.5)])
    printed = [line for line in run.console.splitlines() if "are stored as one" not in line]
    assert sorted(printed) == ["[rank 1] before", "before"]


@slow
@pytest.mark.parametrize("late", [0, 1])
def test_values_go_to_the_right_run_when_ranks_are_far_apart(ranks, late):
    def work(rank):
        timeouts.COORDINATOR_FIRST_START_RUN = 100
        timeouts.COORDINATOR_RUN_NAME = 0.05
        with make_tracker(defer=True) as tracker:
            if rank == late:
                dist.barrier()
            for number in range(3):
                tracker.start_run(name=str(number))
                for _ in range(2):
                    tracker.log_metrics({"loss": 10 * number + rank})
            if rank != late:
                dist.barrier()
            dist.barrier()

    ranks(work)
    found = {name: run.metrics["loss"] for name, run in by_name().items()}
    assert found == {str(n): [(0, 10 * n + 0.5), (1, 10 * n + 0.5)] for n in range(3)}


@slow
def test_a_rank_that_starts_its_runs_too_late_is_reported(ranks):
    def work(rank):
        timeouts.COORDINATOR_FIRST_START_RUN = 0
        timeouts.COORDINATOR_RUN_NAME = 0.05
        timeouts.WORKER_WELCOME = 60
        with make_tracker(defer=True) as tracker:
            if rank == 0:
                dist.barrier()
                until(lambda: stored(lambda run: run.status == "finished"))
                until(lambda: stored(lambda run: run.name == "1 of 1"))
            for number in range(2):
                tracker.start_run(name=f"{number} of {rank}")
                tracker.log_metrics({"loss": 10 * number + rank})
            if rank == 1:
                dist.barrier()
            dist.barrier()

    ranks(work)
    found = {name: run.metrics["loss"] for name, run in by_name().items()}
    assert found == {"0 of 1": [(0, 1)], "1 of 0": [(0, 10.5)]}
    assert "rank 0 started a run too late" in ranks.output(0)


@slow
@pytest.mark.parametrize("caller", [0, 1])
def test_ranks_that_never_start_a_run_follow_the_latest(ranks, caller):
    def work(rank):
        timeouts.COORDINATOR_RUN_NAME = 0.05
        timeouts.WORKER_WELCOME = 60
        ids = []
        with make_tracker(defer=True) as tracker:
            for number in range(3):
                if rank == caller:
                    tracker.start_run(name=str(number))
                dist.barrier()
                tracker.log_metrics({"loss": 10 * number + rank})
                tracker.log_table("rows", [{"run": number}])
                tracker.flush()
                ids.append(tracker.run_id)
                dist.barrier()
        return ids

    ids = ranks(work)
    found = by_name()
    assert ids[caller] == [found[name].id for name in "012"]
    assert ids[1 - caller][1:] == ids[caller][1:]
    for number in range(3):
        assert found[str(number)].metrics == {"loss": [(0, 10 * number + 0.5)]}
        assert [row["run"] for row in found[str(number)].tables["rows"]] == [number] * 2


@slow
def test_a_crash_of_a_rank_that_has_followed_no_run_fails_only_the_latest(ranks):
    def work(rank):
        if rank == 1:
            dist.barrier()
        tracker = make_tracker(defer=True)
        if rank == 0:
            tracker.start_run(name="done"), tracker.start_run(name="last")
            dist.barrier()
            until(lambda: "finish('failed')" in by_name()["last"].console)
        tracker.finish("failed" if rank else None)

    ranks(work)

    assert {name: run.status for name, run in by_name().items()} == {"done": "finished", "last": "failed"}


@slow
@pytest.mark.parametrize("is_opened", [False, True])
@pytest.mark.parametrize("makers", [(0, 1), (0,)])
def test_a_scripts_own_tracker_gives_one_run_with_all_the_output(ranks, makers, is_opened):
    def work(rank):
        timeouts.COORDINATOR_QUIET = 5 if 1 in makers else 0.5
        with make_tracker(defer=True) as first:
            print("before")
            if is_opened and rank == 0:
                first.start_run(project="p")
            if 1 not in makers:
                until(lambda: stored(lambda run: "[rank 1] before" in run.console))
            dist.barrier()
            if rank in makers:
                with make_tracker(name="own") as tracker:
                    tracker.log_metrics({"loss": rank})
            dist.barrier()

    ranks(work)
    run = the_run()
    assert (run.name, run.project, run.status) == ("own", "p" if is_opened else None, "finished")
    assert run.metrics == {"loss": [(0, sum(makers) / len(makers))]}
    assert sorted(line for line in run.console.splitlines() if "before" in line) == [
        "[rank 1] before",
        "before",
    ]
    assert list(Path("runs").iterdir()) == [Path("runs", run.id)]


@slow
def test_children_that_get_their_group_later_have_one_run(ranks):
    port = free_port()

    def work(rank):
        make_tracker(defer=True)
        print("before")
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        with make_tracker() as tracker:
            tracker.log_metrics({"loss": rank})

    ranks(work, backend=None)
    assert the_run().metrics == {"loss": [(0, 0.5)]}
    assert sorted(the_run().console.splitlines()) == ["[rank 1] before", "before"]


@slow
def test_a_child_without_a_group_has_a_run_only_if_it_logs(ranks):
    def work(rank):
        assert multiprocessing.parent_process()
        tracker = make_tracker(defer=True, name=str(rank))
        print("a helper")
        if rank:
            tracker.log_text("note", "kept")

    ranks(work, backend=None)
    assert (the_run().name, the_run().texts) == ("1", {"note": "kept"})


@slow
def test_a_killed_pending_run_keeps_what_it_had(ranks):
    def work(rank):
        make_tracker(defer=True, rank=0)
        print("last words")
        until(lambda: stored(lambda run: run.console))
        os.kill(os.getpid(), signal.SIGKILL)

    assert ranks.start(work, 1, None).exit_codes() == [-signal.SIGKILL]
    assert (the_run().console, the_run().status) == ("last words\n", "failed")


@slow
def test_a_requeue_continues_a_run_that_was_killed_as_soon_as_another_rank_had_named_it(ranks):
    def work(rank, requeues):
        os.environ.update(SLURM_JOB_ID="7", SLURM_RESTART_COUNT=str(requeues))
        timeouts.COORDINATOR_RUN_NAME = 600
        with make_tracker(defer=True) as tracker:
            if rank == 1:
                tracker.start_run(project="p", name="trial")
                tracker.log_metrics({"loss": requeues}, requeues)
            if not requeues:
                until(lambda: stored(lambda run: run.project == "p" and "loss" in run.metrics))
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()

    assert ranks.start(lambda rank: work(rank, 0)).exit_codes() == [-signal.SIGKILL] * 2
    stored_summary = next(Path("runs").glob("*/run.json"))
    summary = json.loads(stored_summary.read_text())
    summary["launch"]["start"] = "an earlier one"  # Both groups are children of this process.
    stored_summary.write_text(json.dumps(summary))
    ranks(lambda rank: work(rank, 1))
    assert (the_run().name, the_run().project) == ("trial", "p")
    assert the_run().metrics["loss"] == [(0, 0), (1, 1)]


@slow
def test_a_kill_right_after_the_next_run_has_begun_does_not_fail_the_one_before(ranks):
    def work(rank):
        timeouts.COORDINATOR_FIRST_START_RUN = 600
        tracker = make_tracker(defer=True)
        for seed in (0, 1) if rank else ():
            tracker.start_run(name=f"seed {seed}")
            tracker.log_metrics({"loss": seed}, 0)
        until(lambda: stored(lambda run: run.name == "seed 1"))
        until(lambda: any('"finished"' in path.read_text() for path in Path("runs").glob("*/run.json")))
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    assert ranks.start(work).exit_codes() == [-signal.SIGKILL] * 2
    assert {run.name: run.status for run in list_runs()} == {"seed 0": "finished", "seed 1": "failed"}


@slow
def test_a_later_run_expects_the_next_id_while_the_one_before_is_still_pending(ranks, monkeypatch):
    monkeypatch.setenv("RANKTRACK_RUN_ID", "job")

    def work(rank):
        timeouts.COORDINATOR_RUN_NAME = 600
        with make_tracker(defer=True) as tracker:
            for seed in (0, 1) if rank else ():
                tracker.start_run(group=f"seed {seed}")
                until(lambda seed=seed: stored(lambda run: run.group == f"seed {seed}"))
                until(lambda seed=seed: tracker.run_id == ["job", "job-2"][seed])
            dist.barrier()

    ranks(work)
    assert {run.id: run.group for run in list_runs()} == {"job": "seed 0", "job-2": "seed 1"}


@slow
def test_a_stall_is_named_in_a_pending_run_and_stays_in_the_run(ranks):
    def work(rank):
        stalls.SHORTEST_STALL = 2
        with make_tracker(defer=True) as tracker:
            if rank == 1:
                until(lambda: stored(lambda run: any(found.ranks == (1,) for found in run.findings)))
            dist.barrier()
            tracker.start_run(name="named")

    ranks(work)
    assert the_run().name == "named"
    assert [(found.kind, found.ranks, found.resolved) for found in the_run().findings] == [
        ("stall", (1,), True)
    ]


@slow
def test_a_requeued_job_continues_the_run_that_two_trackers_shared(jobs):
    script = """
        from ranktrack import make_tracker

        make_tracker(defer=True).start_run(name="named")
        make_tracker().log_metrics({"loss": 1})
    """
    for count in (0, 1):
        jobs.python(script, env={"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": count})
    assert (the_run().name, the_run().metrics) == ("named", {"loss": [(0, 1), (1, 1)]})


@slow
def test_a_crash_is_recorded_and_a_restart_continues_the_run(jobs):
    script = jobs.script("""
        import os, sys, time
        from ranktrack import list_runs, make_tracker

        tracker = make_tracker(defer=True)
        assert "torch" not in sys.modules
        rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print("attempt", attempt)
        import torch

        if rank == 0:
            tracker.start_run(name="named")
            tracker.log_metrics({"loss": attempt})
            tracker.flush()
            open(f"logged-{attempt}", "w").close()
            time.sleep(200)
        while not os.path.exists(f"logged-{attempt}"):
            time.sleep(0.05)
        raise ValueError(f"a bad batch in attempt {attempt}")
    """)
    assert jobs.run(*torchrun(2, "--max-restarts", 1), script, check=False).returncode
    run = the_run()
    assert (run.name, run.status, run.metrics) == ("named", "failed", {"loss": [(0, 0), (1, 1)]})
    for attempt in (0, 1):
        assert f"[rank 1] attempt {attempt}" in run.console
        assert f"[rank 1] ValueError: a bad batch in attempt {attempt}" in run.console


def test_before_finish_can_still_log_and_its_error_ends_nothing(capfd):
    def release():
        tracker.log_metrics({"held": 1}, 0)
        raise ValueError("too late")

    with make_tracker(before_finish=release) as tracker:
        pass
    tracker.finish()

    run = read_run(tracker.run_dir)
    assert (run.status, run.metrics) == ("finished", {"held": [(0, 1)]})
    assert capfd.readouterr().err.count("before_finish raised ValueError('too late')") == 1


@slow
def test_each_run_keeps_what_a_following_rank_printed_in_it(ranks):
    def work(rank):
        timeouts.STORE_JOINING = 60
        timeouts.WORKER_WELCOME = 60
        with make_tracker(defer=True) as tracker:
            for number in range(3):
                if rank == 0:
                    tracker.start_run(name=str(number))
                dist.barrier()
                print(f"trial {number} on {rank}")
                dist.barrier()

    ranks(work)
    for name, run in by_name().items():
        printed = sorted(line for line in run.console.splitlines() if "trial" in line)
        assert printed == [f"[rank 1] trial {name} on 1", f"trial {name} on 0"]
