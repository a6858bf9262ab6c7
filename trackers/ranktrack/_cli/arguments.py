"""The commands' arguments, help and exit statuses.

The help is the reference for every flag, column and JSON field. Each command imports its own work, so that
none waits for another's imports, and so that `run` leaves NumPy for its script to load.
"""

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
from ranktrack._journal import attached
from ranktrack._journal.layout import runs_folder
from ranktrack._model.records import TrackerError
from ranktrack._runtime.warnings import say

_ABOUT_RUN = """\
RUN is tried as a run's folder, `latest`, an id, a name, and a unique prefix of an id, in that order. `latest`
is the newest run; resuming an older one does not change that.
"""

_ABOUT_OVERVIEW_JSON = """\
\b
Fields of --json:
  id, name, project, tags, dir, world_size, last_step, unsent
                As in the table of `ls`.
  status        running, finished, failed or killed.
  stalled_for   Seconds, if a running run has stalled. Else null.
  started       Unix time.
  duration      Seconds."""

_ABOUT_FINDINGS_JSON = """\
  findings      The fields of each Finding, in the order of `why`.
  suspect       The finding that led up to a failure or kill, or null. It
                never names other ranks than the cause does.
  cause         Why the last attempt failed or was killed, or null.
    rank, host  The first rank at fault. Null if none is singled out.
    ranks       All ranks at fault.
    reason      exception, cuda_error, gpu_memory, host_memory, disk_full,
                native_crash, collective_timeout, signal, aborted or lost.
    where       The line of your code, or null.
    restart_helps
                True, false, or null if that is not known.
    text, text_rank, time
                The traceback or last words, whose they are, and when.
    explanation The sentences of `why`.
  attempts      For each start: number, status, started, ended (null while
                it runs), provenance and cause."""

_ABOUT_ROLES_JSON = """\
  roles         For each attached process: role, process (as in eval.1), dir,
                status, stalled_for, world_size, last_step, params, findings,
                suspect, cause, attempts and ranks, as for the training;
                console, its last 20 lines; and silent_for, the seconds since
                a frozen one reported, or null."""

_ABOUT_RANKS_JSON = """\
  ranks         For every rank: rank, suspect, host, state, step, idle,
                silence, waiting, distance {key, share}, places, phases,
                loss and step_seconds, as in the columns of `ranks`; the
                optimizer_step of those two; and where, stack and
                collective, as they were stack_age seconds ago, or before
                the end.
                The state of a rank without a tracker is "absent".
  ranks_time    When rank 0 saved them.
  ranks_stale   Whether rank 0 has stopped saving them."""

_MAIN_EPILOG = f"""{_ABOUT_RUN}
Reading needs no account, imports no torch, and works on runs that are still being written. Control
characters in names, params and logs are spelt out, as in \\x1b. NO_COLOR and COLUMNS apply.

\b
Exit status:
  0    Done, whatever the status of the run.
  1    An unknown run or name, a bad condition, something not delivered or
       not deleted, or a problem found by `doctor`.
  2    Wrong arguments.
  130, 143, 141
       Ctrl-C, SIGTERM, a closed pipe.
`run` exits with its script's status.
"""

