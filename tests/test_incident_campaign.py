"""The incident campaign's own rules: a mistake in them would flatter the diagnosis."""

import contextlib
import subprocess
import sys

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from benchmarks.incidents import benign, faulty, healthy, scoring, silent, unanswerable
from benchmarks.incidents.endings import draws
from benchmarks.incidents.outcome import Event, Outcome, Step, Version, append_line
from benchmarks.incidents.plans import Fault, Plan
from benchmarks.incidents.report import misses, report
from benchmarks.incidents.server import Server
from tests.support.jobs import ROOT, until

HEALTHY = Plan(backend="nccl", layout="ddp", ranks=4, compute_seconds=0.1)
HANG = Fault(kind="stall", way="sleep", ranks=(2,), place="augment")
BEGAN = 100


def version(at=112, **changes):
    right = Version(
        id="a", what="stall", ranks=(2,), where="data.py:7 in augment", found=at, time=at, seen=at
    )
    return replace(right, **changes)


def outcome(*versions, fault=HANG, family="faulty", pauses=(), **changes):
    plan = replace(HEALTHY, fault=fault, family=family if fault else "healthy", **changes)
    events = [Event("fault", rank, BEGAN) for rank in (fault.ranks if fault else ())]
    return Outcome(plan=plan, events=[*pauses, *events], versions=list(versions))


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_hundred_seeds_have_every_scenario_layout_and_tool(backend):
    for family in (faulty, healthy):
        plans = [family.draw(backend, seed) for seed in range(100)]
        assert plans == [family.draw(backend, seed) for seed in range(100)]
        assert {plan.ranks for plan in plans} >= {3, 4, 6, 8}
        assert {plan.layout for plan in plans} >= {"ddp", "fsdp", "pipeline", "mesh", "ring"}
        assert {plan.tool for plan in plans} == {"make_tracker", "tensorboard", "wandb"}
        assert {plan.scenario for plan in plans} == {each.__name__ for each in family._SCENARIOS[backend]}


def test_each_fault_without_an_answer_has_a_reason():
    plans = [unanswerable.draw(backend, seed) for backend in ("gloo", "nccl") for seed in range(10)]
    assert {plan.scenario for plan in plans} == unanswerable.REASONS.keys()
    assert all(unanswerable.REASONS.values())


@pytest.mark.parametrize(
    ("changes", "misses"),
    [
        ({}, []),
        ({"where": "data.py:7 in Shard.augment"}, []),
        ({"where": "data.py:9 in read_shard", "text": "data.py:7 in augment"}, ["NOT THE PLACE"]),
        ({"where": "augment"}, ["NOT THE PLACE"]),
        ({"text": "rank 2 is stuck on its GPU"}, ["NOT THE PLACE"]),
        ({"ranks": ()}, ["NOT FOUND"]),
        ({"what": "straggler"}, ["NOT FOUND"]),
        ({"ranks": (1, 2)}, ["INNOCENT RANK", "NOT FOUND"]),
        ({"ranks": (1,), "resolved": True}, ["INNOCENT RANK", "NOT FOUND"]),
        ({"at": 116}, ["LATE"]),
    ],
)
def test_only_the_faulty_rank_and_its_function_are_right(changes, misses):
    assert scoring.misses(outcome(version(**changes))) == misses


def test_a_hung_gpu_must_be_called_one():
    fault = Fault(kind="stall", way="gpu", ranks=(2,))
    assert scoring.misses(outcome(version(), fault=fault)) == ["NOT THE PLACE"]
    assert scoring.misses(outcome(version(text="rank 2 is stuck on its GPU"), fault=fault)) == []


def test_a_workers_function_may_be_in_the_text():
    found = version(where="trainer.py:3 in train_epoch", text="its worker is in data.py:7 in augment")
    assert scoring.misses(outcome(found, workers=1)) == []


def test_two_faulty_ranks_must_both_be_named():
    fault = replace(HANG, ranks=(1, 2))
    assert scoring.misses(outcome(version(), fault=fault)) == ["NOT FOUND"]
    assert (
        scoring.seconds_until_right(outcome(version(), version(114, id="b", ranks=(1,)), fault=fault)) == 14
    )


