"""Marks other ranks' console lines, folds what many of them repeat, and caps floods."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ranktrack._model.entries import Stream
from ranktrack._model.screen import Allowance
from ranktrack._model.text import rank_ranges

FOLD_FROM = 4


class ConsoleMerger:
    """Collects one turn's console text of all ranks. Only the coordinator's thread calls it."""

    def __init__(self) -> None:
        self._allowance = Allowance()
        self._lines: list[tuple[int, Stream, str]] = []
        self._reports: list[tuple[int, str]] = []

    def add(self, rank: int, stream: Stream, lines: str) -> None:
        self._lines.append((rank, stream, lines))

    def add_report(self, rank: int, text: str) -> None:
        """A traceback or a stack. It is never capped, and folded only with those equal to it."""
        if text:
            self._reports.append((rank, text))

    def take(self, now: float) -> list[tuple[Stream, str]]:
        """Whole lines. Those that rank 0 printed are left as they are."""
        lines, reports, self._lines, self._reports = self._lines, self._reports, [], []
        return [*self._merge(lines, now), *(("stderr", text) for text in _folded(reports))]

    def _merge(self, texts: Sequence[tuple[int, Stream, str]], now: float) -> Iterator[tuple[Stream, str]]:
        ranks_of: dict[tuple[Stream, str, int], list[int]] = defaultdict(list)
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
        marked: dict[Stream, list[str]] = defaultdict(list)
        for rank, name in lines:
            ranks = ranks_of[name] if len(ranks_of[name]) >= FOLD_FROM else [rank]
            if rank == ranks[0]:
                marked[name[0]].append(f"[{rank_ranges(ranks)}] {name[1]}")
        for stream, some in marked.items():
            if allowed := self._allowance.filter(some, now):
                yield stream, "\n".join(allowed) + "\n"


def _folded(texts: Sequence[tuple[int, str]]) -> Iterator[str]:
    ranks_of: dict[str, list[int]] = defaultdict(list)
    for rank, text in texts:
        ranks_of[text].append(rank)
    for text, ranks in ranks_of.items():
        groups = [ranks] if len(ranks) >= FOLD_FROM else [[rank] for rank in ranks]
        yield "".join(f"[{mark}] {line}\n" for mark in map(rank_ranges, groups) for line in text.splitlines())
