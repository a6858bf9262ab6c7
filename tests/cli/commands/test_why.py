import dataclasses
import json
import math
import os
import re
import time
from pathlib import Path

import msgspec
import pytest
from rich.text import Text

from ranktrack import Finding, make_tracker, read_run
from ranktrack._diagnosis.findings import ERROR_AFTER_FINISH, behind_ending, likeliest_first
from ranktrack._journal import diagnosis_files
from ranktrack._journal.diagnosis_files import RankSnapshot
from ranktrack._journal.layout import RANKS, STALLS
from ranktrack._model.evidence import Fingerprint, Heartbeat, Inspection, Location
from ranktrack._model.resources import Gauge, Rise, Usage
from tests.cli.commands.test_show import HOSTILE, SPELT
from tests.cli.histories import ECC, SEGFAULT, History, cause
from tests.cli.incidents import READING, STALL, TIMEOUT, WAITING, build, finding, stalled, state
from tests.cli.runs import record, row
from tests.diagnosis.rules.training.steps import message
from tests.diagnosis.rules.training.stored import Training
from tests.support.jobs import until


def assert_one_screen(output):
    assert len(output.splitlines()) < 40
    assert max(Text(line).cell_len for line in output.splitlines()) <= 80


def without_ages(output):
    return re.sub(r"  \(seen [\w ]+\)", "", output)


def test_causes_come_before_effects_and_what_is_over_comes_last():
    ordered = [
        finding("mismatch", ago=5, step=None),
        finding("outlier", ago=50),
        finding("nonfinite", ago=40),
        finding("mismatch", ago=35),
        finding("stall", ago=38),
        finding("straggler", ago=90),
        finding("nonfinite", ago=200),
        finding("stall", ago=60, resolved=True),
        finding("stall", ago=300, resolved=True),
    ]
    assert likeliest_first(ordered[::-1], time.time() - 100) == ordered


def test_only_a_current_finding_that_can_end_a_job_is_blamed_for_its_ending():
    began = time.time() - 100
    nan = finding("nonfinite")
    stall = finding()
    nameless = finding(ranks=())
    harmless = [finding("straggler"), finding(resolved=True), finding(ago=200), finding("nonfinite", ())]
    assert behind_ending(harmless, began) is None
    assert behind_ending([*harmless, nameless], began) is nameless
    assert behind_ending([nameless, nan], began) is nan
    assert behind_ending([nan, stall], began) is stall


def test_a_live_stall_shows_the_suspect_first_and_folds_those_that_wait(cli):
    folder = build("a", [finding(text=STALL, where=READING[0])], stalled(64))
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
    output = cli("why", "a").stdout
    assert re.match(r"a  stalled \d+", output)
    assert "stall: rank 37, step 4812, data.py:41 in read_shard\n  no step for 12 s" in output
    assert re.search(r"WHERE THE RANKS ARE  \w+ ago\n", output)
    assert len(re.findall(r"  \(seen \w+ ago\)\n", output)) == 2
    assert (
        without_ages(output)
        .removesuffix("`ranktrack report a` draws this on one page\n")
        .endswith(
            "\n  ".join(["rank 37 (node4): working, step 4812, idle 12s, stall suspect", *READING])
            + "\nranks 0-36, 38-63 (8 hosts): waiting in all_reduce #9120, step 4812, idle 12s\n"
            "  graph.py:1072 in _engine_run_backward\n  train.py:88 in step\n  train.py:9 in main\n"
        )
    )
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))} == before


