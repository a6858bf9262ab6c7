"""Combines what several ranks log, other than metrics, so that the run has each thing once.

- `Deduplicator` lets params, definitions, annotations and references count once, however many ranks log them.
- `HistogramMerger` adds up the ranks' histograms of one key and step.
- `ConsoleMerger` marks each line with its rank, and folds the lines that many ranks print.
- `SystemMerger` turns the nodes' hardware samples into one set of series.

Each `RunWriter` has the first two, and the `Dispatcher` the last two. Only the coordinator's thread calls
them. They do no I/O and read no clock.
"""

from __future__ import annotations

import itertools
import re
import statistics
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from ranktrack._capture.console import ConsoleRateLimit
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
from ranktrack._runtime import timeouts

MAX_OPEN_BYTES = 32 << 20
"""Beyond this much memory, the longest untouched histograms count as complete."""
MAX_ARCHIVE_BYTES = 32 << 20
"""This much memory is spent on complete histograms, so that a late rank can still add to one."""
_HISTOGRAM_OVERHEAD_BYTES = 500
"""What a histogram costs in memory beside its buckets."""
FOLD_FROM = 4
"""A line that this many ranks print is shown once. With fewer, each rank's lines stay in their own order."""

_Definition = tuple[str, str | None, str | None]
"""The pattern, `x` and `best` of a `define_metric`."""
_DROPPED = object()
"""It stands for the value of a param that was removed."""


class Deduplicator:
    """Owns what this attempt's ranks have set, defined, annotated and referred to, and which rank did.

    Where ranks disagree, the lowest one wins, whichever comes first.
    """

    def __init__(self, tags: Iterable[str]) -> None:
        self._tags = set(tags)
        self._times_by_rank: Counter[tuple[_Definition, int]] = Counter()
        self._most_times: Counter[_Definition] = Counter()
        self._definitions: list[_Definition] = []
        """The definitions that were journaled, with the latest last."""
        self._references: dict[tuple[str, str], int] = {}
        """The first rank to refer to each name and URI."""
        self._annotations = _LowestRankWins()
        """The summary's values by their names, and the notes under None."""
        self._states = _LowestRankWins()
        self._params = _LowestRankWins()
        self._params_outside_config: set[str] = set()
        """The params that were logged by other means than a W&B config, which therefore cannot drop them."""
        self._config_of_rank: dict[int, set[str]] = {}
        """The params that each rank's W&B config has."""
        self._earlier_config: set[str] = set()

    def resume(self, config: Iterable[str]) -> None:
        """Notes the params that are an earlier attempt's W&B config."""
        self._earlier_config = set(config)

    def is_new_definition(self, entry: DefinitionEntry) -> bool:
        """Returns whether to journal it. A rank's Nth use of a definition counts if no other has had N."""
        definition = (entry.pattern, entry.x, entry.best)
        self._times_by_rank[definition, entry.rank] += 1
        if self._times_by_rank[definition, entry.rank] <= self._most_times[definition]:
            return False
        self._most_times[definition] += 1
        if self._most_times[definition] > 1:
            # A loop may repeat its definitions at every step. A repeat matters only after an override.
            index = self._definitions.index(definition)
            if not any(_may_override(later, definition) for later in self._definitions[index + 1 :]):
                return False
            del self._definitions[index]
        self._definitions.append(definition)
        return True

    def is_new_reference(self, entry: ReferenceEntry) -> bool:
        """Returns whether to journal it. The same rank may repeat one, as its target may have changed."""
        return self._references.setdefault((entry.name, entry.uri), entry.rank) == entry.rank

    def is_new_state(self, entry: ConfigEntry | WandbStateEntry) -> bool:
        """Returns whether to journal an entry of a kind of which only the latest counts."""
        state = entry.leaves if isinstance(entry, ConfigEntry) else entry.state
        return self._states.set(type(entry).__name__, state, entry.rank)

    def new_params(self, entry: ParamsEntry) -> ParamsEntry | None:
        """Returns the params to journal: all of rank 0's, and those of another rank that change anything."""
        values = {}
        for name, value in entry.values.items():
            is_change = self._params.set(name, value, entry.rank)
            if is_change or entry.rank == 0:
                values[name] = value
        if not entry.of_config:
            self._params_outside_config.update(entry.values)
        dropped = []
        for name in entry.dropped:
            if name not in self._params_outside_config and self._params.set(name, _DROPPED, entry.rank):
                dropped.append(name)
        return replace(entry, values=values, dropped=tuple(dropped)) if values or dropped else None

    def params_dropped_by(self, entry: ConfigEntry) -> ParamsEntry | None:
        """Returns an entry that drops the params which have gone from this rank's config."""
        names = {leaf.param for leaf in entry.leaves}
        gone = self._config_of_rank.get(entry.rank, set()) - names
        self._config_of_rank[entry.rank] = names
        return self.new_params(ParamsEntry({}, entry.time, entry.rank, tuple(sorted(gone))))

    def take_stale_config(self) -> tuple[str, ...]:
        """Returns, once, the params of an earlier attempt's config that this attempt's does not have."""
        if not self._config_of_rank:
            return ()
        stale = self._earlier_config - self._params.values.keys()
        self._earlier_config = set()
        return tuple(sorted(stale))

    def new_annotation(self, entry: AnnotationEntry) -> AnnotationEntry | None:
        """Returns the part of an annotation that changes anything."""
        tags = tuple(tag for tag in entry.tags if tag not in self._tags)
        self._tags.update(tags)
        notes = entry.notes
        if notes is not None and not self._annotations.set(None, notes, entry.rank):
            notes = None
        summary = {}
        for name, value in entry.summary.items():
            if self._annotations.set(name, value, entry.rank):
                summary[name] = value
        is_change = tags or summary or notes is not None
        return replace(entry, tags=tags, notes=notes, summary=summary) if is_change else None


