"""The vendors' SDKs used directly, each in its fastest local mode, and reading back what a backend stored."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tests.support import readback

Log = Callable[[Mapping[str, float], int], object]
Points = dict[str, list[tuple[int, float]]]


def keep_local(folder: Path) -> None:
    """Point every SDK, ours and the peers', at `folder`."""
    folder.mkdir(exist_ok=True)
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_DIR=str(folder),
        WANDB_DATA_DIR=str(folder / "wandb-data"),
        COMET_START_ONLINE="0",
        COMET_OFFLINE_DIRECTORY=str(folder / "comet"),
        COMET_DISABLE_AUTO_LOGGING="1",
        MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db",
        TRACKIO_DIR=str(folder / "trackio"),
    )


def stored(backend: str, folder: Path, run_dir: Path) -> Points:
    if backend == "mlflow":
        return readback.read_mlflow(f"sqlite:///{folder}/mlflow.db")[-1].metrics
    if backend == "tensorboard":
        return readback.read_tensorboard(run_dir / "tensorboard")[-1].metrics
    read = readback.read_comet if backend == "comet" else readback.read_wandb
    return read(folder / backend)[-1].metrics


@contextlib.contextmanager
def opened(name: str) -> Iterator[tuple[Log, Callable[[], object]]]:
    """The SDK's logging call, and one that returns when its background threads have caught up."""
    if name == "wandb":
        import wandb

        with wandb.init(settings=wandb.Settings(console="off", silent=True)) as run:
            yield (lambda values, step: run.log(dict(values), step)), lambda: None
    elif name == "comet":
        import comet_ml

        config = comet_ml.ExperimentConfig(auto_output_logging=False, log_env_details=False, log_code=False)
        experiment = comet_ml.start(online=False, experiment_config=config)
        yield (lambda values, step: experiment.log_metrics(dict(values), step=step)), experiment.flush
        experiment.end()
    elif name == "mlflow":
        import mlflow

        with mlflow.start_run():
            yield (
                (lambda values, step: mlflow.log_metrics(dict(values), step, synchronous=False)),
                mlflow.flush_async_logging,
            )
    elif name == "trackio":
        import trackio

        quiet = dict.fromkeys(("embed", "auto_log_gpu", "auto_log_cpu", "capture_console"), False)
        run = trackio.init("peer", **quiet)

        def write_queued() -> None:  # it has no public flush
            with run._client_lock:
                run._flush_queues_inline()

        yield run.log, write_queued
        run.finish()
    else:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(f"board-{time.time_ns()}") as writer:
            yield (
                (lambda values, step: [writer.add_scalar(k, v, step) for k, v in values.items()]),
                writer.flush,
            )
