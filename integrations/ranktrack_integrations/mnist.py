"""The MNIST command, and the data and model that the examples share with it.

`main` checks the options, and either trains as one rank or starts itself again under torchrun.
"""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from typing import Any

import click
import torch
from torch import nn

from ranktrack import TrackerError, make_tracker
from ranktrack_integrations import Diagnose, WatchModel, default_hooks, fit, process_group
from ranktrack_integrations._trainer.launch import find_layout
from ranktrack_integrations._trainer.mnist_data import DATASETS, load_data
from ranktrack_integrations._trainer.mnist_faults import FAULTS, FEWEST_RANKS, Fault
from ranktrack_integrations._trainer.mnist_hooks import LogMistakes

__all__ = ["load_data", "main", "make_model"]

_COUNT = click.IntRange(min=1)
_PROJECT_VARIABLES = (
    "RANKTRACK_PROJECT",
    "COMET_PROJECT_NAME",
    "WANDB_PROJECT",
    "MLFLOW_EXPERIMENT_NAME",
    "MLFLOW_EXPERIMENT_ID",
)
"""The project is "mnist" unless one of these names another."""


def make_model() -> nn.Module:
    """Returns a small convolutional network from 1x28x28 images to ten scores."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(800, 64),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(64, 10),
    )


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.option(
    "--nproc", type=_COUNT, help="Start this many ranks here. Leave out under torchrun, mpirun, srun."
)
@click.option("--epochs", type=_COUNT, default=3, help="The total, including those done before a resume.")
@click.option("--batch-size", type=_COUNT, default=32, help="Per rank.")
@click.option(
    "--lr",
    type=click.FloatRange(min=0, min_open=True),
    default=0.003,
    help="Adam's rate in the first epoch. It shrinks by a fifth each epoch.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**63 - 1),
    default=0,
    metavar="INTEGER",
    help="For the weights, the shuffling and dropout.",
)
@click.option(
    "--data",
    type=click.Choice(DATASETS),
    default="sample",
    help="`sample` is 5,000 digits, split 4,000 to 1,000, and needs no download.",
)
@click.option(
    "--data-dir", type=click.Path(file_okay=False), default="data", help="Where downloads are kept."
)
@click.option(
    "--mirror",
    metavar="URL",
    help="Download the data's four .gz files from here, with no check of their MD5 sums.",
)
@click.option(
    "--watch", type=_COUNT, metavar="STEPS", help="Log each layer's weights and gradients this often."
)
@click.option(
    "--fault",
    type=click.Choice(list(FAULTS)),
    help="Give the job this fault, to see it found. All but a slowdown and a divergence are the last rank's. "
    f"Starts {FEWEST_RANKS} ranks by default.",
)
def main(nproc: int | None, **options: Any) -> None:
    """Train on MNIST with DistributedDataParallel, and track the run.

    RANKTRACK_BACKEND chooses where it goes: comet, wandb, mlflow or tensorboard. It is always kept
    in ./runs too. RANKTRACK_RUN_ID continues an earlier run from its last checkpoint, so a new --lr
    then has no effect.

    It joins torchrun, mpirun or srun, and uses NCCL if each rank can have a GPU of its own, and otherwise
    gloo. For mpirun on several nodes, add `-x MASTER_ADDR=HOST` with the host of rank 0. The GPU path, MPICH,
    and mpirun or srun over several nodes have not been tested.
    """
    try:
        launched_ranks = find_layout(os.environ).size
        if nproc and launched_ranks > 1:
            raise click.UsageError("A launcher has already started several ranks: leave out --nproc.")
        if options["fault"]:
            if not nproc and launched_ranks == 1:
                nproc = FEWEST_RANKS
            if (nproc or launched_ranks) < FEWEST_RANKS:
                raise click.UsageError(f"--fault needs at least {FEWEST_RANKS} ranks, for one to stand out.")
        if nproc and nproc > 1:
            _start_ranks(nproc, options)
        else:
            _train(**options)
    except (TrackerError, ModuleNotFoundError) as error:
        raise click.ClickException(str(error)) from error


def _train(
    epochs: int,
    batch_size: int,
    lr: float,
    seed: int,
    data: str,
    data_dir: str,
    mirror: str | None,
    watch: int | None,
    fault: str | None,
) -> None:
    """Trains as one rank of the job."""
    train_data, val_data = load_data(data, data_dir, mirror=mirror)
    project = None if any(map(os.environ.get, _PROJECT_VARIABLES)) else "mnist"
    with process_group() as device, ExitStack() as stack:
        torch.manual_seed(seed)
        model = make_model().to(device)
        # The optimizer comes before the tracker because it imports much of torch, which on a busy machine
        # would look like a stall.
        optimizer = torch.optim.Adam(model.parameters(), lr)
        tracker = stack.enter_context(make_tracker(project=project, params={"data": data}))
        hooks = [LogMistakes(tracker), *default_hooks(tracker)]
        if watch:
            hooks.append(WatchModel(tracker, watch))
        faulty = Fault(fault, train_data, model) if fault else None
        if faulty:
            tracker.log_params({"fault": fault})
            hooks.append(faulty)
        if fault == "drift":
            hooks = [hook for hook in hooks if not isinstance(hook, Diagnose)]
        fit(
            model,
            optimizer,
            faulty or train_data,
            val_data,
            epochs=epochs,
            batch_size=batch_size,
            hooks=hooks,
            scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
            loss_fn=faulty.loss if faulty else nn.functional.cross_entropy,
            seed=seed,
        )


def _start_ranks(nproc: int, options: dict[str, Any]) -> None:
    """Runs this command under torchrun, on loopback and on a free port."""
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    launch = (
        f"--nproc-per-node {nproc} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
    try:
        run(parse_args([*launch.split(), "--module", "--", "ranktrack_integrations.mnist", *flags]))
    except ChildFailedError:
        sys.exit(1)  # The rank has printed its own error.
    except SignalException as error:
        sys.exit(128 + error.sigval)  # A shell reports a signal in this way.


if __name__ == "__main__":
    main()
