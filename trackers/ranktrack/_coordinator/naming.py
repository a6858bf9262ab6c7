"""The rule by which keys get their names. It depends on what a run has had, and never on the order. No I/O.

1. The tracker's keys keep their names.
2. W&B's get "wandb/" in front beside a script's own tracker, and where the tracker has the same key.
3. A writer's get "tensorboard/" in the same cases, and beside a W&B run that does not sync TensorBoard or has
   the same key. Where several writers have one tag, each gets the name of its folder too.
4. Of keys that would still share a name, the first in this order keeps it. ranktrack's own series come last.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping

from ranktrack._model import writer_folders
from ranktrack._model.entries import SourceEntry
from ranktrack._model.sources import TRACKER, WANDB, is_own, source_of, tag_of

_OF_TRACKER = frozenset(["", TRACKER])


class Rule:
    """Parts 1 to 3, for one set of sources."""

    def __init__(self, sources: Mapping[str, SourceEntry]) -> None:
        self._sources = dict(sources)
        self._is_beside_tracker = any(source.is_beside_own_tracker for source in sources.values())
        self._is_beside_wandb = WANDB in sources and not sources[WANDB].syncs_tensorboard
        self._labels = functools.cache(self._find_labels)

    def prefix(self, source: str, users: Collection[str]) -> str:
        """What stands before a tag of `source`. `users` are all the sources that have this tag."""
        if source in _OF_TRACKER:
            return ""
        is_beside_tracker = self._is_beside_tracker or not _OF_TRACKER.isdisjoint(users)
        if source == WANDB:
            return "wandb/" if is_beside_tracker else ""
        prefix = "tensorboard/" if is_beside_tracker or self._is_beside_wandb or WANDB in users else ""
        writers = tuple(sorted(set(users) - _OF_TRACKER - {WANDB}))
        return f"{prefix}{self._labels(writers)[source]}/" if len(writers) > 1 else prefix

    def _find_labels(self, writers: tuple[str, ...]) -> dict[str, str]:
        known = [self._sources.get(writer) for writer in writers]
        folders = [source.folder if source else "writer" for source in known]
        hosts = [source.host if source else "" for source in known]
        return dict(zip(writers, writer_folders.labels(folders, hosts), strict=True))


class Namespace:
    """Owns stored keys and their names. A new key costs work only for those that it collides with."""

    def __init__(self) -> None:
        self.wanted: dict[str, str] = {}
        """Each key's name by the `Rule`, which is not always its own."""
        self._users: defaultdict[str, set[str]] = defaultdict(set)  # the sources of each tag
        self._rivals: defaultdict[str, set[str]] = defaultdict(set)  # the keys that want each name

    def add(self, key: str, rule: Rule) -> dict[str, str]:
        """Returns the names of this key and of all that it may have changed."""
        if is_own(key):
            return self._settle({key: key})
        tag = tag_of(key)
        self._users[tag].add(source_of(key))
        return self._settle(self._wanted_for(tag, rule))

    def rename_all(self, rule: Rule) -> dict[str, str]:
        wanted: dict[str, str] = {}
        for tag in self._users:
            wanted |= self._wanted_for(tag, rule)
        return self._settle(wanted)

    def _wanted_for(self, tag: str, rule: Rule) -> dict[str, str]:
        users = self._users[tag]
        return {source + tag: rule.prefix(source, users) + tag for source in users}

    def _settle(self, wanted: Mapping[str, str]) -> dict[str, str]:
        contested = set(wanted.values())
        for key, name in wanted.items():
            if old := self.wanted.get(key):
                self._rivals[old].remove(key)
                contested.add(old)
            self._rivals[name].add(key)
        self.wanted.update(wanted)
        return {
            key: _name_in_place(key, name, place)
            for name in contested
            for place, key in enumerate(sorted(self._rivals[name], key=_precedence))
        }


def stepped_aside(own: str) -> str:
    """The name of a system metric or phase when the script has taken the usual one."""
    return own.replace("/", "/ranktrack/", 1)


def _name_in_place(key: str, wanted: str, place: int) -> str:
    if not place:
        return wanted
    return stepped_aside(wanted) if is_own(key) else f"{wanted}#{place + 1}"


def _precedence(key: str) -> tuple[bool, int, int, str]:
    """Among writers, one whose own tag is the name comes before one that got it by its folder."""
    source = source_of(key)
    order = 0 if source in _OF_TRACKER else 1 if source == WANDB else 2
    return is_own(key), order, -len(tag_of(key)), key
