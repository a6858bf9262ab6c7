"""The rule that decides which run a process belongs to. It does no I/O.

A run is one trial. In doubt a new run starts, since two runs can be compared, but a wrong merge cannot be
undone. `choose_run` goes through these cases in order:

1. The program gives an id. That run is continued, or made.
2. The job was restarted, by torchrun or by a Slurm requeue, or has the same *outer id* as before, which is an
   id from a variable. If exactly one of its earlier runs is the same trial, that run is continued. A trial
   is the same if its project, name, group and params are, apart from clock readings and from the settings
   that say where to resume.
3. There is an outer id. All runs of the job see it, so they take ID, ID-2, ID-3 and so on, in turn. A stored
   run with that id is continued, unless something shows that it is another trial.
4. Otherwise the run is new.

Each attempt stores its `LaunchMarks` in its run, which is how a later start can tell all this.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from ranktrack._model import launchers
from ranktrack._model.run_config import RunConfig

# This matches dates, times of day and Unix times, as scripts put them into names and folders.
_CLOCK_READING = re.compile(
    r"(?<!\d)(?:20\d\d[-_/.]?[01]\d[-_/.]?[0-3]\d(?:[-_/T ]{0,2}[0-2]\d(?:[-_:.]?[0-5]\d){1,2}(?:\.\d+)?)?"
    r"|(?:[A-Z][a-z]{2}\d\d_)?[0-2]\d[-:][0-5]\d[-:][0-5]\d|1[6-9]\d{8}(?:\.\d+)?)(?!\d)"
)
# This matches the params and flags that say where a restart picks up, or where it happens to run.
_RESTART_SETTING = re.compile(
    r"resum|restart|(?:^|[-_.])(?:continue|init[-_]from|start[-_](?:epoch|step|iter)\w*|ckpt[-_]path"
    r"|master[-_](?:addr|port)|dist[-_]url|hostname)$",
    re.IGNORECASE,
)


class LaunchMarks(msgspec.Struct, frozen=True, kw_only=True):
    """What an attempt stores in its run, so that a later start can recognise the run.

    All texts are hashes or ids, so that no secret of the command line is stored.
    """

    start: str = ""
    """It identifies one start of a program with its `multiprocessing` children, and is new at a restart."""
    process_id: int = 0
    has_group: bool = False
    agent: str | None = None
    """It identifies one launch of torchrun, through all its restarts."""
    job: str | None = None
    """It identifies a Slurm job's task, through all its requeues."""
    requeues: int = 0
    command: str = ""
    trial: str | None = None
    """A hash of the labels and the params."""
    rank: int = 0
    """It is above 0 for a process that has a run of its own, because it never joined a group."""
    outer_id: str | None = None
    number: int = 0
    """How many runs the process had before this one."""


class StoredRun(NamedTuple):
    """What the rule needs to know of a run that is on the disk."""

    id: str
    marks: LaunchMarks
    """The marks of its last attempt."""
    is_finished: bool
    is_pending: bool = False


class RunChoice(NamedTuple):
    run_id: str | None
    """The run with this id is continued if there is one. None asks for a new run with any id."""
    passed_over: Sequence[str] = ()
    """The runs of a restarted job that the user may have expected to be continued."""


def marks_of(
    environ: Mapping[str, str],
    command: Sequence[str],
    config: RunConfig,
    *,
    start: str,
    process_id: int = 0,
    has_group: bool = False,
    rank: int = 0,
    number: int = 0,
    beside: int = 0,
) -> LaunchMarks:
    """Returns the marks for a run. `beside` counts the other open trackers, to tell equal ones apart."""
    agent = launchers.agent_folder(environ)
    job, requeues = launchers.slurm_job(environ)
    task = launchers.slurm_task(environ)
    params = sorted(
        (name, _without_clock(value))
        for name, value in config.params.items()
        if not _RESTART_SETTING.search(name)
    )
    labels = [_without_clock(label) for label in (config.project, config.name, config.group)]
    return LaunchMarks(
        start=start,
        process_id=process_id,
        has_group=has_group,
        agent=agent and _digest(agent),
        job=job and _digest(job, task),
        requeues=requeues,
        command=_digest(*_without_restart_settings(command)),
        trial=_digest(labels, params, beside),
        rank=rank,
        outer_id=config.outer_id,
        number=number,
    )


def needs_stored_runs(run_id: str | None, marks: LaunchMarks) -> bool:
    """Returns whether the choice depends on the stored runs. Reading thousands of them takes time."""
    if run_id:
        return marks.rank > 0
    return bool(marks.agent or marks.requeues or marks.outer_id)