_LS_EPILOG = f"""\
\b
A NAME is looked up in this order:
  a field       id, name, project, group, tags or tag, parent (ID@STEP),
                status, started, duration (seconds), world_size or ranks,
                last_step or step, dir
  a param       lr, opt.name, 'batch size', or in full params.lr
  a metric      val/loss (its last value), val/loss.best (as in `show`),
                any other value of the summary, or in full summary.lr

If a name has two meanings, a line on stderr says which was taken. A metric comes before a param that is never
a number, such as loss="mse", unless you compare with a text.

\b
Conditions, which are never evaluated as code:
  lr<1e-2, seed=1   Numbers, even if a param holds them as text. NaN is
                    neither less nor greater.
  loss=nan, amp=true, betas=[0.9,0.95]
                    NaN, a boolean, a whole list.
  tag=base          A list that has the item.
  name=trial-*      A shell pattern. Quoted text is literal: name="a*b".
  group=none        The runs that lack it.
  opt.name!=adam    All runs that = does not match, also those that lack it.
  started>2026-12-24T18:30
                    By local time; a date is enough.
  "a<b"=1           A name with an operator in it.

\b
Columns:
  STATUS   running, or how it ended; during a stall, as in "stalled 3m07s".
           From another host, a dead job can take a minute to show.
  TIME     From the first start to the end, with the gaps between attempts.
  STEP     The highest last step of any metric, without abandoned points,
           system metrics and phases.
  UNSENT   The backends that lack part of the run. While it runs, all do.

A narrow terminal drops columns and shortens texts, but never a number. Piped output is complete.

{_ABOUT_OVERVIEW_JSON}
  group, params, summary
                --columns narrows the last two.
"""

_SHOW_EPILOG = f"""{_ABOUT_RUN}
The table of metrics has at most 50 rows, with the phases last. Its figures are exact, and ignore abandoned
points. BEST follows define_metric. Without that it is guessed from the key's last word, skipping words such
as val and mean: the lowest for val/loss or eval_ppl, the highest for val/acc1 or reward/mean, and none for lr
or loss_scale.

Without --metric, four curves are drawn: losses first, then scores. Phases and x axes are drawn only when
asked for, or if there is nothing else. A line breaks between attempts and where the step goes back, and
abandoned points are grey, or dotted without colours. A key with its own x axis is drawn against it. A curve
of over 2,000 points keeps the lowest and highest value in each of 1,000 columns, so a spike stays visible.
NaN and infinite values are counted in its title.

For histograms and tables, only the last 16 MiB of the journal are read. In a longer one, an older histogram
has figures only if --metric names it, and after a rewind ROWS and STEP include abandoned rows.

{_ABOUT_OVERVIEW_JSON}
  group, notes, params, summary, provenance, annotated, references
  parent        [id, step] of a fork, or null.
  metrics       By key, system/ too: count; x, the key of its x axis or
                null; and last, min, max and best, as {{step, value}} or null.
  tables, histograms
                By key: last_step, a table's rows, and with_abandoned if
                those figures include abandoned data.
  artifacts, images, media
                The path of the latest under each name.
  versions      By name, a list of {{version, step, aliases, abandoned}}.
  inputs        A list of [run id, name, version], from use_artifact.
  links         By backend: a URL, or the command that opens the run.
{_ABOUT_FINDINGS_JSON}
{_ABOUT_ROLES_JSON}
  goodput       share, of training in the time that was not paused; seconds,
                in the parts below, which add up to duration; and lost, a
                list of {{attempt, reason, seconds}} with what each failure or
                kill cost. A moment counts in the first part that applies,
                and a fork counts none of its parent's time.
    paused      Between attempts, after one that finished or got Ctrl-C.
    stalls      From the last progress before a stall to its resolution, or
                to the end of the attempt.
    restarts    From a failed or killed attempt's last step to the next
                make_tracker.
    startup     From make_tracker to the first optimizer step. If none is
                seen, to one interval of logging before the first point.
    abandoned   Steps beyond the one from which a later attempt went on.
    training    All the rest, also evaluations and checkpoints.
  wall_time     The same seconds in four parts: training has startup too,
                and restarts has paused.
"""

