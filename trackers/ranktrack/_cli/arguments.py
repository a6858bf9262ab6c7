"""Arguments, help and exit codes. Each command imports its own work, so that none waits for another's."""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ranktrack._delivery import registry
from ranktrack._journal.layout import runs_folder
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import say

_RUN = "RUN is a run's folder, its id or name, a unique prefix of the id, or `latest`."


class ProgramReady(Exception):
    """Leaves click, with a program that is ready to run."""

    def __init__(self, run_program: Callable[[], None]) -> None:
        self.run_program = run_program


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (TrackerError, OSError) as error:
            say(str(error))
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def _remember_dir(context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value:
        context.meta["ranktrack.dir"] = value  # shared by the group and its command


def _root() -> Path:
    return runs_folder(click.get_current_context().meta.get("ranktrack.dir"))


def _find(run: str, *, by_beginning: bool = True) -> Path:
    from ranktrack._journal.read.search import (
        find_run,  # It loads NumPy, which `run` must leave to its script.
    )

    return find_run(run, _root(), by_beginning=by_beginning)


def _find_all(runs: tuple[str, ...]) -> list[Path]:
    return [_find(run) for run in runs]


def _picture(_context: click.Context, _: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg"):
        raise click.BadParameter("the name must end in .png or .svg")
    return path


def _backends(_context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> list[str]:
    try:
        names = registry.names(",".join(values))
    except TrackerError as error:
        raise click.BadParameter(str(error)) from error
    if set(registry.NOT_BACKENDS).intersection(names) or (values and not names):
        raise click.BadParameter(f"choose from {', '.join(sorted(registry.installed()))}")
    return list(dict.fromkeys(names))


def _local_rank(flag: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """DeepSpeed and torch.distributed.launch put this flag before all others. It is meant for the script."""

    def remember(context: click.Context, _: click.Parameter, value: str | None) -> None:
        if value is not None:
            context.meta["ranktrack.local_rank"] = (f"{flag}={value}",)

    name = "underscore" if "_" in flag else "hyphen"
    return click.option(flag, name, hidden=True, expose_value=False, callback=remember)


_dir = click.option(
    "--dir",
    metavar="FOLDER",
    expose_value=False,
    callback=_remember_dir,
    help="Where the runs are. Default: RANKTRACK_DIR, or ./runs.",
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_metric = click.option(
    "-m",
    "--metric",
    "patterns",
    metavar="PATTERN",
    multiple=True,
    help="Only these metrics, such as val/loss or 'system/*'. Repeatable.",
)
_plot = click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_picture,
    help="Also save the curves as a .png or .svg file.",
)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]}, epilog=_RUN)
@_dir
@_local_rank("--local_rank")
@_local_rank("--local-rank")
@click.version_option(package_name="ranktrack")
def ranktrack() -> None:
    """Track a script with no edit, look at runs, find the rank at fault, and deliver runs to a backend."""
    if click.get_current_context().invoked_subcommand != "run":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # under `| head`, end as quietly as `cat` does
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")


@ranktrack.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for `python -m`.")
@click.option(
    "--backend",
    metavar="NAME,...",
    help="mlflow, wandb, comet, tensorboard or local. Default: wandb if the script calls it, else local.",
)
@click.option("--project", metavar="NAME", help="In place of wandb.init's.")
@click.option("--name", metavar="NAME", help="The run's name, in place of wandb.init's.")
@click.option("--group", metavar="NAME", help="In place of wandb.init's.")
@click.option("--tags", metavar="TAG,...", help="Added to the script's.")
@click.option("--run-id", metavar="ID", help="One that exists continues that run.")
@click.option("--mode", metavar="MODE", help="online, offline or disabled.")
@click.option("--rank", type=click.IntRange(0), metavar="N", help="The global rank, if no launcher says it.")
@click.option("--no-taps", is_flag=True, help="Leave the script's W&B and SummaryWriter calls alone.")
@_dir
@click.argument("script")
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def run(
    script: str,
    arguments: tuple[str, ...],
    is_module: bool,
    rank: int | None,
    no_taps: bool,
    **settings: str | None,
) -> None:
    """Run an unchanged script, with a tracker on every rank.

    \b
      ranktrack run --backend mlflow train.py --its --own --flags
      torchrun --nproc-per-node 8 -m ranktrack run train.py

    The run gets each rank's output, the crashing rank's traceback, system
    metrics, findings, and what the script logs to W&B or a SummaryWriter.
    SCRIPT is a file, or a Python program on PATH.
    Options go before SCRIPT. Each from --backend to --mode sets its variable,
    such as RANKTRACK_BACKEND.
    """
    from ranktrack_integrations._run.launcher import prepare
    from ranktrack_integrations._run.program import find_script

    if not is_module:
        try:
            script = find_script(script)
        except TrackerError as error:
            raise click.UsageError(f"{error}.") from None
    meta = click.get_current_context().meta
    arguments = (*meta.get("ranktrack.local_rank", ()), *arguments)
    settings["dir"] = meta.get("ranktrack.dir") and str(_root())
    os.environ.update({f"RANKTRACK_{name.upper()}": value for name, value in settings.items() if value})
    raise ProgramReady(
        prepare(script, arguments, is_module=is_module, root=_root(), rank=rank, taps=not no_taps)
    )


@ranktrack.command()
@click.option(
    "--where",
    metavar="EXPR",
    multiple=True,
    help="Only runs that meet NAME OP VALUE, with =, !=, <, <=, > or >=. Repeatable.",
)
@click.option("--sort", metavar="NAME,...", multiple=True, help="Sort by these; -NAME descends.")
@click.option("--columns", metavar="NAME,...", multiple=True, help="Show these, such as 'lr,val/*'.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@_json
@_dir
def ls(
    where: tuple[str, ...], sort: tuple[str, ...], columns: tuple[str, ...], as_csv: bool, as_json: bool
) -> None:
    """List, filter and sort the runs. By default the oldest is first.

    \b
      ranktrack ls --where 'lr<0.01' --where tag=base --sort=-val/acc

    A NAME is a param, a metric (its last value), KEY.best, or one of id, name,
    project, group, tag, parent, status, started, duration, ranks and step.

    STATUS is "stalled" for a live run that has stopped making progress.
    UNSENT names the backends that do not have the whole run yet.
    """
    from ranktrack._cli.commands import ls as listing

    if as_csv and as_json:
        raise click.UsageError("choose either --csv or --json.")
    listing.ls(_root(), where, sort, columns, as_json=as_json, as_csv=as_csv)


@ranktrack.command(epilog=_RUN)
@click.argument("run")
@_metric
@click.option("-f", "--follow", is_flag=True, help="Keep it live until the run ends. q quits.")
@click.option("--console", is_flag=True, help="Print the log of all ranks instead.")
@click.option("--table", metavar="KEY", help="Print this table's latest rows instead.")
@click.option("--rows", type=click.IntRange(1), metavar="N", help="With --table: how many. Default: 10.")
@_plot
@_json
@_dir
def show(
    run: str,
    patterns: tuple[str, ...],
    follow: bool,
    console: bool,
    table: str | None,
    rows: int | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Show a run's params, curves, tables, findings and ending."""
    from ranktrack._cli.commands import show as showing

    if console and (patterns or plot or as_json):
        raise click.UsageError("--console prints only the log: leave out --metric, --plot and --json.")
    if table is not None and (patterns or plot or follow or console):
        raise click.UsageError(
            "--table prints only rows: leave out --metric, --plot, --follow and --console."
        )
    if table is not None:
        showing.table(_find(run), table, rows or 10, as_json)
    elif rows:
        raise click.UsageError("--rows needs --table, to say which table.")
    elif console:
        showing.log(_find(run), follow)
    else:
        showing.show(_find(run), patterns, follow=follow, as_json=as_json, plot=plot)


@ranktrack.command(epilog=_RUN)
@click.argument("run")
@_json
@_dir
def why(run: str, as_json: bool) -> None:
    """Say which rank hangs, lags or diverges, and where.

    It prints the findings, the likeliest cause first, and the stacks of a
    live, failed or killed run. It needs only the run's folder. A run with
    diagnose=False or RANKTRACK_DIAGNOSE=0 has neither.
    """
    from ranktrack._cli.commands import why as explaining

    explaining.why(_find(run), as_json)


@ranktrack.command(epilog=_RUN)
@click.argument("run")
@click.option(
    "--key", metavar="KEY", help="Instead, which ranks had this metric's lowest and highest values."
)
@click.option("--step", type=int, metavar="N", help="With --key: only this step.")
@_json
@_dir
def ranks(run: str, key: str | None, step: int | None, as_json: bool) -> None:
    """Show each rank's step, and where its time goes.

    IDLE is the time since a rank made progress, SILENT since rank 0 heard from
    it, and WAITS its share of time in collectives and backward passes. A large
    job has a row per host, after the ranks that stand out.
    """
    if key is not None:
        from ranktrack._cli.commands import ranks as rank_extremes

        rank_extremes.extremes_of_key(_find(run), key, step, as_json)
    elif step is not None:
        raise click.UsageError("--step needs --key, to say which metric.")
    else:
        from ranktrack._cli.commands import ranks as rank_table

        rank_table.ranks(_find(run), as_json)


@ranktrack.command(epilog=_RUN)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@_metric
@_plot
@_dir
def compare(runs: tuple[str, ...], patterns: tuple[str, ...], plot: Path | None) -> None:
    """Show the params that differ, and the curves overlaid."""
    from ranktrack._cli.commands import compare as comparing

    comparing.compare(_find_all(runs), patterns, plot)


@ranktrack.command(epilog=_RUN)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@_metric
@click.option("--table", metavar="KEY", help="Print this table's rows instead.")
@click.option("--abandoned", is_flag=True, help="Also print the points that a rewind has abandoned.")
@_json
@_dir
def export(
    runs: tuple[str, ...], patterns: tuple[str, ...], table: str | None, abandoned: bool, as_json: bool
) -> None:
    """Print every point as CSV: key,step,value,time.

    With several runs, a first column has each run's id.
    """
    from ranktrack._cli.commands import export as exporting

    if table is None:
        exporting.points(_find_all(runs), patterns, as_json, with_abandoned=abandoned)
    elif patterns:
        raise click.UsageError("--table prints no points: leave out --metric.")
    else:
        exporting.table(_find_all(runs), table, as_json)


@ranktrack.command(epilog=_RUN)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--to",
    metavar="BACKEND",
    multiple=True,
    callback=_backends,
    help="comet, wandb, mlflow, tensorboard or a plugin; repeat it or use commas. "
    "Default: the backends that the run named.",
)
@_dir
def sync(runs: tuple[str, ...], to: list[str]) -> None:
    """Deliver offline or unfinished runs to their backends.

    It can be interrupted, and goes on from where it was. Servers and keys
    come from the vendors' own variables, such as MLFLOW_TRACKING_URI.
    """
    from ranktrack._cli.commands import sync as syncing

    sys.exit(syncing.sync(runs, _root(), to))


@ranktrack.command(epilog=_RUN)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--force", is_flag=True, help="Also delete runs that are live or not delivered.")
@_dir
def rm(runs: tuple[str, ...], yes: bool, force: bool) -> None:
    """Delete run folders, after asking.

    Backends keep their copies, except for files in the run folder, such as TensorBoard's. With --yes, the
    beginning of an id is not enough.
    """
    from ranktrack._cli.commands import rm as removing

    removing.rm([_find(run, by_beginning=not yes) for run in runs], asks=not yes, force=force)


@ranktrack.command()
@_dir
def doctor() -> None:
    """Check the rank, settings, SDKs, keys and run folder.

    Start it as you start training, such as `srun ranktrack doctor`. It
    contacts no server, and never prints a key.
    """
    from ranktrack._cli.commands import doctor as checking

    sys.exit(checking.doctor(_root()))
