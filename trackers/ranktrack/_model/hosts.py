"""Writes and reads the provenance that says which ranks an attempt had on which host."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from ranktrack._model.text import rank_ranges

RANKS_BY_HOST = "ranks_by_host"
"""The key in the provenance. A job of one rank has none."""


def describe_hosts(host_of: Mapping[int, str]) -> str:
    """Returns a text such as "node0: ranks 0-7; node1: ranks 8-15"."""
    ranks = defaultdict(list)
    for rank in sorted(host_of):
        ranks[host_of[rank]].append(rank)
    return "; ".join(f"{host}: {rank_ranges(own)}" for host, own in ranks.items())


def parse_hosts(text: str) -> dict[int, str]:
    """Returns each rank's host from a text that `describe_hosts` has made."""
    host_of: dict[int, str] = {}
    for part in text.split("; "):
        host, _, ranks = part.rpartition(": ")
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranks):
            host_of |= dict.fromkeys(range(int(first), int(last or first) + 1), host)
    return host_of
