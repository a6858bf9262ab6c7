"""Lets what several ranks say alike about the run count once. No I/O."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from ranktrack._capture.console import ConsoleRateLimit
from ranktrack._coordinator.reducer.points import PATIENCE
from ranktrack._model import buckets
from ranktrack._model.entries import (
    AnnotationEntry,
    ConfigEntry,
    DefinitionEntry,
    HistogramEntry,
    ParamsEntry,
    ReferenceEntry,
    Stream,
    WandbStateEntry,
)
from ranktrack._model.text import rank_ranges

_Definition = tuple[str, str | None, str | None]
_DROPPED = object()


class Deduplicator:
    """Owns what this attempt's ranks have set, defined, annotated and referred to, and who said it."""

    def __init__(self, tags: Iterable[str]) -> None:
        self._tags = set(tags)
        self._times_by_rank: Counter[tuple[_Definition, int]] = Counter()
        self._most_times: Counter[_Definition] = Counter()
        self._definitions: list[_Definition] = []  # the latest is last
        self._values: dict[str | None, tuple[int, Any]] = {}  # by name; the notes have none
        self._params: dict[str, tuple[int, Any]] = {}
        self._references: dict[tuple[str, str], int] = {}
        self._not_of_config: set[str] = set()
        self._configs: dict[int, set[str]] = {}  # the names of each rank's W&B config
        self._earlier_config: set[str] = set()
        self._latest: dict[str, tuple[int, Any]] = {}

    def resume(self, config: Iterable[str]) -> None:
        """`config` has the params that are an earlier attempt's W&B config."""
        self._earlier_config = set(config)

    def is_new_definition(self, entry: DefinitionEntry) -> bool:
        """The nth time that a rank makes a definition counts if no other rank has made it n times."""
        definition = entry.pattern, entry.x, entry.best
        self._times_by_rank[definition, entry.rank] += 1
        if self._times_by_rank[definition, entry.rank] <= self._most_times[definition]:
            return False
        self._most_times[definition] += 1
        if self._most_times[definition] > 1:
            place = self._definitions.index(definition)
            if not any(_may_override(later, definition) for later in self._definitions[place + 1 :]):
                return False  # as when a loop repeats its definitions at every step
            del self._definitions[place]
        self._definitions.append(definition)
        return True

    def is_new_reference(self, entry: ReferenceEntry) -> bool:
        """The same rank may name a place again, since what is there may have changed."""
        return self._references.setdefault((entry.name, entry.uri), entry.rank) == entry.rank

    def params_in(self, entry: ParamsEntry) -> ParamsEntry | None:
        """All of rank 0's, and what another rank adds or changes that no lower one has set."""
        values = {
            name: value
            for name, value in entry.values.items()
            if _set(self._params, name, value, entry.rank) or entry.rank == 0
        }
        if not entry.of_config:
            self._not_of_config.update(entry.values)
        dropped = tuple(
            name
            for name in entry.dropped
            if name not in self._not_of_config and _set(self._params, name, _DROPPED, entry.rank)
        )
        return replace(entry, values=values, dropped=dropped) if values or dropped else None

    def dropped_by(self, entry: ConfigEntry) -> ParamsEntry | None:
        """What this rank's config had before and has no longer."""
        names = {leaf.param for leaf in entry.leaves}
        gone = self._configs.get(entry.rank, set()) - names
        self._configs[entry.rank] = names
        return self.params_in(ParamsEntry({}, entry.time, entry.rank, tuple(sorted(gone))))

    def take_stale_config(self) -> tuple[str, ...]:
        """The params of an earlier attempt's config that this attempt's does not have."""
        if not self._configs:
            return ()
        stale = self._earlier_config - self._params.keys()
        self._earlier_config = set()
        return tuple(sorted(stale))

    def is_new_state(self, entry: ConfigEntry | WandbStateEntry) -> bool:
        """For the kinds of which the lowest rank's latest one counts."""
        state = entry.leaves if isinstance(entry, ConfigEntry) else entry.state
        return _set(self._latest, type(entry).__name__, state, entry.rank)

    def news_in(self, entry: AnnotationEntry) -> AnnotationEntry | None:
        tags = tuple(tag for tag in entry.tags if tag not in self._tags)
        notes = entry.notes
        self._tags.update(tags)
        if notes is not None and not _set(self._values, None, notes, entry.rank):
            notes = None
        summary = {name: x for name, x in entry.summary.items() if _set(self._values, name, x, entry.rank)}
        is_news = tags or summary or notes is not None
        return replace(entry, tags=tags, notes=notes, summary=summary) if is_news else None


