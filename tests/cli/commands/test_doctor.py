from pathlib import Path

import pytest


@pytest.fixture
def doctor(cli, monkeypatch, tmp_path):
    def run(status=0, **variables):
        for name, value in {"COLUMNS": "400", "HOME": str(tmp_path), **variables}.items():
            monkeypatch.setenv(name, value)
        return cli("doctor", status=status).stdout

    return run


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "0 of 1 (no launcher): writes the run"),
        ({"RANK": "3", "WORLD_SIZE": "4"}, "3 of 4 (torchrun or compatible, by RANK): sends"),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, "1 of 2 (Slurm, by SLURM_PROCID)"),
        ({"LOCAL_RANK": "0"}, "not known yet: only LOCAL_RANK"),
    ],
)
def test_it_says_which_rank_it_sees_and_why(doctor, variables, words):
    assert words in doctor(**variables)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RANK": "x"}, "RANK='x' must be"),
        ({"RANKTRACK_MODE": "ofline"}, "RANKTRACK_MODE='ofline'"),
        ({"RANKTRACK_BACKEND": "wandb"}, "no key (set WANDB_API_KEY"),
        ({"RANKTRACK_BACKEND": "comet"}, "no key (set COMET_API_KEY"),
        ({"RANKTRACK_DIR": "file/runs"}, "cannot write to"),
    ],
)
def test_what_would_stop_tracking_is_a_problem(doctor, variables, words):
    Path("file").touch()
    (problem,) = (line for line in doctor(1, **variables).splitlines() if "PROBLEM" in line)
    assert words in problem


def test_it_says_whether_diagnosis_is_on(doctor):
    assert "diagnose on: `ranktrack why`" in " ".join(doctor().split())
    assert "off by RANKTRACK_DIAGNOSE" in doctor(RANKTRACK_DIAGNOSE="0")


def test_it_says_where_a_launched_scripts_calls_go(doctor):
    assert "W&B calls to wandb, and TensorBoard's to the run folder" in doctor()
    assert "W&B calls to mlflow, and TensorBoard's to mlflow" in doctor(RANKTRACK_BACKEND="mlflow")
    assert "to no backend in offline mode" in doctor(RANKTRACK_MODE="offline")


def test_an_offline_run_needs_no_key(doctor):
    doctor(RANKTRACK_BACKEND="wandb,comet", WANDB_MODE="offline", COMET_START_ONLINE="0")


def test_it_says_where_keys_are_and_never_what_they_are(doctor):
    Path("netrc").write_text("machine 127.0.0.1:9 login user password hunter2\n")
    Path("comet.ini").write_text("[comet]\napi_key = hunter2\n")
    output = doctor(RANKTRACK_BACKEND="wandb,comet", NETRC="netrc", COMET_CONFIG="comet.ini")
    names = "COMET_API_KEY", "WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN"
    output += doctor(**dict.fromkeys(names, "hunter2"), MLFLOW_TRACKING_URI="http://me:hunter2@127.0.0.1:9")
    assert all(words in output for words in ("key in netrc", "key in comet.ini", *names))
    assert "hunter2" not in output


def test_it_lists_plugins(doctor, ledger):
    assert "a plugin, tests.support.ledger:LedgerBackend" in doctor()


def test_a_misspelt_variable_is_a_problem(doctor):
    assert "did you mean RANKTRACK_BACKEND?" in doctor(status=1, RANKTRACK_BACKNED="mlflow")


def test_variables_that_are_unlike_ours_are_left_to_the_user(doctor):
    assert "PROBLEM" not in doctor(RANKTRACK_MY_PLUGIN_TOKEN="x", RANKTRACK_WANDB_MEAN_OVER_STEPS="2")
