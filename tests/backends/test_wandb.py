import itertools
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from ranktrack._model.records import Artifact, Params, TrackerError
from ranktrack.backends.wandb import _confirmation
from ranktrack.backends.wandb._private_api import is_exit_on_disk
from tests.backends.places import NOW, at, line, points, wandb_helpers
from tests.support.jobs import until
from tests.support.readback import wandb_records

pytestmark = pytest.mark.slow
QUICK = {"settings": {"x_file_stream_transmit_interval": 1, "x_file_stream_retry_wait_min_seconds": 0.1}}


@pytest.fixture
def eager(monkeypatch):
    for name, seconds in {"CONFIRM_EVERY": 0, "ASK_EVERY": 0.2, "FIRST_WAIT": 0.5}.items():
        monkeypatch.setattr(_confirmation, name, seconds)


@at("wandb-online")
def test_a_server_that_lags_confirms_a_run_that_keeps_logging_with_one_request_a_look(place, eager):
    place.server.behind = 1.5
    backend, steps = place.open(options=QUICK), itertools.count()
    until(lambda: backend.write(points("a", [next(steps)])) or backend.flush())
    assert len(place.run.metrics["a"]) == next(steps)
    place.server.behind = 0
    place.server.seen.clear()
    backend.write(points("b", [0]))
    until(backend.flush)
    assert {
        request.json["query"].split("(")[0].strip()
        for request in place.server.seen
        if request.path == "/graphql" and b"mutation" not in request.body
    } == {"query Confirm"}
    backend.close("finished")


@at("wandb-online")
def test_a_sweeps_locked_config_is_confirmed_and_the_logged_value_is_kept(
    place, eager, monkeypatch, tmp_path
):
    (tmp_path / "sweep.yaml").write_text("lr: {value: 0.5}\ndepth: {value: 2}")
    for variable, value in {"SWEEP_ID": "s", "RUN_ID": "trial", "SWEEP_PARAM_PATH": "sweep.yaml"}.items():
        monkeypatch.setenv(f"WANDB_{variable}", value)
    backend = place.open(options=QUICK)
    backend.write([Params(values={"lr": 0.1, "depth": 2}, time=NOW)])
    until(backend.flush)
    backend.close("finished")
    assert place.run.params == {"lr": 0.5, "depth": 2, "lr (logged)": 0.1}
    assert "the sweep locks 'lr'" in place.warnings[0]


@at("wandb-online")
def test_on_sagemaker_a_resumed_run_is_one_run_that_shows_its_system_metrics(place, monkeypatch):
    monkeypatch.setenv("SM_TRAINING_ENV", '{"password": "secret"}')
    monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    for step in range(2):
        place.deliver(points("system/cpu", [step]))
    run = place.run
    assert (run.id, run.params, place.warnings) == (place.id, {}, [])
    assert run.metrics == {"ranktrack/system/cpu": [(0, 0), (1, 1)]}


@at("wandb-offline")
def test_a_setting_that_the_sdk_lacks_is_named_and_the_run_is_delivered(place):
    place.deliver(points("a", [0]), options={"settings": {"x_from_the_future": 1}})
    assert place.run.metrics == {"a": [(0, 0)]}
    assert "no setting 'x_from_the_future'" in place.warnings[0] and "pip install" in place.warnings[0]


@at("wandb-offline")
def test_what_flush_confirms_offline_survives_the_helpers_death(place):
    backend = place.open()
    backend.write(points("a", range(3)))
    backend.write([line("hello\n")])
    until(backend.flush)
    (helper,) = wandb_helpers()
    helper.kill()
    assert (len(place.run.metrics["a"]), place.run.console) == (3, "hello\n")

    with pytest.raises(BrokenPipeError):
        until(lambda: backend.write(points("a", [3])))
    place.deliver(points("a", [3]))
    assert place.run.metrics == {"a": [(step, step) for step in range(4)]}


@at("wandb-online")
def test_flush_confirms_online_only_what_the_server_has(place, eager):
    backend = place.open(options=QUICK)
    place.server.fail = lambda request: 429 if "file_stream" in request.path else None
    backend.write([Params(values={"lr": 0.1}, time=NOW)])
    backend.write(points("a", range(3)))
    backend.write([line("hello\n")])
    assert backend.flush() is False
    place.server.fail_next(500, path="file_stream")
    until(backend.flush)
    run = place.run
    assert (run.params, len(run.metrics["a"]), run.console) == ({"lr": 0.1}, 3, "hello\n")
    backend.close("finished")


