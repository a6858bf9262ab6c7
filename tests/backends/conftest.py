"""Every place that our backends deliver to, each with the reader of what arrived there."""

import contextlib
import os
import sys

import pytest

from tests.backends.places import Place, wandb_helpers
from tests.support import readback, standin
from tests.support.servers import MlflowServer


@pytest.fixture(autouse=True)
def _no_sdk_state_is_left():
    """The SDKs run in the test's own process here, and they export variables and start a helper."""
    before, hooks = dict(os.environ), (sys.excepthook, sys.exit)
    yield
    for helper in wandb_helpers():
        helper.kill()  # after a failed test it could wait for ever for its server
    if "wandb" in sys.modules:
        with contextlib.suppress(Exception, SystemExit):
            (wandb := sys.modules["wandb"]).teardown()
            wandb.api = wandb.InternalApi()  # in wandb 0.28 it would go on using the ended helper
    for name in set(os.environ) - set(before):
        del os.environ[name]
    sys.excepthook, sys.exit = hooks


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with MlflowServer(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


def _new_mlflow_runs(url):
    from mlflow import MlflowClient

    client = MlflowClient(url)
    for run in client.search_runs([experiment.experiment_id for experiment in client.search_experiments()]):
        client.delete_run(run.info.run_id)
    return lambda: readback.read_mlflow(url)


@pytest.fixture
def places(request, tmp_path, monkeypatch):
    """`places(name)` sets the vendor's own variables for that place, as a user would."""
    with contextlib.ExitStack() as stack:

        def prepare(name):
            server, env = None, {}
            if name == "tensorboard":
                read = lambda: readback.read_tensorboard(tmp_path)  # noqa: E731
            elif name == "mlflow-sqlite":
                read = lambda: readback.read_mlflow(f"sqlite:///{tmp_path}/mlflow.db")  # noqa: E731
            elif name == "comet-offline":
                env = {"COMET_START_ONLINE": "0"}
                read = lambda: readback.read_comet(tmp_path / ".cometml-runs")  # noqa: E731
            elif name == "wandb-offline":
                env, read = {"WANDB_MODE": "offline"}, lambda: readback.read_wandb(tmp_path)
            elif name in ("mlflow-online", "mlflow-hosted"):
                real = request.getfixturevalue("mlflow_server")
                server = stack.enter_context(standin.Mlflow(real.port))
                server.overwrites = name == "mlflow-online"
                env, read = {"MLFLOW_TRACKING_URI": server.url}, _new_mlflow_runs(real.url)
            else:
                server = stack.enter_context(standin.Comet() if name == "comet-online" else standin.Wandb())
                server.minute = 2
                env, read = server.env, server.runs
            for variable, value in env.items():
                monkeypatch.setenv(variable, value)
            return Place(name.partition("-")[0], read, tmp_path, server)

        yield prepare


@pytest.fixture
def place(request, places):
    return places(request.param)