def test_a_wrong_name_counts_though_it_is_corrected():
    corrected = outcome(version(111, ranks=(0,)), version(113))
    assert scoring.misses(corrected) == ["INNOCENT RANK"]
    assert scoring.seconds_until_right(corrected) == 13


def test_the_finding_of_a_hang_must_last():
    assert scoring.misses(outcome(version(), version(120, resolved=True))) == ["NOT KEPT"]


def test_a_rank_may_be_named_only_for_the_stall_that_its_own_pause_caused():
    pauses = [Event("pause", 0, 70, 85)]
    during = [version(82, id="p", ranks=(0,)), version(95, id="p", ranks=(0,), found=82, resolved=True)]
    assert scoring.misses(outcome(*during, version(), pauses=pauses)) == []
    for wrong in (
        version(82, ranks=(1,)),
        version(82, ranks=(0,), what="straggler"),
        version(ranks=(0,), found=82),
    ):
        assert scoring.accusations(outcome(wrong, pauses=pauses)) == [wrong]


@pytest.mark.parametrize(
    ("versions", "is_alarm"),
    [
        ([version(), version(120, resolved=True)], False),
        ([version(ranks=())], False),
        ([version()], True),
        ([version(ranks=(), alerts=True), version(120, resolved=True)], True),
    ],
)
def test_a_healthy_job_may_have_no_alert_and_no_lasting_suspect(versions, is_alarm):
    assert scoring.is_false_alarm(outcome(*versions, fault=None)) == is_alarm


def test_the_training_campaign_has_every_scenario_in_small_scripts_with_one_logging_rank():
    for family, count in ((silent, 100), (benign, 50)):
        plans = [family.draw("gloo", seed) for seed in range(count)]
        assert {plan.scenario for plan in plans} == {each.__name__ for each in family._SCENARIOS}
        assert {plan.layout for plan in plans} >= {"ddp", "fsdp", "pipeline"}
        for plan in plans:
            assert plan.is_launched
            assert plan.loggers == "chief"
            assert plan.log_every > 1
            assert 2 <= plan.ranks <= 6


@pytest.mark.parametrize(
    ("changes", "misses"),
    [
        ({}, []),
        ({"resolved": True}, []),
        ({"text": "at optimizer step 50, and not optimizer step 51"}, ["NOT THE STEP"]),
        ({"text": "at step 51"}, ["NOT THE STEP"]),
        ({"ranks": ()}, ["NOT FOUND"]),
        ({"what": "divergence"}, ["NOT FOUND"]),
        ({"ranks": (2, 3)}, ["INNOCENT RANK", "NOT FOUND"]),
        ({"at": 99, "alerts": True}, ["FALSE ALARM", "NOT FOUND"]),
    ],
)
def test_a_spike_needs_its_rank_and_its_optimizer_step(changes, misses):
    fault = Fault(kind="spike", way="noisy_batch", ranks=(2,), step=50, leeway=0)
    found = version(**{"what": "spike", "text": "at optimizer step 51", **changes})
    assert scoring.misses(outcome(found, fault=fault, family="silent")) == misses


@pytest.mark.parametrize(
    ("versions", "misses"),
    [
        ([version(what="slowdown", ranks=())], []),
        ([], ["NOT FOUND"]),
        ([version(what="slowdown", ranks=(), where="data.py:9 in collate")], ["NOT THE PLACE"]),
        ([version(what="slowdown", ranks=()), version(id="b", what="straggler")], ["INNOCENT RANK"]),
    ],
)
def test_no_rank_is_to_blame_for_a_fault_of_the_whole_job(versions, misses):
    fault = Fault(kind="slowdown", way="sleep", ranks=(0, 1, 2, 3), place="augment")
    assert scoring.misses(outcome(*versions, fault=fault, family="silent")) == misses