_WHY_EPILOG = f"""{_ABOUT_RUN}
\b
Unresolved findings come before resolved ones, and the last attempt's before
earlier ones. Within that, the order is:
  1. Versions and params that differ.
  2. NaNs, spikes, divergences, outliers and other mismatches, by when each
     began.
  3. Stalls. Those that are over share one line.
  4. Stragglers, and then slowdowns of the whole job.
Findings that differ only in their key are shown as one.

After a failure or a kill it begins with the first rank that failed, the reason, the line, and whether a
restart can help. It leaves out the stalls in which the others then waited for that rank. The last earlier
attempts get a line each.

If there is room, it lists what the last attempt has watched with no finding, and what it could not watch:
each rank's own loss and its gradient of one parameter, the replicas, the pace, and the logged values. It
never says that nothing is wrong after a failure or a kill, nor after a spike or a NaN that has passed.

Among the stacks, suspects come first, with up to ten frames, and ranks with equal stacks are grouped. Rank 0
saves them every 5 s (33 s at 16,384 ranks), and at once for a finding. Each is marked with its age. From
another host, a run whose rank 0 has been frozen for a minute reads as failed.

{_ABOUT_OVERVIEW_JSON}
{_ABOUT_FINDINGS_JSON}
{_ABOUT_ROLES_JSON}
  watched       A list of {{name, state, text}}. The state is healthy,
                troubled or unwatched, and the text says how much was seen.
  changes       For a resumed attempt that failed: the commit, files, versions and params that differ from
                those of the last good attempt, whose number is `since`. Otherwise null.
  error_after_finish
                The error of a launched script that failed after it had
                finished the run, or null.
{_ABOUT_RANKS_JSON}
"""

_RANKS_EPILOG = f"""{_ABOUT_RUN}
\b
Columns, of which empty ones are left out:
  RANK          ! marks the suspect of an unresolved finding. * marks a rank
                that is unlike the rest, which is only a hint.
  STATE         starting, working, waiting for others, blocked by its own GPU
                or backward pass, finished, failed or killed. A rank that does
                not answer is silent, unless another on its node finds that it
                holds GIL, or is stopped, dead or cut off.
  STEP          Its last step. Ranks report at different moments, so they
                differ a little in a healthy job.
  IDLE          The time since its last progress, such as a collective.
  SILENT        The time since rank 0 heard from it.
  WAITS         Its share of recent time in waiting for other ranks. A
                straggler's is low.
  FROM MEDIAN   The key in which it is furthest from the ranks' median, and
                by what share of the median.
  TIME GOES TO  The shares of recent time in lines of code and in phases.
  LOSS          Its own loss at its latest optimizer step, whether it logs or
                not: the sum of the scalars on which it called backward.
  STEP TIME     The time from its previous optimizer step to that one.

Beside those two is the curve of the last attempt, for the first optimizer that is still in use. Each bar is
the highest value of its steps, so no spike is hidden. All ranks share one scale, which is logarithmic if all
values are positive. An x is a NaN or infinity, and a dot a value that is not known. Above 32 ranks, each
step keeps only the median, the range, and the 16 ranks that are suspects or furthest from the median.

With more than 16 ranks, only the marked ones get their own row. Then each host has a row, with its commonest
state, lowest step, median wait and otherwise its worst values. If there are too many hosts, those that wait
longest share the last row. For a run that was not diagnosed, the exit status is 1.

{_ABOUT_OVERVIEW_JSON}
{_ABOUT_RANKS_JSON}
{_ABOUT_ROLES_JSON}
  curves        One for each attempt and optimizer, in up to 1,000 points of
                equally many steps.
    began, optimizer
                The attempt's Unix time, and the optimizer's number.
    steps, logged_steps, times
                Each point's first optimizer step, the step that had last
                been logged by then, and its Unix time.
    loss, seconds
                low, median and high over all ranks; and ranks, a list of
                {{rank, values}} for up to 32, which are the suspects and
                those that rose furthest. A point has the highest value of
                its steps as a float32, and low the lowest. A loss that was
                not finite is "Infinity", and an unknown value is null.

\b
Fields of --json with --key:
  key           The metric.
  ranks         A list of {{rank, lowest, highest}}, as counts.
  points        A list of {{step, value, lowest, highest}}, with ranks or null.
"""


