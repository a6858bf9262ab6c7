"""What is known of the process groups, without importing torch when nobody else has."""

from __future__ import annotations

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
