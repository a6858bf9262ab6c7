"""What is known of the process groups, without importing torch when nobody else has."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from typing import Any

Store = Any  # torch.distributed.Store, whose stubs lack half of its methods


@dataclass(frozen=True)
class ProcessGroup:
    rank: int
    size: int
    store: Store
    """Holding it keeps the server alive on rank 0 after `destroy_process_group`."""


def default_group() -> ProcessGroup | None:
    dist: Any = sys.modules.get("torch.distributed")
    try:
        if dist is not None and dist.is_initialized():
            return ProcessGroup(dist.get_rank(), dist.get_world_size(), default_store(dist))
    except (AttributeError, KeyError, ValueError, RuntimeError):
        pass  # another thread is importing torch, or destroying the group
    return None


def default_store(dist: Any) -> Store:
    """Private to torch, which has no public way to the store."""
    return dist.distributed_c10d._get_default_store()


def has_pending_collective() -> bool:
    """Whether this rank has begun a collective that has not ended, by torch's private flight recorder."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    dumps = (getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"))
    # A group's last completed number will not do: gloo may complete collectives out of order.
    traces = (json.loads(dump(includeCollectives=True, onlyActive=True)) for dump in dumps if dump)
    return any(not entry["retired"] for trace in traces for entry in trace.get("entries", ()))