@pytest.mark.parametrize("world_size", [64, pytest.param(16_384, marks=pytest.mark.slow)])
def test_the_worst_run_takes_one_screen_and_keeps_the_suspects_stack(cli, world_size):
    states = [state(rank, (f"layer.py:{rank % 500} in f", *READING[1:] * 9)) for rank in range(world_size)]
    states[37] = state(37, READING * 9)
    findings = [
        *(finding("nonfinite", (5,), ago=90, key=f"key{n}", text="word " * 90) for n in range(50)),
        *(finding(ranks=(0,), ago=99 + n, resolved=True, where="train.py:3 in save") for n in range(200)),
        *(finding("straggler", (n,)) for n in range(30)),
        finding(text=STALL),
    ]
    build("a", findings, states, "failed", tags=["tag"] * 50, name="name" * 50)
    output = cli("why", "a").stdout
    assert_one_screen(output)
    assert "\n  ".join(["suspect", *READING]) in without_ages(output)
    assert "200 pauses, all over: the longest took 12 s, on rank 0 in train.py:3 in save" in output
    assert "nonfinite: rank 5, step 4812, key0 and 49 more keys" in output
    assert "stall: rank 37" in output
    assert "more elsewhere" in output
    assert_one_screen(cli("ranks", "a").stdout)


def test_a_timeout_leads_with_the_rank_that_was_waited_for(cli):
    build("a", [finding(text=STALL, where=READING[0])], stalled(64), "failed")
    for command in ("why", "show"):
        output = " ".join(cli(command, "a").stdout.split())
        assert "timed out in a collective, because of rank 37 (node4), in data.py:41 in read_shard." in output
        assert "Rank 0 failed in waiting for rank 37." in output
        shown = json.loads(cli(command, "a", "--json").stdout)
        assert (shown["suspect"]["ranks"], shown["stalled_for"]) == ([37], None)
        assert [shown["cause"][name] for name in ("rank", "host", "text_rank", "text")] == [
            37,
            "node4",
            0,
            TIMEOUT,
        ]


def test_a_kill_blames_no_rank_but_tells_of_the_stall_before_it(cli):
    build("a", [finding(text=STALL, where=READING[0])], stalled(64), "killed")
    output = cli("why", "a").stdout
    assert output.splitlines()[3] == "The job was ended by a signal."
    assert "Found before that: stall, on rank 37 (node4), data.py:41 in read_shard." in output
    assert json.loads(cli("why", "a", "--json").stdout)["cause"]["rank"] is None


def test_a_crash_is_told_without_its_consequences_and_without_an_older_stack(cli):
    crash = cause(50, 2, f"{SEGFAULT}free(): invalid pointer\n", where="model.py:3 in forward")
    echo = finding(ranks=(2,), began=50, found=60, time=60)
    unrelated = finding("outlier", (0,), began=5, found=6, time=6)
    folder = History().attempt(0, 61, unrelated, crash, echo, cause(61, 0, TIMEOUT)).folder
    states = [state(rank, READING if rank == 2 else WAITING, host="aabb"[rank]) for rank in range(4)]
    (folder / RANKS).write_bytes(msgspec.json.encode(RankSnapshot(48, 4, states)))
    output = cli("why", "a").stdout
    assert " ".join(output.split("\n\n")[1].split()).startswith(
        "Rank 2 (b) failed first: it crashed in native code, in model.py:3 in forward. SIGSEGV "
        "free(): invalid pointer Whether a restart can help is not known."
    )
    assert "stall" not in output and READING[0] not in output
    assert "model.py:3 in forward  (where it ended)" in output
    assert f"{WAITING[0]}  (seen 13s before the end)" in output
    shown = json.loads(cli("why", "a", "--json").stdout)
    assert (shown["cause"]["reason"], shown["suspect"], len(shown["findings"])) == ("native_crash", None, 2)


