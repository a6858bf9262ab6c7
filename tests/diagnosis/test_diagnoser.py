"""The diagnoser on rank 0, fed by hand."""

import json
import textwrap
import time
from collections.abc import Iterator

from ranktrack._diagnosis import rules
from ranktrack._diagnosis.diagnoser import Diagnoser, RunStatus
from ranktrack._diagnosis.rules.base import JobState, Rule
from ranktrack._diagnosis.rules.values import ValueWatch
from ranktrack._diagnosis.rules.wording import rank_ranges
from ranktrack._model.entries import FindingEntry
from ranktrack._model.evidence import Heartbeat, Location
from ranktrack._model.records import Finding
from ranktrack._runtime.warnings import Warnings

LOCATION = Location("train.py:3 in main", "train.py:3 in main", "working")


def check(diagnoser, folder, now, final=False):
    run = RunStatus(2, folder, {0: "a", 1: "b"}, {0: now, 1: now}, finished=set(), has_failed=False)
    diagnoser.check(run, now, final=final)
    return [entry for entry in diagnoser.take_entries() if isinstance(entry, FindingEntry)]


def test_the_example_of_a_new_rule_is_printed_and_stored_once(tmp_path, capsys):
    example = textwrap.dedent(
        rules.__doc__.partition("`../diagnoser.py`:\n")[2].partition("\nIts findings")[0]
    )
    names = {
        "Rule": Rule,
        "JobState": JobState,
        "Finding": Finding,
        "Iterator": Iterator,
        "rank_ranges": rank_ranges,
    }
    exec(example, names)
    diagnoser = Diagnoser(ValueWatch([], [], str), Warnings())
    diagnoser._rules.append(names["SlowStepRule"]())
    now = time.monotonic()
    for rank, seconds in enumerate([1, 90]):
        diagnoser.add(rank, Heartbeat(location=LOCATION, idle=0, step_seconds=seconds), now)

    (entry,) = check(diagnoser, tmp_path, now)
    assert (entry.ranks, entry.alerts) == ((1,), True)
    assert check(diagnoser, tmp_path, now + 10) == []
    assert capsys.readouterr().err == "ranktrack: a step takes over a minute on rank 1\n"

    diagnoser.add(0, Heartbeat(location=LOCATION, idle=0, step_seconds=90), now + 20)
    (update,) = check(diagnoser, tmp_path, now + 20)
    assert (update.id, update.ranks) == (entry.id, (0, 1))


def test_a_heartbeat_keeps_its_stored_names(tmp_path):
    diagnoser = Diagnoser(ValueWatch([], [], str), Warnings())
    diagnoser.add(1, Heartbeat(location=LOCATION, idle=0), 0)
    check(diagnoser, tmp_path, time.monotonic(), final=True)
    _, state = json.loads((tmp_path / "ranks.json").read_text())["states"]
    assert (state["host"], state["pulse"]["kind"]) == ("b", "Pulse")