@at("wandb-online")
@pytest.mark.parametrize("refused", [b"file_stream", b"upsertBucket", b"createRunFiles"])
def test_data_that_the_sdk_gave_up_on_is_not_confirmed(place, refused):
    backend = place.open(options=QUICK)
    place.server.fail = lambda request: 403 if refused in request.path.encode() + request.body else None
    backend.write([Params(values={"lr": 0.1}, time=NOW)])
    backend.write(points("a", [0]))
    with pytest.raises(BrokenPipeError, match="refused"):
        backend.close("finished")


@at("wandb-online")
def test_an_artifact_that_is_always_refused_is_given_up(place, tmp_path):
    (tmp_path / "big").touch()
    backend, records = place.open(), [Artifact(name="big", path=tmp_path / "big", time=NOW)]
    place.server.fail = lambda request: 400 if b"createArtifact(" in request.body else None
    for error in (ConnectionError, ConnectionError, TrackerError):
        with pytest.raises(error):
            backend.write(records)
    backend.close("finished")


@at("wandb-online")
def test_opening_fails_aloud_without_a_server_and_can_be_repeated(place):
    place.server.stop()
    backend = place.make()
    with pytest.raises(ConnectionError, match="Check the network"):
        backend.open(place.info(options={"settings": {"init_timeout": 1}}))
    place.server.start()
    backend.open(place.info())
    backend.write(points("a", [0]))
    backend.close("finished")
    assert (place.run.status, place.run.metrics) == ("finished", {"a": [(0, 0)]})


@at("wandb-offline")
def test_wandbs_variables_apply_unless_an_argument_is_given(place, monkeypatch):
    for variable, value in {"PROJECT": "from-variable", "NAME": "variable", "TAGS": "x"}.items():
        monkeypatch.setenv(f"WANDB_{variable}", value)
    place.deliver(id="ours", project="given", name="given", tags=("y",))
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    place.deliver(project=None)
    assert [(run.id, run.project, run.name, run.tags) for run in place.read()] == [
        ("ours", "given", "given", ["x", "y"]),
        ("theirs", "from-variable", "variable", ["x"]),
    ]


@at("wandb-offline")
def test_wandbs_own_off_switch_stores_nothing(place, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    place.deliver(points("a", [0]))
    assert place.read() == [] and "disabled" in place.warnings[0]


@at("wandb-offline")
def test_our_rows_are_stored_as_those_of_the_public_call_are(place, tmp_path):
    backend = place.open(options={"group": "sweep-1"})
    backend.write(points("a", [7]))
    backend.run.log({"a": 7.0, "step": 7, "_timestamp": NOW + 0.007})
    backend.close("finished")
    records = list(wandb_records(next(tmp_path.rglob("run-*.wandb"))))
    ours, theirs = (
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    )
    assert ours | {"_step": 1, "_runtime": theirs["_runtime"]} == theirs
    assert [record.run.run_group for record in records if record.HasField("run")] == ["sweep-1"]
    assert not {"environment", "stats", "files"} & {record.WhichOneof("record_type") for record in records}


@at("wandb-offline")
def test_closing_an_offline_run_waits_until_its_file_has_the_status(place, monkeypatch):
    backend = place.open()
    file = Path(backend.run.settings.sync_file)
    backend.write([line("x" * 50_000 + "\n")])  # This record spans two blocks of the file.
    until(backend.flush)
    without_exit = file.read_bytes()
    backend.close("killed")
    with_exit = file.read_bytes()
    assert is_exit_on_disk(file, 0) and is_exit_on_disk(file, len(without_exit))

    # The same file is written again, as by a helper process that lags behind `finish`.
    run = SimpleNamespace(disabled=False, settings=SimpleNamespace(sync_file=file))
    confirmation = _confirmation.Confirmation(run, None, print)
    file.write_bytes(without_exit)
    with confirmation.finishing():
        threading.Timer(0.3, file.write_bytes, [with_exit]).start()
    assert place.run.status == "killed"

    monkeypatch.setattr(_confirmation, "FIRST_WAIT", 0.1)
    file.write_bytes(without_exit)
    with pytest.raises(BrokenPipeError, match="disk full"), confirmation.finishing():
        file.write_bytes(with_exit[:-1])