_HOSTS_EPILOG = """\
An incident is an attempt in which a host held a suspect for a reason that can be the machine's: a GPU that
reported a fault (gpu_fault), another CUDA error, a native crash, an I/O error, a rank that was lost or hung,
or a straggler that alerted. It counts once, however many of these it had.

A repeat offender is a host whose GPUs reported faults in two attempts, or that held more suspects than chance
explains: faults on random ranks would mark some host one time in four at most. A host's commonest rank number
counts once if it is 0 or has been a suspect elsewhere too, since a bug may follow it. So does a run on a
single host. The only host there is, is never a repeat offender.

\b
Fields of --json, for each host:
  host, attempts, incidents, is_repeat_offender
  reasons       The number of incidents by reason.
  ranks         The rank numbers of its suspects.
"""


class ProgramReady(Exception):
    """Leaves click, with the user's program ready to run."""

    def __init__(self, run_program: Callable[[], None]) -> None:
        self.run_program = run_program


class _CommandGroup(click.Group):
    """Turns errors into messages and exit statuses, and lists the commands in the order of this file."""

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
    """Stores --dir where the group and its command both see it, so that it may come before or after."""
    if value:
        context.meta["ranktrack.dir"] = value


def _root() -> Path:
    """Returns the folder that holds the runs."""
    return runs_folder(click.get_current_context().meta.get("ranktrack.dir"))


def _find(run: str, *, by_beginning: bool = True) -> Path:
    from ranktrack._journal.read.search import find_run

    return find_run(run, _root(), by_beginning=by_beginning)


def _find_part(run: str, role: str | None) -> Path:
    """Returns the run's folder, or that of the attached process which --role names."""
    folder = _find(run)
    if role is None:
        return folder
    parts = attached.folders(folder)
    found = [part for part in parts if attached.role_of(part) == role]
    found = found or [part for part in parts if part.name == role]
    if not found:
        roles = sorted({attached.role_of(part) or "" for part in parts})
        raise TrackerError(
            f"the run has no role {role!r}. Among its roles: {', '.join(roles[:10]) or 'none'}"
        )
    if len(found) > 1:
        from ranktrack._cli.render.roles import urgency
        from ranktrack._cli.runs import RunDetails

        found.sort(key=lambda part: urgency(RunDetails(part)))
        say(f"{role} has {len(found):,} processes: this is {found[0].name}; --role {found[1].name} is next")
    return found[0]


def _find_all(runs: tuple[str, ...]) -> list[Path]:
    return [_find(run) for run in runs]


