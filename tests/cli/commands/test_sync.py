import json
import shutil
import signal
import threading
from pathlib import Path

import pytest

from ranktrack import make_tracker
from tests.cli.runs import LOSSES, record, row, start_live
from tests.support import readback, standin
from tests.support.isolation import NOWHERE
from tests.support.jobs import until


def unsent(cli):
    return {run["id"]: run["unsent"] for run in json.loads(cli("ls", "--json").stdout)}


def log_models(*contents, backend):
    with make_tracker(backend, run_id="a", mode="offline") as tracker:
        for content in contents:
            Path("model.pt").write_text(content)
            tracker.log_artifact("model.pt")


def kept_models():
    return sorted(path.read_text() for path in Path("runs/a/files").rglob("model.pt"))


def test_a_missing_or_wrong_backend_is_explained(cli):
    record("a")
    assert "choose one with --to" in cli("sync", "a", status=1).stderr
    for name in ("mlfow", "local", "off", ","):
        assert "choose from" in cli("sync", "a", "--to", name, status=2).stderr


@pytest.mark.slow
def test_a_pattern_may_also_match_what_is_no_run(cli, ledger):
    record("a", backend="ledger", mode="offline")
    Path("runs/Dec31_09-00-00_node1").mkdir()  # A SummaryWriter makes such a folder by default.
    Path("runs/notes.txt").touch()
    result = cli("sync", *sorted(Path("runs").glob("*")))
    assert "a to ledger: delivered" in result.stdout
    assert "skipping runs/Dec31_09-00-00_node1, which is not a run folder" in result.stderr
    assert "skipping runs/notes.txt" in result.stderr
    assert ledger.points("loss") == LOSSES
    assert "not a run folder: it has no" in cli("sync", "runs/a", "runs/missing", status=1).stderr


def test_it_fails_if_all_is_skipped_and_does_not_skip_the_name_of_several_runs(cli):
    record("a1", name="mnist")
    record("a2", name="mnist")
    for folder in ("runs/board", "mnist"):
        Path(folder).mkdir()
    assert "none of these is a run" in cli("sync", "runs/board", status=1).stderr
    assert "2 runs have the name 'mnist'" in cli("sync", "mnist", status=1).stderr


@pytest.mark.slow
def test_three_offline_jobs_become_one_run_on_backends_that_they_never_named(cli, tmp_path, monkeypatch):
    for step, value in LOSSES:
        record("a", {"loss": [(step, value)]}, mode="offline", params={"lr": 0.5})
    folder = shutil.move("runs/a", "copy")
    with standin.Comet() as comet, standin.Wandb() as wandb:
        for name, value in (comet.env | wandb.env).items():
            monkeypatch.setenv(name, value)
        command = "sync", folder, "--to", "Comet_ML, w&b", "--to", "mlflow,tensorboard"
        assert cli(*command).stdout.count(": delivered. See: ") == 4
        comet.delete_runs()
        wandb.delete_runs()
        (tmp_path / "mlflow.db").unlink()
        shutil.rmtree("copy/tensorboard")
        assert cli(*command).stderr.count("no longer has this run") == 4
        again = cli(*command)
        # On a busy machine, loading an SDK takes long enough for a line of progress.
        notices = [line for line in again.stderr.splitlines() if not line.endswith("%")]
        assert (again.stdout.count(": already delivered"), notices) == (4, [])
        mlflow = readback.read_mlflow(f"sqlite:///{tmp_path}/mlflow.db")
        for (found,) in (comet.runs(), wandb.runs(), mlflow, readback.read_tensorboard(folder)):
            assert (found.status, found.metrics, str(found.params["lr"])) == (
                "finished",
                {"loss": LOSSES},
                "0.5",
            )
    assert row(cli("show", folder).stdout, "mlflow")[1:3] == ["mlflow", "ui"]


