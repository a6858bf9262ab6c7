"""Where a run's wall time went. In these runs a step takes one second."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktrack._journal.read import wall_time
from ranktrack._journal.read.wall_time import PARTS, Claim, divide
from ranktrack._model.entries import RewindEntry
from tests.cli.histories import History, cause
from tests.cli.incidents import finding

WEEK = 7 * 86400


def trained(began, first, last, every=1, has_optimizer=False):
    """The step `first` begins at the time `began`."""
    ends = {step: began + 1 + step - first for step in range(first, last + 1)}
    points = [(step, time) for step, time in ends.items() if step % every == 0]
    return {"points": points, "stepping": list(ends.values()) if has_optimizer else None}


def goodput(cli, run="a"):
    shown = json.loads(cli("show", run, "--json").stdout)
    assert sum(shown["goodput"]["seconds"].values()) == pytest.approx(shown["duration"], abs=1e-6)
    assert sum(shown["wall_time"].values()) == pytest.approx(shown["duration"], abs=1e-6)
    return shown["goodput"]


def nonzero(seconds):
    return {part: round(value) for part, value in seconds.items() if round(value)}


@pytest.mark.parametrize(
    ("every", "rewinds", "has_optimizer"),
    [(1, True, True), (1, False, False), (20, False, True), (20, True, True), (50, False, True)],
)
def test_each_loss_is_charged_to_the_ending_before_it(cli, every, rewinds, has_optimizer):
    hang = finding(began=240, found=250, time=250)
    abort = cause(260, text="aborted by abort_on", reason="aborted")
    history = History().attempt(0, 260, hang, abort, **trained(10, 1, 230, every, has_optimizer))
    entries = [RewindEntry(200, 300)] * rewinds
    history.attempt(
        290, 485, *entries, cause(480), pending=20, **trained(305, 201, 375, every, has_optimizer)
    )
    entries = [RewindEntry(300, 500)] * rewinds
    history.attempt(500, 705, *entries, **trained(505, 301, 500, every, has_optimizer))
    found = goodput(cli)
    assert [(each["attempt"], each["reason"], nonzero(each["seconds"])) for each in found["lost"]] == [
        (1, "aborted", {"abandoned": 30, "stalls": 20, "restarts": 30, "startup": 15}),
        (
            2,
            "exception",
            {"abandoned": 75 + (not has_optimizer), "restarts": 20 - (not has_optimizer), "startup": 5},
        ),
    ]
    assert found["share"] == pytest.approx(500 / 705)
    output = " ".join(cli("show", "a").stdout.split())
    assert "70.9% of 11m45s was training" in output
    assert "aborted, once: 1m35s (start-up 15s, abandoned steps 30s, stalls 20s, restarting 30s)" in output


def test_a_later_rewind_is_charged_with_the_earlier_work_that_it_abandons(cli, monkeypatch):
    monkeypatch.setattr(wall_time, "_MOST_POINTS", 10)  # The pages give the same result as the points.
    history = History().attempt(0, 2000, cause(2000), **trained(0, 1, 2000))
    history.attempt(2000, 3000, cause(3000), **trained(2000, 2001, 3000))
    history.attempt(3000, 3100, RewindEntry(1500, 3000), **trained(3000, 1501, 1600))
    assert [nonzero(each["seconds"]) for each in goodput(cli)["lost"]] == [{}, {"abandoned": 1500}]


@pytest.mark.parametrize("entries", [[], [cause(110, 0, "KeyboardInterrupt", status="killed")]])
def test_a_week_after_no_failure_is_no_loss_and_rare_logging_is_no_start_up(cli, entries):
    history = History().attempt(0, 110, *entries, **trained(10, 1, 100, every=50))
    history.attempt(WEEK, WEEK + 110, **trained(WEEK + 10, 101, 200, every=50))
    found = goodput(cli)
    assert nonzero(found["seconds"]) == {"paused": WEEK - 110, "startup": 20, "training": 200}
    assert (found["lost"], found["share"]) == ([], pytest.approx(200 / 220))


def test_an_attempt_without_a_step_is_all_start_up(cli):
    history = History().attempt(0, 30, cause(30))
    assert goodput(cli)["share"] is None
    assert "was training" not in cli("show", "a").stdout
    history.attempt(40, 145, **trained(45, 1, 100))
    assert nonzero(goodput(cli)["seconds"]) == {"startup": 35, "restarts": 10, "training": 100}


def test_the_time_of_older_formats_adds_up(cli):
    journals = sorted((Path(__file__).parents[2] / "data").rglob("journal.jsonl"))
    assert len(journals) > 3
    for journal in journals:
        assert min(goodput(cli, journal.parent)["seconds"].values()) >= 0


claims = st.builds(Claim, st.sampled_from(PARTS[:-1]), st.integers(-5, 45), st.integers(-5, 45), st.none())


@given(st.integers(0, 40), st.lists(claims, max_size=12))
def test_each_second_counts_once_whatever_the_clocks_say(end, claims):
    expected = dict.fromkeys(PARTS, 0)
    for second in range(end):
        parts = [claim.part for claim in claims if claim.began <= second < claim.ended]
        expected[min([*parts, "training"], key=PARTS.index)] += 1
    assert divide(claims, 0, end).seconds == expected