@pytest.mark.parametrize(
    ("ranks", "named", "misses"),
    [(2, (), []), (2, (1,), []), (2, (0,), ["INNOCENT RANK", "NOT FOUND"]), (3, (), ["NOT FOUND"])],
)
def test_a_drifted_replica_must_be_named_only_if_it_is_outvoted(ranks, named, misses):
    fault = Fault(kind="mismatch", way="nudge", ranks=(1,))
    found = version(what="mismatch", ranks=named)
    assert scoring.misses(outcome(found, fault=fault, family="silent", ranks=ranks)) == misses


@pytest.mark.parametrize(("ranks", "misses"), [(2, []), (4, ["NOT FOUND"])])
def test_a_bad_loss_in_a_pipeline_must_be_traced_only_if_another_rank_has_a_loss(ranks, misses):
    fault = Fault(kind="nonfinite", way="nan", ranks=(ranks - 1,), place="read_shard")
    found = version(what="nonfinite", ranks=())
    job = outcome(found, fault=fault, family="silent", ranks=ranks, stage_costs=(1.0, 1.0))
    assert scoring.misses(job) == misses


def test_a_nan_may_have_further_findings_about_its_own_rank_only():
    fault = Fault(kind="nonfinite", way="nan", ranks=(2,))
    found = version(what="nonfinite")
    further = [version(id="b", what="nonfinite", ranks=()), version(id="c", what="spike")]
    assert scoring.misses(outcome(found, *further, fault=fault)) == []
    wrong = version(id="c", what="spike", ranks=(0,))
    assert scoring.misses(outcome(found, wrong, fault=fault)) == ["INNOCENT RANK"]


def test_the_training_campaign_allows_five_misses_in_a_hundred_over_both_backends():
    missed = outcome(family="silent")
    right = outcome(version(), family="silent", backend="gloo")
    assert report([right] * 95 + [missed] * 5)[1]
    assert not report([right] * 94 + [missed] * 6)[1]
    alarm = Outcome(plan=replace(HEALTHY, family="benign"), versions=[version(ranks=(), alerts=True)])
    assert not report([right, alarm])[1]


def test_any_missed_target_fails_the_campaign():
    good = [outcome(version()), outcome(fault=None), outcome(family="unanswerable")]
    assert report(good)[1]
    for bad in (
        outcome(),
        outcome(version(116)),
        outcome(version(ranks=(), alerts=True), fault=None),
        outcome(version(ranks=(1,)), family="unanswerable"),
        Outcome(plan=HEALTHY, error="?"),
    ):
        assert not report([*good, bad])[1]


def test_stored_outcomes_are_reported_by_backend_with_fresh_seeds_apart(tmp_path):
    results = tmp_path / "results.jsonl"
    for changes in ({}, {"seed": 1000}, {"backend": "gloo"}):
        append_line(results, outcome(version(), **changes))
    command = [sys.executable, "-m", "benchmarks.incidents", "--report", results]
    printed = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=120
    ).stdout
    assert [line for line in printed.splitlines() if line.startswith("##")] == [
        "## ranktrack on gloo, seeds for tuning",
        "## ranktrack on nccl, fresh seeds",
        "## ranktrack on nccl, seeds for tuning",
    ]


def test_every_plan_about_an_ending_reaches_its_job_unchanged():
    plans = [draws.DRAWS[letter](seed) for letter, count in draws.COUNTS.items() for seed in range(count)]
    assert msgspec.json.decode(msgspec.json.encode(plans), type=list[Plan]) == plans
    deaths = [plan for plan in plans if plan.family == "death"]
    assert {plan.launcher for plan in deaths} == {"torchrun", "spawn", "mpirun", "srun"}
    assert {plan.second_node for plan in deaths} == {None, "sharing", "apart"}
    assert {plan.fault.ranks for plan in deaths} == {(0,), (1,), (2,), (3,)}


