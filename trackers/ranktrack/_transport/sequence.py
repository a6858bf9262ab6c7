"""Counts this rank's collectives, without importing torch when nobody else has."""

from __future__ import annotations

import sys
from typing import Any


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
