"""How findings speak of ranks and durations."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ranktrack._model.text import cut, rank_ranges

Hosts = Mapping[int, str]
"""The host of each rank that has joined."""
_MOST_RANGES = 6
_MOST_HOSTS = 3


def some_ranks(ranks: Iterable[int]) -> str:
    """As in "ranks 1, 5-9", or "63 ranks" if that would be long."""
    ranks = list(ranks)
    text = rank_ranges(ranks)
    return text if text.count(",") < _MOST_RANGES else f"{len(ranks):,} ranks"


def ranks_on_hosts(ranks: Iterable[int], hosts: Hosts) -> str:
    """As in "rank 37 (node5)"."""
    ranks = sorted(ranks)
    names = list(dict.fromkeys(hosts[rank] for rank in ranks if rank in hosts))
    where = ", ".join(names) if len(names) <= _MOST_HOSTS else f"{len(names):,} hosts"
    return some_ranks(ranks) + (f" ({where})" if where else "")


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def quoted(key: str) -> str:
    """On one line, and short."""
    return repr(cut(key, 100))
