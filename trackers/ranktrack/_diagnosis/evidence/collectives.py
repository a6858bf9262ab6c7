"""What torch privately knows of this rank's collectives.

There are two sources. Each process group counts its collectives, which is cheap enough to read at every
sample. The *flight recorder* describes the latest ones, but torch 2.6 has none for gloo. The private APIs are
touched only in `collective_count` and `_traces`, and torch is never imported if the program has not done so.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from ranktrack._model.evidence import WORLD_GROUP, CollectiveCall, CollectiveCounts

_FEWEST_GRADIENTS = 16
"""A reduction of fewer numbers than this is one of losses or norms."""
_LONGEST_SIZES = 200
"""The shapes of a collective's inputs are cut to this many characters, since there may be thousands."""


def collective_count() -> int:
    """Returns how many collectives this rank has begun in the groups that exist now.

    It is 0 without a group, and falls when one is destroyed. Any thread may ask, and it never blocks.
    """
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        groups = list(c10d._world.pg_map)  # The copy is atomic, so no other thread can change it meanwhile.
    except AttributeError:  # torch is not loaded, or another thread is importing it.
        return 0
    count = 0
    for group in groups:
        try:
            count += group._get_sequence_number_for_group()
        except RuntimeError:  # The group's backend does not count, or has been shut down.
            continue
    return count


def has_no_group() -> bool:
    """Returns whether the default process group has yet to be made, or has been destroyed."""
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return not (is_initialized and is_initialized())


def may_have_pending_collective() -> bool | None:
    """Returns whether a collective has begun and not ended, or None if torch records nothing.

    It is quick, but wrongly says yes if gloo has completed collectives out of order.
    """
    groups = _group_statuses()
    if not groups:
        return None
    return any(
        int(group["last_completed_collective"]) < int(group["last_enqueued_collective"]) for group in groups
    )


def recorded_operations() -> int:
    """Returns how many operations this process has begun, in all groups that it has ever had. It is quick."""
    return sum(max(int(group["last_enqueued_collective"]), 0) for group in _group_statuses())


def pending_collective() -> CollectiveCall | None:
    """Returns the oldest collective that this rank has begun and that has not ended. It is slow."""
    return next((_describe(entry) for entry in _entries() if not entry["retired"]), None)


def collective_counts(*, is_exiting: bool) -> CollectiveCounts:
    """Returns how far this rank has come in each group, also after the groups were destroyed. It is slow.

    Sends and receives are left out, since only two ranks count them.
    """
    entries = [entry for entry in _entries() if not entry.get("is_p2p")]
    begun = {entry["process_group"][0]: entry["collective_seq_id"] for entry in entries}
    if not begun and not recorded_operations():
        begun = {WORLD_GROUP: 0}
    return CollectiveCounts(
        begun=begun,
        latest=_describe(entries[-1]) if entries else None,
        pending=next((_describe(entry) for entry in entries if not entry["retired"]), None),
        has_left=is_exiting or has_no_group(),
    )


def gradient_group() -> str | None:
    """Returns the name of the group in which this rank has lately reduced the most numbers. It is slow."""
    reduced: Counter[str] = Counter()
    for entry in _entries():
        size = sum(map(math.prod, entry["input_sizes"]))
        if "reduce" in entry["profiling_name"] and size >= _FEWEST_GRADIENTS:
            reduced[entry["process_group"][0]] += size
    return max(reduced, key=reduced.__getitem__, default=None)


def _describe(entry: dict[str, Any]) -> CollectiveCall:
    operation = entry["profiling_name"].partition(":")[2].split(" ")[0]  # It reads like "gloo:all_reduce".
    number = entry["p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"]
    sizes = str(entry["input_sizes"])[:_LONGEST_SIZES]
    return CollectiveCall(operation, number, entry["process_group"][0], sizes)


def _entries() -> Iterator[dict[str, Any]]:
    return (entry for trace in _traces(with_entries=True) for entry in trace.get("entries", ()))


def _group_statuses() -> list[dict[str, Any]]:
    return [group for trace in _traces(with_entries=False) for group in trace.get("pg_status", {}).values()]


def _traces(*, with_entries: bool) -> Iterator[dict[str, Any]]:
    """Dumps gloo's and NCCL's flight recorders. It holds the GIL for 0.05 ms, or up to 70 with entries."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        dump = getattr(c10d, name, None)
        if dump:
            yield msgspec.json.decode(dump(includeCollectives=with_entries, onlyActive=False))