class _LowestRankWins:
    """Named values, of which a rank can change only those that no lower rank has set."""

    def __init__(self) -> None:
        self.values: dict[str | None, tuple[int, Any]] = {}

    def set(self, name: str | None, value: Any, rank: int) -> bool:
        """Returns whether the value has changed."""
        old = self.values.get(name)
        if old and old[0] < rank:
            return False
        self.values[name] = (rank, value)
        return old is None or old[1] != value


def _may_override(later: _Definition, earlier: _Definition) -> bool:
    """Returns whether `later` may give a key of `earlier` another axis or another best side.

    Two patterns can match the same key only if they agree up to the first wildcard.
    """
    first, second = (re.split(r"[*?\[]", definition[0])[0] for definition in (later, earlier))
    differs = any(new and old and new != old for new, old in zip(later[1:], earlier[1:], strict=True))
    return differs and (first.startswith(second) or second.startswith(first))


_HistogramSeries = tuple[str, int]
"""A key, and how often its source had been purged in this attempt."""
_HistogramId = tuple[_HistogramSeries, int]
"""A series and a step."""


@dataclass
class _MergedHistogram:
    id: int
    """A later journal entry with the same id replaces an earlier one."""
    time: float
    timed_by: int
    """The rank whose part came first, and was logged at `time`. A purge goes by that rank's own moment."""
    parts: list[bytes] = field(default_factory=list)
    """The ranks' encoded buckets. `HistogramMerger.take` merges them into one."""
    touched: float = 0.0

    @property
    def size(self) -> int:
        return _HISTOGRAM_OVERHEAD_BYTES + sum(map(len, self.parts))


