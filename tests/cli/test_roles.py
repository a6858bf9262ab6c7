"""The commands on a run with attached processes."""

import json
import shutil
from pathlib import Path

import pytest

from ranktrack import make_tracker


@pytest.fixture
def base():
    with make_tracker(run_id="base") as tracker:
        for step in range(3):
            tracker.log_metrics({"val/loss": 1 + (step - 1) ** 2}, step)
    with pytest.raises(ValueError), make_tracker(attach="base", role="eval") as tracker:
        print("scoring")
        tracker.log_metrics({"val/loss": 7, "score": 4}, 5)
        tracker.log_table("answers", [{"text": "yes"}])
        tracker.log_histogram("lengths", [1, 2])
        raise ValueError("no more data")


@pytest.mark.slow
def test_the_commands_show_one_run_and_name_the_role_that_failed(base, cli):
    for command in ("show", "why", "ranks"):
        output = cli(command, "base").stdout
        assert "eval: failed, step 5" in output
        assert "eval.1 failed: exception" in output
        (role,) = json.loads(cli(command, "base", "--json").stdout)["roles"]
        assert (role["role"], role["status"], role["console"][0]) == ("eval", "failed", "scoring")
        assert "no more data" in role["cause"]["text"]
    assert "The training itself: Nothing is wrong" in cli("why", "base").stdout
    assert "several roles log the key 'val/loss'" in cli("show", "base").stdout
    shown = json.loads(cli("show", "base", "--json").stdout)
    assert (shown["status"], shown["summary"]) == (
        "finished",
        {"val/loss": 2, "eval/val/loss": 7, "score": 4},
    )
    assert (list(shown["tables"]), list(shown["histograms"])) == (["answers"], ["lengths"])
    assert "yes" in cli("show", "base", "--table", "answers").stdout
    assert "scoring" in cli("show", "base", "--role", "eval", "--console").stdout
    assert "no more data" in cli("why", "base", "--role", "eval.1").stdout
    assert "Among its roles: eval" in cli("why", "base", "--role", "other", status=1).stderr
    assert "eval/val/loss,5,7.0" in cli("export", "base").stdout
    assert "eval/val/loss" in cli("compare", "base", "base").stdout

    with make_tracker(run_id="other") as tracker:
        tracker.log_metrics({"val/loss": 1.5})
        tracker.log_metrics({"norm": 1})
    assert "define_metric('norm'" in cli("ls", "--sort", "norm.best", status=1).stderr
    for name, order in (("val/loss.best", ["base", "other"]), ("val/loss", ["other", "base"])):
        assert [run["id"] for run in json.loads(cli("ls", "--sort", name, "--json").stdout)] == order


@pytest.mark.slow
def test_many_roles_and_processes_take_few_lines(base, cli):
    for number in range(1, 65):
        shutil.copytree("runs/base/attached/eval.1", f"runs/base/attached/rollout.{number}")
        shutil.copytree("runs/base/attached/eval.1", f"runs/base/attached/task{number}.1")
    output = cli("why", "base").stdout
    assert "rollout: 64 failed" in output
    assert len(output.splitlines()) <= 40
    shown = json.loads(cli("show", "base", "--json").stdout)
    assert (len(shown["roles"]), shown["metrics"]["rollout/score"]["count"]) == (129, 64)


def test_of_a_roles_processes_the_one_in_trouble_is_shown(base, cli):
    make_tracker(attach="base", role="rollout").finish()
    shutil.copytree("runs/base/attached/eval.1", "runs/base/attached/rollout.2")
    assert "role rollout.2  failed" in cli("why", "base", "--role", "rollout").stdout


def test_rm_takes_a_live_role_for_a_live_run_and_its_files_for_the_runs(base, cli):
    with make_tracker(attach="base", role="late"):
        assert "is live in the role late" in cli("rm", "base", "--yes", status=1).stderr
    assert "goes only with it" in cli("rm", "runs/base/attached/late.1", "--yes", status=1).stderr
    assert cli("rm", "base", "--yes").stdout == "deleted 1 run\n"
    assert not Path("runs/base").exists()