def test_the_last_earlier_attempts_get_a_line_each_also_once_the_run_has_finished(cli):
    history = History()
    for number in range(30):
        history.attempt(number, number + 0.5, cause(number + 0.5, where="train.py:7 in step"))
    history.attempt(30, 31, has_end=False).attempt(40, 41, cause(41, 3, ECC), hosts="aacc").attempt(50, 51)
    output = cli("why", "a").stdout
    assert_one_screen(output)
    title, _, error, lost, ecc, _ = output.split("\n\n")[-1].splitlines()
    assert title == "EARLIER ATTEMPTS  the last 4 of 32; --json has all"
    assert error == "  30: exception, rank 1 (a), train.py:7 in step: ValueError: bad batch"
    assert lost.startswith("  31: lost: vanished") and ecc.startswith("  32: cuda_error, rank 3 (c): ")
    shown = json.loads(cli("why", "a", "--json").stdout)
    assert [each["status"] for each in shown["attempts"]] == ["failed"] * 32 + ["finished"]
    assert shown["cause"] is None


def test_a_lack_of_memory_says_who_held_it_and_still_takes_one_screen(cli):
    history = History()
    for number in range(9):
        history.attempt(number, number + 0.5, cause(number + 0.5))
    found = [finding("nonfinite", (n,), text="word " * 200, began=20, found=20, time=20) for n in range(9)]
    kill = cause(50, 2, f"killed for lack of memory {'word ' * 99}\n.", where="long " * 50)
    history.attempt(10, 50, *found, kill, hosts="a" * 16)
    states = [state(rank, (f"layer.py:{rank} in f", *READING * 9), host="a") for rank in range(16)]
    for each in states:
        own = (9 if each.rank == 5 else 1) << 30
        gauge = Gauge("host_memory", 31 << 30, 32 << 30, own, Rise(8 << 30, 600), Rise(own, 600))
        each.usage = Usage(time=48, gauges=(gauge,))
    (history.folder / RANKS).write_bytes(msgspec.json.encode(RankSnapshot(48, 16, states)))
    output = cli("why", "a").stdout
    assert_one_screen(output)
    assert "host memory: 31 GiB of 32 GiB in use" in output and "rank 5 held 9.0 GiB" in output
    assert "A restart can help." in output


def test_a_lost_job_says_that_nothing_is_known(cli):
    History().attempt(0, 5, has_end=False)
    assert "The job was lost, and nothing is known of why." in cli("why", "a").stdout


def test_a_job_of_one_rank_has_no_word_on_ranks_in_a_title(cli):
    build("a", [finding("spike", ())], [state(0)])
    assert "\nspike\n" in cli("why", "a").stdout


def test_its_json_has_the_fields_of_a_finding_with_the_cause_first(cli):
    folder = build("a", [finding(ago=50), finding("mismatch", (3,), key="weights")], stalled(4))
    found = json.loads(cli("why", "a", "--json").stdout)["findings"]
    assert list(found[0]) == [field.name for field in dataclasses.fields(Finding)]
    assert [Finding(**f | {"ranks": tuple(f["ranks"])}) for f in found] == read_run(folder).findings[::-1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"status": "finished"}, "Nothing is wrong, as far as it was watched"),
        ({}, "Nothing is wrong, as far as it was watched"),
        ({"findings": [finding("spike", resolved=True)], "began": 80_000}, "harmed the model: spike."),
        ({"findings": [finding("nonfinite", resolved=True)], "began": 80_000}, "the model: nonfinite."),
        ({"status": "killed"}, "was ended by a signal"),
        ({"findings": [finding(resolved=True)], "began": 80_000}, "Nothing is wrong now: all that was found"),
        ({"findings": [finding("nonfinite", ago=90_000)]}, "Nothing is wrong in the last attempt"),
        ({"status": "failed"}, "timed out in a collective"),
        ({"age": 100}, "rank 0 has stopped reporting"),
        ({"states": None}, "has not been diagnosed: it has diagnose=False"),
        ({"began": 10, "age": 20}, "has not been diagnosed"),
    ],
)
def test_it_calls_a_run_healthy_only_if_it_knows_that(cli, settings, words):
    build("a", **{"states": [state(0)]} | settings)
    output = " ".join(cli("why", "a").stdout.split())
    assert words in output
    assert ("Nothing is wrong" in output) == ("Nothing is wrong" in words)
    assert ("suspect" in output) == (settings.get("status") in ("failed", "killed"))