class HistogramMerger:
    """Owns the open histograms, and an archive of the latest complete ones for the ranks that come late.

    A histogram is complete once every rank has logged its key at a later step, or when nothing has been added
    for a while. Until then each change is written as a provisional entry, so that a crash loses none.
    """

    def __init__(self) -> None:
        self._open: OrderedDict[_HistogramId, _MergedHistogram] = OrderedDict()
        """The longest untouched histogram comes first."""
        self._archive: OrderedDict[_HistogramId, _MergedHistogram] = OrderedDict()
        self._open_bytes = 0
        self._archive_bytes = 0
        self._open_steps: defaultdict[_HistogramSeries, set[int]] = defaultdict(set)
        self._last_steps: defaultdict[_HistogramSeries, dict[int, int]] = defaultdict(dict)
        """Each rank's last step in each series."""
        self._changed: dict[_HistogramId, None] = {}
        """The histograms that have changed since the last `take`, as an ordered set."""
        self._advanced: set[_HistogramSeries] = set()
        self._ids = itertools.count()

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def add(self, part: HistogramEntry, step: int, now: float, purges: int = 0) -> None:
        """Adds one rank's histogram. `purges` keeps apart those from before and after a `purge_step`."""
        series = (part.key, purges)
        name = (series, step)
        self._last_steps[series][part.rank] = step
        self._advanced.add(series)
        if not part.buckets:
            return
        merged = self._open.pop(name, None) or self._open_histogram(name, part)
        merged.parts.append(part.buckets)
        merged.touched = now
        self._open_bytes += len(part.buckets)
        self._open[name] = merged
        self._changed[name] = None
        self._open_steps[series].add(step)

    def take(self, world_size: int, now: float) -> list[HistogramEntry]:
        """Returns the entries to write. With an infinite `now`, all histograms become complete."""
        changed = self._changed
        self._changed = {}
        for name in changed:
            self._merge_parts(self._open[name])
        entries = [*self._close_passed(world_size), *self._close_idle(now)]
        for name in changed:
            if name in self._open:
                entries.append(_histogram_entry(name, self._open[name], is_complete=False))
        return sorted(entries, key=lambda entry: entry.id)

    def _open_histogram(self, name: _HistogramId, part: HistogramEntry) -> _MergedHistogram:
        """Takes a histogram back from the archive, or begins it with the time of this part."""
        merged = self._archive.pop(name, None)
        if merged:
            self._archive_bytes -= merged.size
        else:
            merged = _MergedHistogram(next(self._ids), part.time, part.rank)
        self._open_bytes += merged.size
        return merged

    def _merge_parts(self, merged: _MergedHistogram) -> None:
        if len(merged.parts) > 1:
            self._open_bytes -= merged.size
            merged.parts = [buckets.merged(list(map(buckets.decoded, merged.parts))).encoded()]
            self._open_bytes += merged.size

    def _close_passed(self, world_size: int) -> Iterator[HistogramEntry]:
        """Completes the histograms whose steps all ranks have passed."""
        while self._advanced:
            series = self._advanced.pop()
            last_steps = self._last_steps[series]
            if len(last_steps) >= world_size:
                slowest = min(last_steps.values())
                for step in [step for step in self._open_steps[series] if step < slowest]:
                    yield self._close((series, step))

    def _close_idle(self, now: float) -> Iterator[HistogramEntry]:
        """Completes the histograms that have waited too long, or take too much memory."""
        while self._open:
            name, merged = next(iter(self._open.items()))
            if merged.touched > now - timeouts.COORDINATOR_IDLE_POINT and self._open_bytes <= MAX_OPEN_BYTES:
                return
            yield self._close(name)

    def _close(self, name: _HistogramId) -> HistogramEntry:
        series, step = name
        merged = self._open.pop(name)
        self._open_steps[series].remove(step)
        self._open_bytes -= merged.size
        self._archive[name] = merged
        self._archive_bytes += merged.size
        while self._archive_bytes > MAX_ARCHIVE_BYTES:
            _, oldest = self._archive.popitem(last=False)
            self._archive_bytes -= oldest.size
        return _histogram_entry(name, merged, is_complete=True)


def _histogram_entry(name: _HistogramId, merged: _MergedHistogram, *, is_complete: bool) -> HistogramEntry:
    (key, _), step = name
    return HistogramEntry(
        key, step, merged.parts[0], merged.time, id=merged.id, whole=is_complete, timed_by=merged.timed_by
    )


class _ConsoleLine(NamedTuple):
    stream: Stream
    text: str
    occurrence: int
    """A rank's second printing of a text is folded with the other ranks' second, and so is not lost."""


