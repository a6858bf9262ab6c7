import json
import random
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from ranktrack._cli.commands.ranks import odd_ranks
from ranktrack._journal.diagnosis_files import read_ranks
from ranktrack._model.resources import Gauge, Usage
from tests.cli.commands.test_why import assert_one_screen
from tests.cli.incidents import READING, build, finding, stalled, state
from tests.cli.runs import record, row
from tests.diagnosis.rules.training.stored import Training
from tests.journal.storages import Journal
from tests.support.world import World


@pytest.mark.parametrize("columns", [80, 160])
def test_a_small_job_has_a_row_per_rank(cli, monkeypatch, columns):
    states = [state(rank) for rank in range(16)]
    states[2] = state(2, READING, busy=0.9, places={READING[0]: 0.7}, distance=("loss", -0.25), silence=3)
    build("a", [finding("straggler", (2,))], states, world_size=17)
    assert_one_screen(cli("ranks", "a").stdout)
    monkeypatch.setenv("COLUMNS", str(columns))
    words = " ".join(cli("ranks", "a").stdout.split())
    assert (
        "2! node0 working 4812 0s 3s 10% -25% loss 70% data.py:41 in read_shard, 20% phase forward" in words
    )
    assert "15 node1 waiting 4812 0s 0s 40% - 60% model.py:12 in forward, 20% phase forward" in words
    assert "rank 16 never made a tracker" in words


def test_a_large_job_has_the_odd_ranks_and_then_a_row_per_host(cli):
    states = stalled(256)
    states[200] = state(200, is_silent=True, silence=30)
    states[240:248] = [state(rank, busy=0.7, idle=12) for rank in range(240, 248)]
    build("a", [finding()], states)
    output = cli("ranks", "a").stdout
    assert_one_screen(output)
    firsts = [line.split()[0] for line in output.splitlines()[5:-1] if not line.startswith(" ")]
    assert firsts[:6] == ["37!", "200*", "32-36,38,39", "201-207", "240-247", "0-7"]
    assert row(output, "200*")[1:3] == ["node25", "silent"]
    assert row(output, "200*")[-1] == "-", "how much it waited before says nothing about now"
    assert "19 hosts" in output


def test_many_suspects_and_long_names_still_take_one_screen(cli):
    states = [state(rank, host=f"{'节点' * 30}{rank // 8}", distance=("k" * 99, 1e30)) for rank in range(256)]
    build("a", [finding("mismatch", tuple(range(0, 200, 2)))], states)
    output = cli("ranks", "a").stdout
    assert_one_screen(output)
    assert "94 ranks!" in output


def test_its_json_has_every_rank(cli):
    states = stalled(64)
    states[37].distance = "loss", 0.5
    build("a", [finding()], states[:-1], world_size=64)
    ranks = json.loads(cli("ranks", "a", "--json").stdout)["ranks"]
    assert [rank["rank"] for rank in ranks] == list(range(64))
    assert (ranks[0]["collective"], ranks[63]["state"]) == ("all_reduce #9120", "absent")
    assert ranks[37].pop("stack_age") >= 2
    assert ranks[37] == {
        "usage": None,
        "rank": 37,
        "host": "node4",
        "state": "working",
        "suspect": True,
        "step": 4812,
        "silence": 0,
        "idle": 12,
        "where": READING[0],
        "stack": list(READING),
        "collective": None,
        "waiting": 0.4,
        "places": {"model.py:12 in forward": 0.6},
        "phases": {"forward": 0.2},
        "distance": {"key": "loss", "share": 0.5},
        "optimizer_step": None,
        "loss": None,
        "step_seconds": None,
    }


def test_it_looks_up_which_ranks_had_the_lowest_and_highest_values(cli):
    world = World(40)
    for rank in range(40):
        for step in range(30):
            world.log(rank, {"loss": 9.0 if rank == 35 else 0.0 if rank == step else 1.0}, step)
    world.drain()
    folder = Journal(Path("run")).commit(*world.blocks)
    output = cli("ranks", folder, "--key", "loss").stdout
    assert_one_screen(output)
    assert row(output, "35") == ["35", "0", "(0%)", "30", "(100%)"]
    assert row(output, "29") == ["29", "1.175", "29", "35"]
    assert "and 15 more" in output
    assert json.loads(cli("ranks", folder, "--key", "loss", "--step", 7, "--json").stdout) == {
        "key": "loss",
        "ranks": [{"rank": 7, "lowest": 1, "highest": 0}, {"rank": 35, "lowest": 0, "highest": 1}],
        "points": [{"step": 7, "value": 1.175, "lowest": 7, "highest": 35}],
    }
    assert "nearest is at step 29" in cli("ranks", folder, "--key", "loss", "--step", 99, status=1).stderr


def test_a_look_up_that_cannot_work_is_explained(cli):
    record("a")
    assert "Among those logged: loss" in cli("ranks", "a", "--key", "los", status=1).stderr
    assert "needs several ranks" in cli("ranks", "a", "--key", "loss", status=1).stderr
    assert "--step needs --key" in cli("ranks", "a", "--step", 1, status=2).stderr