def choose_run(run_id: str | None, marks: LaunchMarks, stored: Sequence[StoredRun]) -> RunChoice:
    """Applies the rule. `run_id` is the program's own, and `marks` are of the start that wants a run."""
    by_id = {run.id: run for run in stored}
    if run_id:
        # Tasks that never form a group all see the same id, and must not write into one run.
        is_another_tasks = marks.rank > 0 and run_id in by_id and by_id[run_id].marks.rank != marks.rank
        return RunChoice(f"{run_id}-rank{marks.rank}" if is_another_tasks else run_id)

    earlier = [run for run in stored if _is_restarted(run, marks) or _has_same_outer_id(run, marks)]
    same_trial = [run for run in earlier if run.marks.trial == marks.trial]
    # An attempt whose rank 0 died before it could continue the run has left a pending one, which is no rival.
    same_trial = [run for run in same_trial if not run.is_pending] or same_trial[:1]
    if len(same_trial) == 1:
        return RunChoice(same_trial[0].id)

    restarted = [run for run in earlier if _is_restarted(run, marks)]
    passed_over = [run.id for run in restarted if run in same_trial or not run.is_finished]
    if marks.outer_id is None:
        return RunChoice(None, passed_over)
    is_in_doubt = bool(restarted) and len(same_trial) > 1
    return _choose_by_outer_id(marks, by_id, passed_over, is_in_doubt=is_in_doubt)


def _choose_by_outer_id(
    marks: LaunchMarks, by_id: Mapping[str, StoredRun], passed_over: Sequence[str], *, is_in_doubt: bool
) -> RunChoice:
    """Applies case 3 of the rule. With `is_in_doubt`, several runs could be this trial, so none is."""
    assert marks.outer_id is not None
    stored = by_id.values()
    # The runs that this start has had so far have used up the first of the ids.
    used = sum(run.marks.start == marks.start and run.marks.outer_id == marks.outer_id for run in stored)
    ids = _numbered(f"{marks.outer_id}-rank{marks.rank}" if marks.rank else marks.outer_id)
    in_turn = next(itertools.islice(ids, used, None))
    if in_turn not in by_id:
        return RunChoice(in_turn, passed_over)
    if not is_in_doubt and _continues_run_in_turn(by_id[in_turn], marks, is_first=used == 0):
        return RunChoice(in_turn)
    return RunChoice(next(free for free in ids if free not in by_id), passed_over)


def _is_restarted(run: StoredRun, marks: LaunchMarks) -> bool:
    """Returns whether `run` is from this same job, before a restart or a requeue."""
    old = run.marks
    if old.start == marks.start or (old.rank, old.command) != (marks.rank, marks.command):
        return False
    if marks.outer_id not in (None, old.outer_id):
        return False
    if marks.agent and old.agent == marks.agent:
        return True
    return marks.job is not None and old.job == marks.job and old.requeues < marks.requeues


def _has_same_outer_id(run: StoredRun, marks: LaunchMarks) -> bool:
    """Returns whether `run` is from an earlier start that had the same outer id."""
    old = run.marks
    is_earlier = _may_be_handed_on(old, marks) and old.rank == marks.rank
    return is_earlier and marks.outer_id is not None and old.outer_id == marks.outer_id


def _may_be_handed_on(old: LaunchMarks, new: LaunchMarks) -> bool:
    """Returns whether an outer id may continue the run that has the `old` marks at all.

    Within one start, only a program and the groups that it spawns in turn hand a run on, as for training and
    then testing. The runs of one process, or of a pool's workers, are trials of their own.
    """
    if old.start != new.start:
        return True
    return old.process_id != new.process_id and (old.has_group or new.has_group)


def _continues_run_in_turn(run: StoredRun, marks: LaunchMarks, *, is_first: bool) -> bool:
    """Returns whether to continue `run`, although it has not been recognised as the same trial.

    `run` is stored under the next of ID, ID-2, ID-3 and so on that this start has not used.
    """
    if not _may_be_handed_on(run.marks, marks):
        return False
    if _is_restarted(run, marks) and run.is_finished:  # The job may be skipping the trials that are done.
        return False
    return is_first or run.marks.trial in (None, marks.trial)


def _numbered(run_id: str) -> Iterator[str]:
    yield run_id
    for number in itertools.count(2):
        yield f"{run_id}-{number}"


def _without_clock(value: object) -> str:
    """Returns a value as text, without the dates and times that would differ after a restart."""
    return _CLOCK_READING.sub("", value) if isinstance(value, str) else repr(value)


def _without_restart_settings(command: Sequence[str]) -> Iterator[str]:
    """Yields a command without `--resume`, `--resume PATH` or `resume=PATH`, which a requeue may add."""
    awaits_value = False
    yield from command[:1]
    for word in command[1:]:
        name, equals, _ = word.partition("=")
        is_flag = word.startswith("-")
        if (is_flag or equals) and _RESTART_SETTING.search(name):
            awaits_value = not equals
            continue
        if is_flag or not awaits_value:
            yield _without_clock(word)
        awaits_value = False


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
