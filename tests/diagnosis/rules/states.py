"""Builds the states of a job's ranks, as rank 0 has them."""

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._model.evidence import (
    CollectiveCounts,
    GroupCounts,
    Heartbeat,
    Inspection,
    Location,
    RankState,
    pack_ranks,
)

LOADER = "data.py:41 in read_shard"
STEP = "train.py:88 in main"


def group(ranks, queued=9119, completed=None, *, name=None, gpu=False, started=True, **rest):
    """A rank's counts in a group. It waits if it has completed fewer than it has queued."""
    ranks = range(ranks) if isinstance(ranks, int) else ranks
    completed = queued if completed is None else completed
    fields = {
        "on_gpu": gpu,
        "queued": queued,
        "completed": completed,
        "is_pending": completed < queued,
        "has_started": started and completed < queued,
        "operation": "collective" if gpu else "all_reduce",
    }
    return GroupCounts(name or "0", pack_ranks(ranks), **fields | rest)


def pending(ranks, **rest):
    return group(ranks, 9120, 9119, **rest)


def rank(number, *groups, where=None, activity=None, waits=None, on_host=False, **rest):
    """An idle rank's state and counts. Unless told otherwise, it works if nothing is pending."""
    is_pending = any(each.is_pending for each in groups)
    counts = CollectiveCounts(groups, rest.pop("has_left", False), rest.pop("graphs", False))
    if waits is None:
        waits = is_pending and not counts.is_stuck_on_gpu
    where = where or (STEP if is_pending or waits else LOADER)
    activity = activity or ("synchronizing" if is_pending or waits else "working")
    idle = rest.pop("idle", 12)
    gap = rest.pop("gap", 0.4)
    step = rest.pop("step", 4812)
    heartbeat = Heartbeat(
        location=Location(where, where, activity, is_on_host=on_host),
        idle=idle,
        usual_gap=gap,
        step=step,
        step_seconds=gap if step else None,
        is_idle=idle > 1.5,
        is_waiting=waits,
        has_sends=rest.pop("sends", False),
    )
    return RankState(number, f"node{number // 8 + 1}", heartbeat, **rest), counts


def silent(number, seen=None, where=None, *, on_host=False, silence=12):
    """A rank that fell silent in the middle of a step."""
    location = where and Location(where, where, "working", is_on_host=on_host)
    inspection = seen and Inspection(number, seen, location)
    return rank(
        number, where=STEP, idle=0, waits=True, silence=silence, is_silent=True, inspection=inspection
    )


def around(size, *odd, gpu=False, **rest):
    """The given ranks, and others that wait in a collective of the whole job."""
    given = {state.rank: (state, counts) for state, counts in odd}
    waiting = pending(size, gpu=gpu, started=rest.pop("started", True))
    return [given.get(number) or rank(number, waiting, **rest) for number in range(size)]


def job(ranks, size=None, now=1000.0, **rest):
    states = [state for state, _ in ranks]
    return JobState(
        world_size=size or len(ranks),
        hosts={state.rank: state.host for state in states},
        states=states,
        counts={state.rank: counts for state, counts in ranks},
        now=now,
        **{"wall_time": now} | rest,
    )