def test_noise_makes_no_rank_odd():
    noise = random.Random(0).gauss
    states = [state(rank, busy=noise(0.6, 0.04), distance=("loss", noise(0, 0.1))) for rank in range(1000)]
    assert odd_ranks(states) == []
    states[1:6] = [
        state(1, distance=("loss", -3.0)),
        state(2, busy=0.95),
        state(3, idle=40),
        state(4, ending="failed"),
        state(5, is_silent=True),
    ]
    assert odd_ranks(states) == [5, 4, 3, 2, 1]
    assert odd_ranks([state(rank, ending="killed") for rank in range(4)]) == []


def trained(loss, seconds=0.1, findings=()):
    """Builds a run whose ranks have these curves, and states that take two lines each."""
    world_size = loss.shape[1]
    folder = build("a", findings, world_size=world_size)
    job = Training(folder, world_size)
    job.train(loss, seconds)
    job.end()
    snapshot = replace(read_ranks(folder), states=[state(rank) for rank in range(world_size)])
    (folder / "ranks.json").write_bytes(msgspec.json.encode(snapshot))
    return folder


def test_each_rank_has_its_own_loss_and_step_time_with_a_curve_that_hides_no_spike(cli):
    loss = np.ones((2000, 4))
    loss[1234, 1] = 80
    loss[-1] = 0.25, 0.5, 0.75, np.nan
    seconds = np.full(loss.shape, 0.125)
    seconds[1000:] = 2
    trained(loss, seconds)
    output = cli("ranks", "a").stdout
    assert_one_screen(output)
    curves = output.partition("optimizer steps 1 to 2,000")[2]
    slower = ["2s", "▁" * 10 + "█" * 10]
    assert row(curves, "median") == ["median", "0.5", "▁" * 20, *slower]
    assert row(curves, "0") == ["0", "0.25", "▁" * 20, *slower]
    assert row(curves, "1*") == ["1*", "0.5", "▁" * 12 + "█" + "▁" * 7, *slower]
    assert row(curves, "3*") == ["3*", "nan", "▁" * 19 + "x", *slower]

    shown = json.loads(cli("ranks", "a", "--json").stdout)
    assert [rank["loss"] for rank in shown["ranks"]] == [0.25, 0.5, 0.75, "NaN"]
    (curve,) = shown["curves"]
    assert (curve["steps"][617], curve["loss"]["ranks"][1]["values"][617]) == (1235, 80)
    assert (curve["loss"]["high"][-1], curve["seconds"]["median"][-1]) == ("Infinity", 2)


@pytest.mark.slow
def test_the_odd_curve_among_16384_is_on_the_one_screen(cli):
    loss = np.random.default_rng(0).normal(2, 0.1, (20, 16_384))
    loss[10, 9000] = 30
    trained(loss, findings=[finding("mismatch", tuple(range(5)))])
    output = cli("ranks", "a").stdout
    assert_one_screen(output)
    curves = output.partition("optimizer steps 1 to 20")[2]
    assert row(curves, "9000*")[1:3] == [f"{loss[-1, 9000]:.4g}", "·" * 10 + "█" + "·" * 9]
    assert curves.count("*") == 2, "noise makes no other rank odd, and the legend has the second"


def test_a_run_whose_curves_are_gone_still_shows_its_ranks(cli):
    folder = trained(np.array([[-1.0, 0.0], [0.0, 6.0]]))
    assert row(cli("ranks", "a").stdout.partition("LOSS")[2], "1*")[1:3] == ["6", "▂█"]
    shutil.rmtree(folder / "rank-curves")
    assert "LOSS" not in cli("ranks", "a").stdout
    assert json.loads(cli("ranks", "a", "--json").stdout)["curves"] == []


@pytest.mark.parametrize("size", [8, 256])
def test_the_fullest_nodes_are_shown_and_the_json_has_all(cli, size):
    states = [state(rank) for rank in range(size)]
    for each in states:
        memory = Gauge("host_memory", 60 if each.rank == size - 1 else 10, 100, own=3 << 30)
        hardware = {"cpu_percent": 35.0, "gpu/0/load_percent": 90.0, "gpu/1/load_percent": 99.0}
        gauges = memory, Gauge("disk:/scratch\x1b", 5, 100)
        each.usage = Usage(gauges=gauges, hardware={} if each.rank % 8 else hardware)
    build("a", [], states)
    output = cli("ranks", "a").stdout
    assert_one_screen(output)
    assert "3.0 GiB" in output
    assert f"node{size // 8 - 1} 35% 60% of 100 B 5% full (/scratch" in " ".join(output.split())
    assert "load 90-99%" in output
    assert "\x1b" not in output
    assert len(json.loads(cli("ranks", "a", "--json").stdout)["nodes"]) == size // 8