@pytest.mark.slow
def test_a_dead_server_or_a_bad_run_stops_nothing_else(cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", NOWHERE)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    record("a", backend="mlflow,tensorboard", mode="offline")
    record("b", backend="tensorboard", mode="offline")
    assert row(cli("show", "b").stdout, "unsent")[1:] == [
        "ranktrack",
        "sync",
        "runs/b",
        "--to",
        "tensorboard",
    ]
    result = cli("sync", "a", "nothing", "b", status=1)
    assert "a to mlflow: not delivered" in result.stdout
    assert result.stderr.count(f"MLflow at {NOWHERE} failed") == 1
    assert unsent(cli) == {"a": ["mlflow"], "b": []}
    assert [run.metrics for run in readback.read_tensorboard("runs")] == [{"loss": LOSSES}] * 2


@pytest.mark.slow
def test_a_writer_that_died_with_its_uploader_is_delivered_as_failed(cli, jobs, ledger):
    ledger.switch("hang")
    job = start_live(jobs, "ledger")
    until(lambda: ledger.pid)
    jobs.clean_up()
    until(lambda: job.returncode and not jobs.alive())
    ledger.switch("hang", on=False)
    cli("sync", "live", "--to", "ledger,tensorboard")
    (found,) = readback.read_tensorboard("runs")
    assert (found.metrics, found.status) == ({"loss": [(0, 7.25)]}, "failed")
    assert (ledger.points("loss"), ledger.statuses, ledger.console) == (
        [(0, 7.25)],
        ["failed"],
        "early words\n",
    )


@pytest.mark.slow
def test_a_live_offline_run_is_delivered_so_far_and_later_completed(cli, jobs, ledger):
    job = start_live(jobs, "ledger", "offline")
    assert "still running" in cli("sync", "live").stdout
    Path("go").touch()
    job.wait()
    cli("sync", "live")
    assert (ledger.points("loss"), ledger.statuses) == ([(0, 7.25), (1, 3.125)], ["running", "finished"])


@pytest.mark.slow
def test_an_interrupted_sync_goes_on_and_repeats_nothing(cli, jobs, monkeypatch):
    losses = [(step, step / 2) for step in range(5000)]  # within Comet's limit for a minute
    record("a", {"loss": losses}, backend="comet", mode="offline")
    sending = threading.Event()
    released = threading.Event()

    def hold_the_first_points(request):
        if request.path.endswith("/experiment/metric"):
            sending.set()
            released.wait(90)

    with standin.Comet() as comet:
        comet.fail = hold_the_first_points
        for name, value in comet.env.items():
            monkeypatch.setenv(name, value)
        job = jobs.start("ranktrack", "sync", "a")
        until(sending.is_set)
        job.process.terminate()
        until(lambda: "saving the position" in job.output)
        released.set()
        assert job.wait(check=False).returncode == 143
        assert unsent(cli) == {"a": ["comet"]}
        cli("sync", "a")
        assert "already delivered" in cli("sync", "a").stdout
        assert [(run.status, run.metrics) for run in comet.runs()] == [("finished", {"loss": losses})]


@pytest.mark.slow
def test_a_second_interrupt_leaves_a_hanging_backend_and_no_process(cli, jobs, ledger):
    record("a", backend="ledger", mode="offline")
    ledger.switch("hang")
    job = jobs.start("ranktrack", "sync", "a")
    until(lambda: ledger.pid)
    job.process.send_signal(signal.SIGINT)
    until(lambda: "saving the position" in job.output)
    job.process.send_signal(signal.SIGINT)
    assert job.wait(check=False).returncode == 130
    assert "a to ledger: stopped" in job.output
    assert not jobs.alive()
    assert unsent(cli) == {"a": ["ledger"]}


@pytest.mark.slow
def test_older_artifacts_are_deleted_once_all_backends_have_them(cli, ledger):
    log_models("one", "two", backend="ledger,tensorboard")
    cli("sync", "a", "--to", "tensorboard")
    assert kept_models() == ["one", "two"]
    cli("sync", "a")
    assert [artifact["content"] for artifact in ledger.records("Artifact")] == ["one", "two"]
    assert kept_models() == ["two"]


@pytest.mark.slow
def test_a_live_writers_artifacts_are_left_to_it(cli, ledger):
    log_models("one", "two", backend="ledger")
    with make_tracker(run_id="a", mode="offline", console="off"):
        cli("sync", "a")
        assert kept_models() == ["one", "two"]