def _checked_picture(_context: click.Context, _: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg"):
        raise click.BadParameter("the name must end in .png or .svg")
    return path


def _checked_backends(_context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> list[str]:
    try:
        names = registry.names(",".join(values))
    except TrackerError as error:
        raise click.BadParameter(str(error)) from error
    if set(registry.NOT_BACKENDS).intersection(names) or (values and not names):
        raise click.BadParameter(f"choose from {', '.join(sorted(registry.installed()))}")
    return list(dict.fromkeys(names))


def _local_rank_option(flag: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a hidden option that is passed on to the script of `run`.

    DeepSpeed and torch.distributed.launch put this flag before all others.
    """

    def remember(context: click.Context, _: click.Parameter, value: str | None) -> None:
        if value is not None:
            context.meta["ranktrack.local_rank"] = (f"{flag}={value}",)

    name = "underscore" if "_" in flag else "hyphen"
    return click.option(flag, name, hidden=True, expose_value=False, callback=remember)


def _metric_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    help += " A shell pattern, such as val/loss or 'system/*'. Repeatable."
    return click.option("-m", "--metric", "patterns", metavar="PATTERN", multiple=True, help=help)


_dir_option = click.option(
    "--dir",
    metavar="FOLDER",
    expose_value=False,
    callback=_remember_dir,
    help="Where the runs are; before or after the command. Default: RANKTRACK_DIR, or ./runs.",
)
_json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    help='Print JSON, with the strings "NaN", "Infinity" and "-Infinity" for those values.',
)
_role_option = click.option(
    "--role", metavar="NAME", help="Only this attached role, or one of its processes, such as rollout.17."
)
_plot_option = click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_checked_picture,
    help="Also save the curves as a .png or .svg file.",
)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]}, epilog=_MAIN_EPILOG)
@_dir_option
@_local_rank_option("--local_rank")
@_local_rank_option("--local-rank")
@click.version_option(package_name="ranktrack")
def ranktrack() -> None:
    """Track a script with no edit, look at runs, find the rank at fault, and deliver runs to a backend."""
    if click.get_current_context().invoked_subcommand != "run":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Under `| head`, it ends as quietly as `cat` does.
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
@click.option("--attach", metavar="RUN", help="Add to this live or ended run, in place of starting one.")
@click.option("--role", metavar="NAME", help="With --attach: what this is, such as eval. Default: attached.")
@click.option("--mode", metavar="MODE", help="online, offline or disabled.")
@click.option("--code", metavar="WHERE", help="local keeps the code for `ranktrack diff`; or upload, or off.")
@click.option(
    "--abort-on",
    metavar="KIND[:SECONDS],...",
    help="End every rank once such a finding has lasted so long, as in stall:300,nonfinite.",
)
@click.option(
    "--rank",
    type=click.IntRange(0),
    metavar="N",
    help="The global rank, if no launcher says it. With 0, independent tasks get their backends at once.",
)
@click.option(
    "--no-taps",
    is_flag=True,
    help="Leave the script's W&B and SummaryWriter calls alone. The run still gets all the rest.",
)
@_dir_option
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

    The run gets each rank's output, the crashing rank's traceback, system metrics, findings, and what the
    script logs to W&B or a SummaryWriter. SCRIPT is a file, or a Python program on PATH. The exit status is
    the script's.

    Options go before SCRIPT. They win over the arguments of its wandb.init, but not over those of its
    make_tracker. Each from --backend to --abort-on sets its variable, such as RANKTRACK_BACKEND. The folder
    of the runs is fixed at the launch, even if the script changes its directory.
    """
    from ranktrack_integrations._run.launcher import prepare
    from ranktrack_integrations._run.program import find_script

    if not is_module:
        try:
            script = find_script(script)
        except TrackerError as error:
            raise click.UsageError(f"{error}.") from None
    attach = settings["attach"] or os.environ.get("RANKTRACK_ATTACH")
    if attach and settings["run_id"]:
        raise click.UsageError("--run-id continues a run, and --attach adds to one: give only one.")
    if settings["role"] and not attach:
        raise click.UsageError("--role needs --attach, to say which run.")
    meta = click.get_current_context().meta
    arguments = (*meta.get("ranktrack.local_rank", ()), *arguments)
    settings["dir"] = str(_root()) if "ranktrack.dir" in meta else None
    os.environ.update({f"RANKTRACK_{name.upper()}": value for name, value in settings.items() if value})
    raise ProgramReady(
        prepare(script, arguments, is_module=is_module, root=_root(), rank=rank, taps=not no_taps)
    )


@ranktrack.command(epilog=_LS_EPILOG)
@click.option(
    "--where",
    metavar="EXPR",
    multiple=True,
    help='Only runs that meet NAME OP VALUE, with =, ==, !=, <, <=, > or >=. Repeat it for "and"; there is '
    'no "or".',
)
@click.option(
    "--sort",
    metavar="NAME,...",
    multiple=True,
    help="Sort by these; -NAME descends. In both directions numbers come first, then texts, NaN, and runs "
    "without the value.",
)
@click.option(
    "--columns",
    metavar="NAME,...",
    multiple=True,
    help="Show these, such as 'lr,val/*'; shell patterns match params and summary values. Default: the "
    "usual table, and the names in --where and --sort.",
)
@click.option(
    "--csv",
    "as_csv",
    is_flag=True,
    help="Print the rows of search_runs as CSV, with every digit, and escaped as by `export`.",
)
@_json_option
@_dir_option
def ls(
    where: tuple[str, ...], sort: tuple[str, ...], columns: tuple[str, ...], as_csv: bool, as_json: bool
) -> None:
    """List, filter and sort the runs. By default the oldest is first.

    \b
      ranktrack ls --where 'lr<0.01' --where tag=base --sort=-val/acc
    """
    from ranktrack._cli.commands.ls import list_runs

    if as_csv and as_json:
        raise click.UsageError("choose either --csv or --json.")
    list_runs(_root(), where, sort, columns, as_json=as_json, as_csv=as_csv)


@ranktrack.command(epilog=_SHOW_EPILOG)
@click.argument("run")
@_metric_option(
    "Only these metrics, histograms and tables, with up to 24 curves. The system's are otherwise hidden."
)
@click.option(
    "-f",
    "--follow",
    is_flag=True,
    help="Keep it live until the run and its roles end or you press q: the highest step and its age, steps "
    "a second over the last 30 s, open findings, and as many metrics and curves as fit. It needs 80 by 24 "
    "characters. Through a pipe, only the final result is printed.",
)
@click.option(
    "--console", is_flag=True, help="Print the log of all ranks instead; with --follow, until the run ends."
)
@click.option(
    "--table",
    metavar="KEY",
    help="Print this table's latest rows instead, never abandoned ones. With --json, they are a list of "
    "objects with whole cells.",
)
@click.option("--rows", type=click.IntRange(1), metavar="N", help="With --table: how many. Default: 10.")
@_role_option
@_plot_option
@_json_option
@_dir_option
def show(
    run: str,
    patterns: tuple[str, ...],
    follow: bool,
    console: bool,
    table: str | None,
    rows: int | None,
    role: str | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Show a run's params, curves, tables, findings and ending.

    It says what share of the time was training, and what each failure cost. A failed or killed run ends with
    the explanation of `why`, and the whole traceback.
    """
    from ranktrack._cli.commands.show import show_console, show_run, show_table

    if console and (patterns or plot or as_json):
        raise click.UsageError("--console prints only the log: leave out --metric, --plot and --json.")
    if table is not None and (patterns or plot or follow or console):
        raise click.UsageError(
            "--table prints only rows: leave out --metric, --plot, --follow and --console."
        )
    if table is not None:
        show_table(_find_part(run, role), table, rows or 10, as_json=as_json)
    elif rows:
        raise click.UsageError("--rows needs --table, to say which table.")
    elif console:
        show_console(_find_part(run, role), follow=follow)
    else:
        show_run(_find_part(run, role), patterns, follow=follow, as_json=as_json, plot=plot)


@ranktrack.command(epilog=_WHY_EPILOG)
@click.argument("run")
@_role_option
@_json_option
@_dir_option
def why(run: str, role: str | None, as_json: bool) -> None:
    """Say which rank failed, hangs, lags or diverges, and where.

    It prints the findings, the likeliest cause first, what was watched, and the stacks of a live, failed or
    killed run. A run with diagnose=False or RANKTRACK_DIAGNOSE=0 has none of these. It needs only the run's
    folder, prints at most 40 lines, and says what it left out.
    """
    from ranktrack._cli.commands.why import explain

    explain(_find_part(run, role), as_json=as_json)


@ranktrack.command(epilog=_RANKS_EPILOG)
@click.argument("run")
@click.option(
    "--key",
    metavar="KEY",
    help="Instead, count how often each rank had this metric's lowest and highest value, and name those "
    "ranks for the last ten points. It reads the whole journal.",
)
@click.option("--step", type=int, metavar="N", help="With --key: only this step.")
@_role_option
@_json_option
@_dir_option
def ranks(run: str, key: str | None, step: int | None, role: str | None, as_json: bool) -> None:
    """Show each rank's step, its own loss, and where its time goes."""
    from ranktrack._cli.commands.ranks import show_extremes, show_ranks

    if key is not None:
        show_extremes(_find_part(run, role), key, step, as_json=as_json)
    elif step is not None:
        raise click.UsageError("--step needs --key, to say which metric.")
    else:
        show_ranks(_find_part(run, role), as_json=as_json)


@ranktrack.command(epilog=_HOSTS_EPILOG)
@click.option(
    "--exclude",
    is_flag=True,
    help="Print only the repeat offenders, with commas, or an empty line. If sinfo answers, they are Slurm's "
    "names for them, without those that it does not know.",
)
@_json_option
@_dir_option
def hosts(exclude: bool, as_json: bool) -> None:
    """Count how often each host held a suspect, over all runs.

    \b
      sbatch --exclude="$(ranktrack hosts --exclude)" train.sh
    """
    from ranktrack._cli.commands.hosts import show_hosts

    if exclude and as_json:
        raise click.UsageError("choose either --exclude or --json.")
    show_hosts(_root(), exclude=exclude, as_json=as_json)


@ranktrack.command(epilog=_ABOUT_RUN)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@_metric_option("Only these metrics, with up to 24 curves. The system's are otherwise hidden.")
@_plot_option
@_dir_option
def compare(runs: tuple[str, ...], patterns: tuple[str, ...], plot: Path | None) -> None:
    """Show the params that differ, and the curves overlaid.

    The runs are numbered, and without colours each curve is drawn with its run's number. A custom x axis is
    used if all runs have the same one. Each metric's last value is shown too.

    Six runs fit side by side into 80 columns, and thirteen into 160; more get further tables. Floats get
    enough digits to tell the runs apart, and an ellipsis replaces a long prefix that all runs share.
    """
    from ranktrack._cli.commands.compare import compare_runs

    compare_runs(_find_all(runs), patterns, plot)


@ranktrack.command(epilog=_ABOUT_RUN)
@click.argument("run")
@click.argument("other", metavar="[RUN]", required=False)
@click.option(
    "--attempt", type=click.IntRange(1), metavar="N", help="The Nth attempt's code. Default: the last."
)
@_dir_option
def diff(run: str, other: str | None, attempt: int | None) -> None:
    """Print a run's code as a patch, or what differs between two runs.

    \b
      git checkout COMMIT && ranktrack diff RUN | git apply

    For one run, stdout gets the edits to its commit and the untracked modules that it imported, and stderr
    names the commit and the files that were not kept. Apply it at the top of the checkout.

    For two runs, it prints the params and versions that differ, and the patch from the first to the second.
    If their commits differ, run it in a checkout that has both.
    """
    from ranktrack._cli.commands.diff import print_differences, print_patch

    if other is None:
        print_patch(_find(run), attempt)
    elif attempt is None:
        print_differences(_find(run), _find(other))
    else:
        raise click.UsageError("--attempt is for one run. Of two, the last attempts are compared.")


@ranktrack.command(epilog=_ABOUT_RUN)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. By default it is ID.html, or comparison.html for several runs.",
)
@_dir_option
def report(runs: tuple[str, ...], output: Path | None) -> None:
    """Write a page that can be sent to a colleague.

    It is one HTML file, which needs no server and no network, and its path is printed. One run gets its
    findings, a map of its ranks against time, its curves and its details. Several runs are compared. This
    needs the extra ranktrack[report].
    """
    from ranktrack._cli.report import write_report

    print(write_report(_find_all(runs), output))


@ranktrack.command(epilog=_ABOUT_RUN)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@_metric_option("Only these metrics.")
@click.option(
    "--table",
    metavar="KEY",
    help="Print this table's rows instead: step, rank and its own columns. If one of those is named run, the "
    "runs' ids are in _run.",
)
@click.option("--abandoned", is_flag=True, help="Also print the points that a rewind has abandoned.")
@_json_option
@_dir_option
def export(
    runs: tuple[str, ...], patterns: tuple[str, ...], table: str | None, abandoned: bool, as_json: bool
) -> None:
    """Print every point as CSV: key,step,value,time.

    The points come key by key, the training's first and then each attached process's. The time is Unix time.
    With several runs, a first column, run, has their ids.

    In CSV, a list is written as JSON, and a text that begins with =, +, -, @ or ' gets a leading ', so that
    no spreadsheet takes it for a formula. --json prints a list of objects with the same fields, and leaves
    texts unchanged. In pandas, this gives a column for each key:

    \b
      pd.read_csv(file).pivot_table("value", "step", "key")
    """
    from ranktrack._cli.commands.export import export_points, export_table

    if table is None:
        export_points(_find_all(runs), patterns, as_json=as_json, with_abandoned=abandoned)
    elif patterns:
        raise click.UsageError("--table prints no points: leave out --metric.")
    else:
        export_table(_find_all(runs), table, as_json=as_json)


@ranktrack.command(epilog=_ABOUT_RUN)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--to",
    metavar="BACKEND",
    multiple=True,
    callback=_checked_backends,
    help="comet, wandb, mlflow, tensorboard or a plugin; repeat it or use commas. "
    "Default: the backends that the run named.",
)
@_dir_option
def sync(runs: tuple[str, ...], to: list[str]) -> None:
    """Deliver offline or unfinished runs to their backends.

    \b
      ranktrack sync latest
      ranktrack sync runs/* --to mlflow,wandb

    It sends only what a backend lacks, also from a copy of the folder. A run whose job died is closed as
    failed or killed. A live offline run is delivered as far as it has got, and stays open. A folder or file
    that is no run is skipped, which is an error only if no run was given at all.

    Servers and keys come from the vendors' own variables and files, such as MLFLOW_TRACKING_URI. The options
    of make_tracker are not stored, so give their equivalents, such as WANDB_ENTITY.

    Ctrl-C or SIGTERM waits up to 20 s to save its position, so that the same command goes on from there. A
    second Ctrl-C leaves at once, and some data may then appear twice.

    A failing call is tried four times. Then the other backends and runs go on, and the exit status is 1. So
    it is if a backend refuses some records, and `ls` then shows the run as unsent. A rate limit is shown and
    waited out. A backend that hangs is waited for until its SDK gives up.
    """
    from ranktrack._cli.commands.sync import sync_runs

    sys.exit(sync_runs(runs, _root(), to))


@ranktrack.command(epilog=_ABOUT_RUN)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("-y", "--yes", is_flag=True, help="Do not ask. The beginning of an id is then not enough.")
@click.option(
    "--force",
    is_flag=True,
    help="Also delete runs that are not delivered, or live. A job that still writes one makes it again.",
)
@_dir_option
def rm(runs: tuple[str, ...], yes: bool, force: bool) -> None:
    """Delete run folders, after asking.

    Forks and backends keep their copies, except for files in the run folder, such as TensorBoard's. Files
    that the script wrote into the folder go too, and are named first, also with --yes.

    If one run is refused, none is deleted. Even --force refuses a link, a folder that is not a run, and one
    that holds another run or the working directory.
    """
    from ranktrack._cli.commands.rm import remove_runs

    remove_runs([_find(run, by_beginning=not yes) for run in runs], asks=not yes, force=force)


@ranktrack.command()
@_dir_option
def doctor() -> None:
    """Check the rank, settings, SDKs, keys and run folder.

    It also says whether diagnosis is on, where `ranktrack run` would send a script's calls, and which plugins
    are installed. It contacts no server, and never prints a key. Start it as you start training:

    \b
      srun -n 2 ranktrack doctor
      torchrun --nproc-per-node 2 -m ranktrack doctor

    A bad variable, a folder that cannot be written, and a missing SDK or key for a chosen backend are marked
    PROBLEM, and the exit status is then 1.
    """
    from ranktrack._cli.commands.doctor import check_setup

    sys.exit(check_setup(_root()))