def watched(cli):
    return {each["name"]: each["state"] for each in json.loads(cli("why", "a", "--json").stdout)["watched"]}


def test_replicas_that_never_agreed_were_watched(cli):
    build("a", [finding("mismatch", (), key="replicas")], stalled(2))
    assert watched(cli)["replicas"] == "troubled"


def test_it_says_what_it_watched_and_what_it_could_not(cli):
    job = Training(build("a", status="finished", world_size=3), 3)
    for rank in range(3):
        job.add(rank, message(range(1, 1201), has_loss=rank > 0, has_gradient=0))
        for step in range(4):
            job.add(rank, Fingerprint("w", (0, step, 0), "", b"", bytes([step]), replicas=3))
    job.add(0, Fingerprint("alone", (0, 0, 0), "1", b"1", b"", (), 0))
    job.end()
    assert cli("why", "a").stdout.splitlines()[3:-1] == [
        "Nothing is wrong, as far as it was watched.",
        "",
        "WATCHED, WITH NO FINDING",
        "  loss: on 2 of 3 ranks, over 1,200 optimizer steps",
        "  replicas: DDP's last seen equal at optimizer step 3",
        "  pace: the last step took 0.1 s",
        "NOT WATCHED",
        "  gradient: no parameter's own gradient was seen",
        "  logged values: no metric was logged",
    ]
    assert [watched(cli)[name] for name in ("loss", "gradient")] == ["healthy", "unwatched"]


def test_a_loss_that_was_nan_is_never_called_healthy_even_without_a_finding(cli):
    job = Training(build("a", status="finished"), 1)
    job.train([[1], [math.nan], [1]])
    job.end()  # Its findings do not reach the journal.
    assert "a loss was NaN or infinite" in cli("why", "a").stdout
    assert (watched(cli)["loss"], watched(cli)["pace"]) == ("troubled", "healthy")


@pytest.mark.parametrize("command", ["why", "show"])
def test_each_spike_a_divergence_and_a_slowdown_have_their_titles(cli, command):
    found = [finding("spike", (1,), key="loss", step=step, resolved=True) for step in (5, 9)]
    found += [finding("divergence", (), key="loss"), finding("slowdown", (), where="data.py:3 in load")]
    build("a", found, [state(0), state(1)], "finished")
    output = cli(command, "a").stdout
    assert "divergence: no single rank, step 4812, loss\n" in output
    assert "slowdown: the whole job, data.py:3 in load\n" in output
    assert all(f"spike (resolved): rank 1, step {step}, loss\n" in output for step in (5, 9))
    assert ("the spike's text" in output) == (command == "why")


def test_a_real_run_is_healthy_or_not_diagnosed(cli):
    record("on")
    record("off", diagnose=False)
    assert "Nothing is wrong" in cli("why", "on").stdout
    assert "loss: no step of a torch optimizer was seen" in cli("why", "on").stdout
    assert row(cli("ranks", "on").stdout, "0")[2] == "finished"
    assert json.loads(cli("why", "off", "--json").stdout)["findings"] == []
    assert "diagnose=False" in cli("ranks", "off", status=1).stderr


def test_a_frozen_rank_0_shows_through_the_watchdog(cli):
    folder = build("a", states=stalled(4), age=1)
    diagnosis_files.append_stall(folder, finding(ranks=(0,), ago=-1, lasted=200))
    assert re.search(r"a +stalled 3m\d\ds ", cli("ls").stdout)
    assert "ago; rank 0 has stopped updating this" in cli("why", "a").stdout
    about = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(about | {"updated": time.time() - 100}))
    assert "stalled" in cli("ls").stdout  # rank 1 confirms that it is alive
    os.utime(folder / STALLS, (0, 0))
    assert "rank 0 may only be frozen" in cli("why", "a").stdout


