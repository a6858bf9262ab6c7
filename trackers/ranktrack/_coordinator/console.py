"""Marks other ranks' console lines, folds what many of them repeat, and caps floods."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ranktrack._model.screen import Allowance
from ranktrack._model.text import rank_ranges

FOLD_FROM = 4


class ConsoleMerger:
    def __init__(self) -> None:
        self._allowance = Allowance()

    def merge(self, texts: Sequence[tuple[int, str, str]], now: float) -> Iterator[tuple[str, str]]:
        """From (rank, stream, whole lines) to (stream, whole lines). Rank 0's own are left as they are."""
        ranks_of: dict[tuple[str, str, int], list[int]] = defaultdict(list)
        repeats: Counter[tuple[int, str, str]] = Counter()
        lines = []
        for rank, stream, text in texts:
            if rank == 0:
                yield stream, text
                continue
            for line in text.split("\n")[:-1]:
                repeats[rank, stream, line] += 1
                name = stream, line, repeats[rank, stream, line]
                ranks_of[name].append(rank)
                lines.append((rank, name))
        marked: dict[str, list[str]] = defaultdict(list)
        for rank, name in lines:
            ranks = ranks_of[name] if len(ranks_of[name]) >= FOLD_FROM else [rank]
            if rank == ranks[0]:
                marked[name[0]].append(f"[{rank_ranges(ranks)}] {name[1]}")
        for stream, some in marked.items():
            if allowed := self._allowance.filter(some, now):
                yield stream, "\n".join(allowed) + "\n"


def folded_whole(texts: Sequence[tuple[int, str]]) -> Iterator[str]:
    """Tracebacks and stacks by rank. They are never capped, and folded only if equal throughout."""
    ranks_of: dict[str, list[int]] = defaultdict(list)
    for rank, text in texts:
        ranks_of[text].append(rank)
    for text, ranks in ranks_of.items():
        groups = [ranks] if len(ranks) >= FOLD_FROM else [[rank] for rank in ranks]
        yield "".join(f"[{mark}] {line}\n" for mark in map(rank_ranges, groups) for line in text.splitlines())
