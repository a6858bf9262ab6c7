"""Counts this rank's collectives, without importing torch when nobody else has."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from ranktrack._model.evidence import CollectiveCall, CollectiveCounts


def collective_count() -> int:
    """How many collectives this rank has begun in the groups that exist now, by two private parts of torch.

    It is 0 without a group, and falls when one is destroyed. Any thread may ask, and it never blocks.
    """
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        groups = list(c10d._world.pg_map)  # one step, so another thread cannot change it meanwhile
    except AttributeError:  # torch is not loaded, or another thread is importing it
        return 0
    count = 0
    for group in groups:
        try:
            count += group._get_sequence_number_for_group()
        except RuntimeError:  # its backend does not count, or has been shut down
            continue
    return count


# MERGED from flight_recorder: What torch's private flight recorder knows of this rank's collectives. torch
# 2.6 has none for gloo.


_WORLD = "0"  # torch's name for the default group
_FEWEST_GRADIENTS = 16  # a reduction of fewer numbers is one of losses or norms


def _traces(*, with_entries: bool) -> Iterator[dict[str, Any]]:
    """The entries take up to 70 ms, with the GIL held, and the rest 0.05 ms."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        dump = getattr(c10d, name, None)
        if dump:
            yield msgspec.json.decode(dump(includeCollectives=with_entries, onlyActive=False))


def _entries() -> Iterator[dict[str, Any]]:
    return (entry for trace in _traces(with_entries=True) for entry in trace.get("entries", ()))


def _groups() -> list[dict[str, Any]]:
    return [group for trace in _traces(with_entries=False) for group in trace.get("pg_status", {}).values()]


def may_have_pending_collective() -> bool | None:
    """None if nothing is recorded. It is quick, but errs if gloo has completed collectives out of order."""
    groups = _groups()
    is_behind = (int(g["last_completed_collective"]) < int(g["last_enqueued_collective"]) for g in groups)
    return any(is_behind) if groups else None


def pending_collective() -> CollectiveCall | None:
    """The oldest collective that this rank has begun and that has not ended."""
    return next((_collective(entry) for entry in _entries() if not entry["retired"]), None)


def collective_counts(*, is_exiting: bool) -> CollectiveCounts:
    """Sends and receives are left out, since only two ranks count them. The record outlives its groups."""
    entries = [entry for entry in _entries() if not entry.get("is_p2p")]
    begun = {entry["process_group"][0]: entry["collective_seq_id"] for entry in entries}
    return CollectiveCounts(
        begun=begun or ({} if recorded_operations() else {_WORLD: 0}),
        latest=_collective(entries[-1]) if entries else None,
        pending=next((_collective(entry) for entry in entries if not entry["retired"]), None),
        has_left=is_exiting or has_no_group(),
    )


def recorded_operations() -> int:
    """How many operations this process has begun, in all groups that it has ever had. It is quick."""
    return sum(max(int(group["last_enqueued_collective"]), 0) for group in _groups())


def has_no_group() -> bool:
    return not getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)()


def _collective(entry: dict[str, Any]) -> CollectiveCall:
    operation = entry["profiling_name"].partition(":")[2].split(" ")[0]
    number = entry["p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"]
    return CollectiveCall(operation, number, entry["process_group"][0], str(entry["input_sizes"])[:200])


def gradient_group() -> str | None:
    """The name of the group in which this rank has lately reduced the most numbers."""
    reduced: Counter[str] = Counter()
    for entry in _entries():
        size = sum(map(math.prod, entry["input_sizes"]))
        if "reduce" in entry["profiling_name"] and size >= _FEWEST_GRADIENTS:
            reduced[entry["process_group"][0]] += size
    return max(reduced, key=reduced.__getitem__, default=None)