def test_silent_ended_and_absent_ranks_are_told_apart(cli):
    ends = [Location(READING[0], f"exit.py:{rank} in report\n{READING[0]}", "working") for rank in range(2)]
    states = [
        state(rank, heartbeat=Heartbeat(location=ends[rank], idle=0), ending="failed") for rank in range(2)
    ]
    seen = Inspection(3, "blocked", state(3, READING).location)
    states += [state(2, is_silent=True, silence=20), state(3, is_silent=True, inspection=seen)]
    build("a", states=states, status="failed", world_size=6)
    output = cli("why", "a").stdout
    assert "ranks 0, 1 (node0): failed\n  data.py:41" in output
    assert re.search(r"rank 2 \(node0\): silent, step 4812\n  graph.py.*\(seen 2\ds before the end\)", output)
    assert "rank 3 (node0): holds GIL, step 4812\n  data.py:41" in output
    assert "ranks 4, 5: not joined, and never heard from" in output


def test_ls_says_for_how_long_a_live_run_has_stalled(cli):
    build("live", [finding(ago=7200)])
    build("going", [finding(resolved=True)])
    build("dead", [finding()], status="failed")
    output = cli("ls").stdout
    assert [row(output, id)[1] for id in ("going", "dead")] == ["running", "failed"]
    assert row(output, "live")[1:3] == ["stalled", "2h00m"]
    runs = {run["id"]: run for run in json.loads(cli("ls", "--json").stdout)}
    assert runs["live"]["status"] == "running"
    assert runs["live"]["stalled_for"] >= 7212
    assert runs["going"]["stalled_for"] is runs["dead"]["stalled_for"] is None


@pytest.mark.parametrize("command", ["why", "ranks", "show"])
def test_users_text_stays_text(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "400")
    states = [state(0, (HOSTILE,), places={HOSTILE: 0.5}, host=HOSTILE, distance=(HOSTILE, 2.0))]
    build("a", [finding(ranks=(0,), key=HOSTILE, where=HOSTILE, text=HOSTILE)], states, "failed")
    output = cli(command, "a").stdout
    assert SPELT in output
    assert not set(output) & set("\x1b\x07\x9b\r\u202e")


def test_an_error_after_the_run_was_finished_is_shown(cli):
    with make_tracker(run_id="a", console="off") as tracker:
        tracker.log_text(ERROR_AFTER_FINISH, TIMEOUT)
    output = cli("why", "a").stdout
    assert "failed after the script had finished this run:\n  RuntimeError: Timed out" in output
    assert "Nothing is wrong" not in output
    assert json.loads(cli("why", "a", "--json").stdout)["error_after_finish"] == TIMEOUT


def test_new_labels_do_not_make_findings_and_ranks_an_earlier_attempts(cli):
    with make_tracker(defer=True, run_id="first") as tracker:
        tracker.log_metrics({"loss": math.nan}, 0)
        tracker.flush()
        until(lambda: read_run("runs/first").findings and Path("runs/first/ranks.json").exists())
        tracker.start_run(name="late")
        tracker.start_run(run_id="second")
    output = cli("why", "first").stdout
    assert "nonfinite" in output
    assert "earlier attempt" not in output
    assert "has not been diagnosed" not in output


def test_during_a_stall_a_straggler_is_not_marked_as_its_suspect(cli):
    build("a", [finding("straggler", (1,), ago=90), finding("stall", ())], stalled(4, suspect=None))
    output = cli("why", "a").stdout
    assert "straggler: rank 1" in output and "suspect" not in output


def test_only_calls_of_check_same_that_agree_count_as_equal(cli):
    job = Training(build("a", status="finished", world_size=2), 2)
    for rank in range(2):
        job.add(rank, Fingerprint("seed", (0, 0, 0), "1"))
        job.add(rank, Fingerprint("count", (0, 0, 0), str(rank)))
    job.end()
    subjects = json.loads(cli("why", "a", "--json").stdout)["watched"]
    assert "check_same's equal in 1 comparison" in [subject["text"] for subject in subjects]
