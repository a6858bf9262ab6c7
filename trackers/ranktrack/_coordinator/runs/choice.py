"""Decides which run a process belongs to. It does no I/O.

A run is one trial. It is continued by its id, or after a restart if it is plainly the same trial. In doubt
a new run starts: two runs can be compared, but a wrong merge cannot be undone.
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

# Dates, times of day and Unix times, as scripts put them into names and folders.
_CLOCK_READING = re.compile(
    r"(?<!\d)(?:20\d\d[-_/.]?[01]\d[-_/.]?[0-3]\d(?:[-_/T ]{0,2}[0-2]\d(?:[-_:.]?[0-5]\d){1,2}(?:\.\d+)?)?"
    r"|(?:[A-Z][a-z]{2}\d\d_)?[0-2]\d[-:][0-5]\d[-:][0-5]\d|1[6-9]\d{8}(?:\.\d+)?)(?!\d)"
)
# The params and flags that say where a restart picks up, or where it happens to run.
_RESTART_SETTING = re.compile(
    r"resum|restart|(?:^|[-_.])(?:continue|init[-_]from|start[-_](?:epoch|step|iter)\w*|ckpt[-_]path"
    r"|master[-_](?:addr|port)|dist[-_]url|hostname)$",
    re.IGNORECASE,
)


class LaunchMarks(msgspec.Struct, frozen=True, kw_only=True):
    """What a start leaves in its run, so that a later one can recognise it. All texts are hashes or ids."""

    start: str = ""
    """Shared by a process and its `multiprocessing` children, and new at each restart."""
    process_id: int = 0
    has_group: bool = False
    agent: str | None = None
    """One launch of torchrun, through all its restarts."""
    job: str | None = None
    """A Slurm job, through all its requeues."""
    requeues: int = 0
    command: str = ""
    trial: str | None = None
    rank: int = 0
    """Above 0 for a process that has a run of its own, because it never joined a group."""
    outer_id: str | None = None
    number: int = 0
    """How many runs the process had before this one."""


class StoredRun(NamedTuple):
    id: str
    marks: LaunchMarks
    """Of its last attempt."""
    is_finished: bool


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
    """`beside` counts the process's other open trackers, which tells equal ones apart."""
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
    """Whether the choice depends on them. Reading thousands takes time."""
    if run_id:
        return marks.rank > 0
    return bool(marks.agent or marks.requeues or marks.outer_id)


def choose_run(run_id: str | None, marks: LaunchMarks, stored: Sequence[StoredRun]) -> RunChoice:
    """`run_id` is the program's own, and `marks` are those of the start that wants a run."""
    by_id = {run.id: run for run in stored}
    if run_id:
        is_another_tasks = marks.rank > 0 and run_id in by_id and by_id[run_id].marks.rank != marks.rank
        return RunChoice(f"{run_id}-rank{marks.rank}" if is_another_tasks else run_id)

    earlier = [run for run in stored if _is_restarted(run, marks) or _has_same_outer_id(run, marks)]
    same_trial = [run for run in earlier if run.marks.trial == marks.trial]
    if len(same_trial) == 1:
        return RunChoice(same_trial[0].id)

    restarted = [run for run in earlier if _is_restarted(run, marks)]
    passed_over = [run.id for run in restarted if run in same_trial or not run.is_finished]
    if marks.outer_id is None:
        return RunChoice(None, passed_over)

    # The job's runs so far have used up the first of the ids.
    used = sum(run.marks.start == marks.start and run.marks.outer_id == marks.outer_id for run in stored)
    ids = _numbered(f"{marks.outer_id}-rank{marks.rank}" if marks.rank else marks.outer_id)
    in_turn = next(itertools.islice(ids, used, None))
    if in_turn not in by_id:
        return RunChoice(in_turn, passed_over)
    is_in_doubt = bool(restarted) and len(same_trial) > 1
    if not is_in_doubt and _is_named_by_outer_id(by_id[in_turn], marks, is_first=used == 0):
        return RunChoice(in_turn)
    return RunChoice(next(free for free in ids if free not in by_id), passed_over)


def _is_restarted(run: StoredRun, marks: LaunchMarks) -> bool:
    """Whether an earlier attempt of this job has left `run`."""
    old = run.marks
    if old.start == marks.start or (old.rank, old.command) != (marks.rank, marks.command):
        return False
    if marks.outer_id not in (None, old.outer_id):
        return False
    if marks.agent and old.agent == marks.agent:
        return True
    return marks.job is not None and old.job == marks.job and old.requeues < marks.requeues


def _has_same_outer_id(run: StoredRun, marks: LaunchMarks) -> bool:
    old = run.marks
    is_earlier = _is_left_for_others(old, marks) and old.rank == marks.rank
    return is_earlier and marks.outer_id is not None and old.outer_id == marks.outer_id


def _is_left_for_others(old: LaunchMarks, new: LaunchMarks) -> bool:
    """Whether an id from outside may continue the run at all.

    Within one start, only a program and the groups that it spawns in turn hand a run on, as for training and
    then testing. The runs of one process, or of a pool's workers, are trials of their own.
    """
    if old.start != new.start:
        return True
    return old.process_id != new.process_id and (old.has_group or new.has_group)


def _is_named_by_outer_id(run: StoredRun, marks: LaunchMarks, *, is_first: bool) -> bool:
    """Whether the id alone continues `run`, whose turn it is."""
    if not _is_left_for_others(run.marks, marks):
        return False
    if _is_restarted(run, marks) and run.is_finished:  # The job may be skipping the trials that are done.
        return False
    return is_first or run.marks.trial in (None, marks.trial)


def _numbered(run_id: str) -> Iterator[str]:
    yield run_id
    for number in itertools.count(2):
        yield f"{run_id}-{number}"


def _without_clock(value: object) -> str:
    return _CLOCK_READING.sub("", value) if isinstance(value, str) else repr(value)


def _without_restart_settings(command: Sequence[str]) -> Iterator[str]:
    """Leaves out `--resume`, `--resume PATH` and `resume=PATH`, which a requeued script may add."""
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