def cause(at=102, **changes):
    return version(at, **{"id": "cause", "what": "native_crash", **changes})


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ([cause(101, what="lost", ranks=()), cause()], []),
        ([cause(116)], ["LATE"]),
        ([cause(where=None)], ["NOT THE PLACE"]),
        ([cause(what="lost")], ["WRONG CAUSE"]),
        ([cause(), cause(103, ranks=())], ["WRONG CAUSE"]),
        ([cause(101, ranks=(0,)), cause()], ["INNOCENT RANK"]),
        ([cause(), version(ranks=(0,))], ["INNOCENT RANK"]),
    ],
)
def test_a_death_needs_its_rank_and_reason_in_time_and_for_good(versions, expected):
    fault = replace(HANG, kind="death", way="segfault")
    assert misses(outcome(*versions, fault=fault, family="death")) == expected


@pytest.mark.parametrize(
    ("versions", "posted", "expected"),
    [
        ([{}], 270, []),
        ([{}], 271, ["NOT WARNED"]),
        ([{"at": 271}], 200, ["NOT WARNED"]),
        ([{"ranks": ()}], 200, ["NOT WARNED"]),
        ([{}, {"at": 250, "resolved": True}], 200, ["NOT WARNED"]),
    ],
)
def test_a_leak_needs_an_alert_that_names_its_rank_and_stands_30_s_before(versions, posted, expected):
    warnings = [version(**{"what": "resource", "text": "host memory", **changes}) for changes in versions]
    fault = replace(HANG, kind="resource", way="memory")
    job = outcome(*warnings, cause(301, what="host_memory"), fault=fault, family="leak")
    job = replace(job, posts=[(posted, "host memory")], steps=[Step(0, 2, 0, 1.0, 299, 300)])
    assert misses(job) == expected


def test_a_marathon_is_held_to_its_own_record():
    # Step 1 is made twice, and so the fault loses the time from 10 s until 40 s.
    steps = [Step(0, 0, 0, 1.0, 0, 10), Step(0, 0, 1, 2.0, 10, 20), Step(1, 0, 1, 3.0, 40, 50)]

    def judged(points=((0, 1.0), (1, 3.0)), training=20, restarts=20):
        lost = {"abandoned": 10, "restarts": restarts}
        shown = {
            "duration": 50,
            "attempts": [{"cause": {"rank": 2, "reason": "aborted"}}, {"cause": None}],
            "goodput": {"seconds": {"training": training, **lost}, "lost": [{"attempt": 1, "seconds": lost}]},
        }
        return misses(
            replace(outcome(family="marathon", steps=2), steps=steps, runs=1, points=points, shown=shown)
        )

    assert judged() == []
    assert judged(points=[(0, 1.0), (1, 2.0)]) == ["WRONG POINTS"]
    assert judged(points=[(1, 3.0)]) == ["WRONG POINTS"]
    assert judged(restarts=22) == ["TIME DOES NOT ADD UP"]
    assert judged(training=30, restarts=10) == ["WRONG TRAINING TIME", "WRONG LOST TIME"]


def test_a_healthy_job_that_is_ended_fails_the_campaign():
    job = Outcome(plan=draws.armed(1), exit_codes=[0, 0])
    assert report([job])[1]
    assert not report([replace(job, exit_codes=[0, 75])])[1]


@pytest.mark.slow
def test_a_launched_job_runs_to_its_end_and_a_stopped_rank_does_not_outlive_the_server(tmp_path):
    small = replace(HEALTHY, backend="gloo", ranks=2, compute_seconds=0.02)
    stop = Fault(kind="stall", way="sigstop", ranks=(1,), place="augment", step=3)
    with contextlib.closing(Server()) as server:
        server.start_job(replace(small, tool="tensorboard", loggers="chief", steps=3), tmp_path / "healthy")
        until(lambda: server.outcome_in(tmp_path / "healthy"), timeout=300)
        assert server.outcome_in(tmp_path / "healthy").error is None

        server.start_job(replace(small, family="faulty", fault=stop), tmp_path / "stopped")
        until(lambda: psutil.STATUS_STOPPED in _states_of_processes_in(tmp_path))
    until(lambda: not _states_of_processes_in(tmp_path))


def _states_of_processes_in(folder):
    found = [process.info for process in psutil.process_iter(["cwd", "status"])]
    return [each["status"] for each in found if (each["cwd"] or "").startswith(f"{folder}/")]