class ConsoleMerger:
    """Collects one tick's console text of all ranks, and limits the rate of all but rank 0's."""

    def __init__(self) -> None:
        self._rate_limit = ConsoleRateLimit()
        self._texts: list[tuple[int, Stream, str]] = []
        self._reports: list[tuple[int, str]] = []

    def add(self, rank: int, stream: Stream, lines: str) -> None:
        self._texts.append((rank, stream, lines))

    def add_report(self, rank: int, text: str) -> None:
        """Adds a traceback or a stack. It is never cut, and is folded only with those that equal it."""
        if text:
            self._reports.append((rank, text))

    def take(self, now: float) -> list[tuple[Stream, str]]:
        """Returns the text to store, in entire lines. Those that rank 0 printed are left as they are."""
        texts = self._texts
        reports = self._reports
        self._texts = []
        self._reports = []
        found = [(stream, text) for rank, stream, text in texts if rank == 0]
        for stream, lines in _marked_lines(texts).items():
            allowed = self._rate_limit.filter(lines, now)
            if allowed:
                found.append((stream, "\n".join(allowed) + "\n"))
        found += [("stderr", text) for text in _marked_reports(reports)]
        return found


def _marked_lines(texts: Sequence[tuple[int, Stream, str]]) -> dict[Stream, list[str]]:
    """Returns the lines of the ranks other than 0, each after the rank or the ranks that printed it."""
    ranks_of: dict[_ConsoleLine, list[int]] = defaultdict(list)
    occurrences: Counter[tuple[int, str, str]] = Counter()
    printed = []
    for rank, stream, lines in texts:
        if rank == 0:
            continue
        for text in lines.split("\n")[:-1]:
            occurrences[rank, stream, text] += 1
            line = _ConsoleLine(stream, text, occurrences[rank, stream, text])
            ranks_of[line].append(rank)
            printed.append((rank, line))
    marked: dict[Stream, list[str]] = defaultdict(list)
    for rank, line in printed:
        ranks = ranks_of[line] if len(ranks_of[line]) >= FOLD_FROM else [rank]
        if rank == ranks[0]:
            marked[line.stream].append(f"[{rank_ranges(ranks)}] {line.text}")
    return marked


def _marked_reports(reports: Sequence[tuple[int, str]]) -> Iterator[str]:
    ranks_of: dict[str, list[int]] = defaultdict(list)
    for rank, text in reports:
        ranks_of[text].append(rank)
    for text, ranks in ranks_of.items():
        groups = [ranks] if len(ranks) >= FOLD_FROM else [[rank] for rank in ranks]
        yield "".join(f"[{mark}] {line}\n" for mark in map(rank_ranges, groups) for line in text.splitlines())


class SystemMerger:
    """Turns the nodes' hardware samples into a set of series that does not grow with the number of nodes."""

    def __init__(self) -> None:
        self._samples: dict[int, Mapping[str, float]] = {}
        """Each rank's latest sample since the last `take`."""
        self._node_samplers: set[int] = set()
        """The ranks among them whose sample covers a node."""
        self._first_arrived_at = 0.0

    def add(self, rank: int, sample: Mapping[str, float], now: float) -> None:
        """Adds a sample. One rank's covers its node, and other ranks may add a GPU that only they can see."""
        if "cpu_percent" in sample:
            if not self._node_samplers:
                self._first_arrived_at = now
            self._node_samplers.add(rank)
        self._samples[rank] = sample

    def take(self, nodes: int, now: float, *, final: bool) -> dict[str, float]:
        """Returns the means over the nodes, and the extremes that a mean would hide.

        The result is empty until all `nodes` have reported, or have had the time to.
        """
        reported = len(self._node_samplers)
        is_overdue = final or now - self._first_arrived_at > timeouts.COORDINATOR_SYSTEM_SAMPLES
        if not reported or not (reported >= nodes or is_overdue):
            return {}
        readings: dict[str, list[float]] = defaultdict(list)
        for sample in self._samples.values():
            for name, value in sample.items():
                readings[name].append(value)
        self._samples = {}
        self._node_samplers = set()

        values = {"nodes": float(reported)}
        values |= {name: statistics.fmean(of_nodes) for name, of_nodes in readings.items()}
        for name in ("cpu_percent", "memory_percent"):
            values[f"{name}_max"] = max(readings[name])
        for name, pick in (("load_percent", min), ("memory_percent", max)):
            of_gpus = [value for key in readings if key.endswith(f"/{name}") for value in readings[key]]
            if of_gpus:
                values[f"gpu/{name}_{pick.__name__}"] = pick(of_gpus)
        return values
