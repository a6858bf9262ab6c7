"""When `abort_on` ends a job, and when it must not."""

import dataclasses
import math

import pytest
from msgspec.structs import replace

from ranktrack._diagnosis.aborts import AbortPolicy, request_for
from ranktrack._diagnosis.rules.base import FindingUpdate
from ranktrack._model.evidence import Beacon
from ranktrack._model.records import Finding
from tests.diagnosis.rules.states import LOADER, around, group, job, rank, silent


def update(kind, ranks=(1,), **fields):
    finding = Finding(kind=kind, ranks=ranks, text="the text", time=0, **fields)
    return FindingUpdate(finding, (kind, finding.key), None, alerts=False, began=0)


def idle(number, still, **rest):
    state, counts = rank(number, group(3), **{"idle": 400} | rest)
    state.heartbeat = replace(state.heartbeat, still=still)
    return state, counts


def ends(ranks, suspects=(1,), awake_since=0, **rest):
    stall = update("stall", suspects)
    return AbortPolicy({"stall": 300}).decide(job(ranks, **rest), stall, awake_since) is not None


@pytest.mark.parametrize(
    ("suspect", "is_ended"),
    [
        (idle(1, still=301), True),
        (idle(1, still=299), False),
        (silent(1, "stopped", silence=301), True),
        (silent(1, silence=301), True),
        (silent(1, "well", silence=301), False),
        (idle(1, still=0, ending="failed"), True),
    ],
)
def test_a_stall_counts_from_its_suspects_last_sign_of_work(suspect, is_ended):
    assert ends(around(3, suspect, idle=400)) == is_ended


def test_a_rank_at_other_work_does_not_excuse_the_suspect():
    assert ends(around(3, idle(1, still=400), idle(2, still=0), idle=400))
    assert not ends(around(3, idle(1, still=400), idle(2, still=0), idle=400), suspects=())


def test_a_job_that_trains_on_without_word_from_its_suspect_is_not_ended():
    assert not ends(around(3, silent(1, silence=400), idle=0.2))
    assert not ends([idle(0, still=0.2), silent(1, silence=400)])


def test_a_suspension_does_not_count():
    assert not ends(around(3, silent(1, "stopped", silence=900), idle=900), awake_since=990)


def test_a_job_that_is_over_is_not_ended():
    assert ends([idle(0, still=400), idle(1, still=400)], suspects=())
    assert not ends([idle(0, still=400), idle(1, still=400, has_left=True)], suspects=())
    assert not ends([idle(0, still=400), idle(1, still=0, ending="finished")], suspects=(), finished={1})


def second_of_end(finding, checks, is_serious=True, limits=None):
    """`checks` has, for each second, whether the training has gone on, or a logged key has stayed bad."""
    policy = AbortPolicy(limits or {finding.finding.kind: 5})
    policy.note(finding, 0, is_serious=is_serious)
    for now, check in enumerate(checks, 1):
        state = job([idle(0, still=0)], now=now)
        policy.note_steps(state, lambda key, check=check: check, has_stepped=bool(check))
        if policy.decide(state, None, -math.inf):
            return now
    return None


def test_bad_values_must_last_their_seconds_and_some_further_steps():
    assert second_of_end(update("nonfinite"), [True] * 20) == 6
    assert second_of_end(update("spike"), [False] * 10 + [True] * 10) == 13
    assert second_of_end(update("resource"), [False] * 20) == 6


def test_only_a_listed_kind_that_is_worth_an_alert_counts():
    assert second_of_end(update("spike"), [True] * 20, is_serious=False) is None
    assert second_of_end(update("spike"), [True] * 20, limits={"nonfinite": 0}) is None


def test_a_resolved_finding_counts_no_more():
    policy = AbortPolicy({"mismatch": 5})
    policy.note(update("mismatch"), 0, is_serious=True)
    policy.note(update("mismatch", resolved=True), 1, is_serious=False)
    assert policy.decide(job([]), None, 0) is None


@pytest.mark.parametrize(
    ("key", "checks", "second"),
    [
        ("train/loss", [True] * 20, 6),
        ("train/loss", [True, None, None] * 7, 7),
        ("train/loss", [True, True, False] * 7, None),
        ("train/loss", [None] * 20, None),
        ("val/loss", [True] * 20, None),
        ("precision", [True] * 20, None),
        ("grad_norm", [True] * 20, None),
    ],
)
def test_a_logged_nan_counts_only_if_it_stays_in_a_training_loss(key, checks, second):
    assert second_of_end(update("nonfinite", key=key), checks) == second


def test_the_request_blames_only_suspects_and_lists_only_ranks_that_cannot_hear_it():
    beacons = {number: Beacon(("node", 100 + number), None, 0, 0) for number in range(3)}
    state = job(around(3, silent(1, "stopped")))
    stall = update("stall", where=LOADER).finding
    request = request_for(stall, 300, state, beacons)
    assert request.frozen == [beacons[1]]
    assert (request.cause.suspects, request.cause.where, request.cause.restart_helps) == ((1,), LOADER, True)
    cause = request_for(dataclasses.replace(stall, kind="divergence", ranks=()), 10, state, beacons).cause
    assert (cause.reason, cause.suspects, cause.restart_helps) == ("aborted", (), False)
