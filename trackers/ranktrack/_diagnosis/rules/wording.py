"""The phrases with which findings speak of ranks, durations and the user's names. All of them stay short."""

from __future__ import annotations

from collections.abc import Iterable

from ranktrack._diagnosis.rules.base import Hosts
from ranktrack._model.text import cut, printable, rank_ranges

_MOST_RANGES = 6
_MOST_HOSTS = 3
"""Beyond these numbers, ranks and hosts are counted and not listed."""


def paragraph(headline: str, *lines: str) -> str:
    """Returns a finding's text: the headline, and below it the indented lines that are not empty."""
    return "\n  ".join([headline, *filter(None, lines)])


def some_ranks(ranks: Iterable[int]) -> str:
    """Returns a phrase such as "ranks 1, 5-9", or "63 ranks" if the list would be long."""
    ranks = list(ranks)
    text = rank_ranges(ranks)
    return text if text.count(",") < _MOST_RANGES else f"{len(ranks):,} ranks"


def ranks_on_hosts(ranks: Iterable[int], hosts: Hosts) -> str:
    """Returns a phrase such as "rank 37 (node5)"."""
    ranks = sorted(ranks)
    names = list(dict.fromkeys(hosts[rank] for rank in ranks if rank in hosts))
    where = ", ".join(names) if len(names) <= _MOST_HOSTS else f"{len(names):,} hosts"
    return f"{some_ranks(ranks)} ({where})" if where else some_ranks(ranks)


def duration(seconds: float) -> str:
    """Returns a phrase such as "0.4 s", "12 s" or "3 min"."""
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def quoted(key: str) -> str:
    """Returns a metric's key in quotes, on one line, and cut if it is long."""
    return repr(cut(key, 100))


def one_line(text: str, limit: int = 80) -> str:
    """Returns the user's text as one printable line. A long one loses its middle."""
    text = printable(text).replace("\n", "\\n")
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"
