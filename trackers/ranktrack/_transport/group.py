"""The default process group and its store, without importing torch when nobody else has."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

Store = Any  # torch.distributed.Store, whose stubs lack half of its methods


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    store: Store
    """Holding it keeps the server alive on rank 0 after `destroy_process_group`."""


def live_group() -> Group | None:
    dist: Any = sys.modules.get("torch.distributed")
    try:
        if dist is not None and dist.is_initialized():
            return Group(dist.get_rank(), dist.get_world_size(), default_store(dist))
    except (AttributeError, KeyError, ValueError, RuntimeError):
        pass  # another thread is importing torch, or destroying the group
    return None


def default_store(dist: Any) -> Store:
    """Private to torch, which has no public way to the store."""
    return dist.distributed_c10d._get_default_store()


def own_client(source: Store | tuple[str, int], prefix: str) -> Store:
    """A connection of our own, since a blocking call holds up every thread that shares one."""
    import torch  # first: this waits if the main thread is still importing it

    dist: Any = torch.distributed
    if isinstance(source, tuple):
        client = dist.TCPStore(*source, is_master=False, timeout=timedelta(minutes=5))
    else:
        client = source.clone()
    return dist.PrefixStore(prefix, client)
