"""What torch's private flight recorder knows of this rank's collectives. torch 2.6 has none for gloo."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from ranktrack._model.evidence import Collective

_FEWEST_GRADIENTS = 16  # a reduction of fewer numbers is one of losses or norms


def _traces(*, with_entries: bool) -> Iterator[dict[str, Any]]:
    """The entries take up to 70 ms, with the GIL held, and the rest 0.05 ms."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if dump := getattr(c10d, name, None):
            yield msgspec.json.decode(dump(includeCollectives=with_entries, onlyActive=False))


def _entries() -> Iterator[dict[str, Any]]:
    return (entry for trace in _traces(with_entries=True) for entry in trace.get("entries", ()))


def may_have_pending_collective() -> bool | None:
    """None if nothing is recorded. It is quick, but errs if gloo has completed collectives out of order."""
    groups = [group for trace in _traces(with_entries=False) for group in trace.get("pg_status", {}).values()]
    is_behind = (int(g["last_completed_collective"]) < int(g["last_enqueued_collective"]) for g in groups)
    return any(is_behind) if groups else None


def pending_collective() -> Collective | None:
    """The oldest collective that this rank has begun and that has not ended."""
    for entry in _entries():
        if not entry["retired"]:
            operation = entry["profiling_name"].partition(":")[2].split(" ")[0]
            number = entry["p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"]
            return Collective(operation, number, entry["process_group"][0], str(entry["input_sizes"])[:200])
    return None


def gradient_group() -> str | None:
    """The name of the group in which this rank has lately reduced the most numbers."""
    reduced: Counter[str] = Counter()
    for entry in _entries():
        size = sum(map(math.prod, entry["input_sizes"]))
        if "reduce" in entry["profiling_name"] and size >= _FEWEST_GRADIENTS:
            reduced[entry["process_group"][0]] += size
    return max(reduced, key=reduced.__getitem__, default=None)