def _set(values: dict[Any, tuple[int, Any]], name: str | None, value: Any, rank: int) -> bool:
    """Returns whether that changes it. Where ranks disagree the lowest one wins, whichever comes first."""
    old = values.get(name)
    if old and old[0] < rank:
        return False
    values[name] = rank, value
    return old is None or old[1] != value


def _may_override(later: _Definition, earlier: _Definition) -> bool:
    """Two patterns can match the same key only if they agree up to the first wildcard."""
    first, second = (re.split(r"[*?\[]", definition[0])[0] for definition in (later, earlier))
    differs = any(new and old and new != old for new, old in zip(later[1:], earlier[1:], strict=True))
    return differs and (first.startswith(second) or second.startswith(first))


# MERGED from histograms: Merges the ranks' histograms. No I/O, and no clock of its own.


MAX_OPEN_BYTES = MAX_ARCHIVE_BYTES = 32 << 20
_HISTOGRAM_OVERHEAD = 500  # what a histogram costs in memory beside its buckets

_Series = tuple[str, int]
"""A key, and how often its source had been rewound in this attempt."""
_Name = tuple[_Series, int]


@dataclass
class _Merged:
    id: int
    time: float
    parts: list[bytes] = field(default_factory=list)
    """Encoded buckets. `take` leaves one."""
    touched: float = 0.0

    @property
    def size(self) -> int:
        return _HISTOGRAM_OVERHEAD + sum(map(len, self.parts))


class HistogramMerger:
    """Owns the open histograms, and the latest whole ones for the ranks that come late.

    A histogram is whole once every rank has logged its key at a later step, or when nothing has been added
    for `PATIENCE`. Until then each change is written as a provisional entry, so that a crash loses none.
    """

    def __init__(self) -> None:
        self._open: OrderedDict[_Name, _Merged] = OrderedDict()  # the longest untouched first
        self._archive: OrderedDict[_Name, _Merged] = OrderedDict()
        self._open_bytes = self._archive_bytes = 0
        self._open_steps: defaultdict[_Series, set[int]] = defaultdict(set)
        self._reached: defaultdict[_Series, dict[int, int]] = defaultdict(dict)  # each rank's last step
        self._changed: dict[_Name, None] = {}
        self._moved: set[_Series] = set()
        self._ids = itertools.count()

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def add(self, part: HistogramEntry, step: int, now: float, rewinds: int = 0) -> None:
        series = part.key, rewinds
        name = series, step
        self._reached[series][part.rank] = step
        self._moved.add(series)
        if not part.buckets:
            return
        merged = self._open.pop(name, None)
        if merged is None:
            merged = self._archive.pop(name, None)
            if merged:
                self._archive_bytes -= merged.size
            merged = merged or _Merged(next(self._ids), part.time)
            self._open_bytes += merged.size
        merged.parts.append(part.buckets)
        merged.touched = now
        self._open_bytes += len(part.buckets)
        self._open[name], self._changed[name] = merged, None
        self._open_steps[series].add(step)

    def take(self, world_size: int, now: float) -> list[HistogramEntry]:
        """The entries to write. With an infinite `now`, all become whole."""
        changed = self._changed
        self._changed = {}
        for name in changed:
            merged = self._open[name]
            if len(merged.parts) > 1:
                self._open_bytes -= merged.size
                merged.parts = [buckets.merged(list(map(buckets.decoded, merged.parts))).encoded()]
                self._open_bytes += merged.size
        entries = []
        while self._moved:
            reached = self._reached[key := self._moved.pop()]
            passed = min(reached.values()) if len(reached) >= world_size else -math.inf
            entries += [self._close((key, step)) for step in list(self._open_steps[key]) if step < passed]
        while self._open:
            name, merged = next(iter(self._open.items()))
            if merged.touched > now - PATIENCE and self._open_bytes <= MAX_OPEN_BYTES:
                break
            entries.append(self._close(name))
        entries += [_entry(name, self._open[name], whole=False) for name in changed if name in self._open]
        return sorted(entries, key=lambda entry: entry.id)

    def _close(self, name: _Name) -> HistogramEntry:
        merged = self._archive[name] = self._open.pop(name)
        self._open_steps[name[0]].remove(name[1])
        self._open_bytes -= merged.size
        self._archive_bytes += merged.size
        while self._archive_bytes > MAX_ARCHIVE_BYTES:
            self._archive_bytes -= self._archive.popitem(last=False)[1].size
        return _entry(name, merged, whole=True)


def _entry(name: _Name, merged: _Merged, *, whole: bool) -> HistogramEntry:
    (key, _), step = name
    return HistogramEntry(key, step, merged.parts[0], merged.time, id=merged.id, whole=whole)


# MERGED from console: Marks other ranks' console lines, folds what many of them repeat, and caps floods.


FOLD_FROM = 4


class ConsoleMerger:
    """Collects one turn's console text of all ranks. Only the coordinator's thread calls it."""

    def __init__(self) -> None:
        self._allowance = ConsoleRateLimit()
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
        lines = self._lines
        reports = self._reports
        self._lines = []
        self._reports = []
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
            allowed = self._allowance.filter(some, now)
            if allowed:
                yield stream, "\n".join(allowed) + "\n"


def _folded(texts: Sequence[tuple[int, str]]) -> Iterator[str]:
    ranks_of: dict[str, list[int]] = defaultdict(list)
    for rank, text in texts:
        ranks_of[text].append(rank)
    for text, ranks in ranks_of.items():
        groups = [ranks] if len(ranks) >= FOLD_FROM else [[rank] for rank in ranks]
        yield "".join(f"[{mark}] {line}\n" for mark in map(rank_ranges, groups) for line in text.splitlines())


# MERGED from system: Turns every node's hardware sample into a fixed set of series.


_WAIT_FOR_NODES = 2.0


class SystemMerger:
    """Owns the samples since the last `take`. Only the coordinator's thread calls it."""

    def __init__(self) -> None:
        self._fresh: dict[int, Mapping[str, float]] = {}
        self._nodes: set[int] = set()
        self._since = 0.0

    def add(self, rank: int, sample: Mapping[str, float], now: float) -> None:
        """One rank's sample covers its node. Other ranks may add a GPU that only they can see."""
        if "cpu_percent" in sample:
            self._since = self._since if self._nodes else now
            self._nodes.add(rank)
        self._fresh[rank] = sample

    def take(self, nodes: int, now: float, *, final: bool) -> dict[str, float]:
        """Means over the nodes, and the extremes that a mean would hide; empty until all have reported."""
        if not self._nodes or not (final or len(self._nodes) >= nodes or now - self._since > _WAIT_FOR_NODES):
            return {}
        found: dict[str, list[float]] = defaultdict(list)
        for sample in self._fresh.values():
            for name, value in sample.items():
                found[name].append(value)
        values = {"nodes": float(len(self._nodes))} | {name: statistics.fmean(v) for name, v in found.items()}
        self._fresh, self._nodes = {}, set()
        for name in ("cpu_percent", "memory_percent"):
            values[f"{name}_max"] = max(found[name])
        for name, pick in (("load_percent", min), ("memory_percent", max)):
            of_all = [v for key, some in found.items() if key.endswith(f"/{name}") for v in some]
            if of_all:
                values[f"gpu/{name}_{pick.__name__}"] = pick(of_all)
        return values
