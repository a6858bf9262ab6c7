"""The sources and keys of one run, over all of its attempts. No I/O."""

from __future__ import annotations

import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from ranktrack._journal.read.replay import Replay
from ranktrack._model import sources
from ranktrack._model import sources as writer_folders
from ranktrack._model.blocks import Block
from ranktrack._model.entries import FindingEntry, NamesEntry, SourceEntry
from ranktrack._model.names import FINDINGS_ABOUT_METRICS, KeyNames, Namespace, requoted, with_keys
from ranktrack._model.sources import TRACKER, WANDB, is_own, source_of, tag_of

T = TypeVar("T")

_SPACES: tuple[Namespace, ...] = "keys", "params", "patterns"


class RunKeys:
    """Finds the stored key for each key of this attempt, and journals the sources and the names.

    A key is stored as it came, with two exceptions. A writer that continues one of an earlier attempt takes
    its id. And in a run that began before format 3, a key continues the old one that had its name.

    Only the coordinator's thread calls it. `write` returns whether the journal had room.
    """

    def __init__(self, write: Callable[[SourceEntry | NamesEntry], bool]) -> None:
        self.names = KeyNames()
        self.renames = 0
        """How often a key that was in use has got another name."""
        self._write = write
        self._sources: dict[str, SourceEntry] = {}
        self._rule = NamingRule({})
        self._earlier_writers: set[str] = set()
        self._ids: dict[str, str] = {}  # for each writer of this attempt, the id that it is stored under
        self._namespaces = {"keys": KeyNamespace(), "params": KeyNamespace()}
        self._patterns: set[str] = set()
        self._stored: dict[Namespace, dict[str, str]] = {space: {} for space in _SPACES}
        self._continued: dict[str, str] = {}  # the inverse of `names.adopted`
        self._unclaimed: set[str] = set()  # keys of an old format that no source has continued yet
        self._changes: dict[Namespace, dict[str, str]] = {space: {} for space in _SPACES}
        self._adopted: dict[str, str] = {}
        self._is_rename = False

    def resume(self, history: Replay) -> None:
        """`history` has the stored keys."""
        contents = history.contents
        self.names = KeyNames(
            **{field: dict(getattr(contents.names, field)) for field in KeyNames.__struct_fields__}
        )
        self._sources = dict(contents.sources)
        self._rule = NamingRule(self._sources)
        self._earlier_writers = self._sources.keys() - {WANDB}
        keys = [*history.metrics.keys, *(key for key in contents.record_keys() if not is_own(key))]
        for key in [*keys, *self.names.keys]:
            self._namespaces["keys"].add(key, self._rule)
        for name in contents.params:
            self._namespaces["params"].add(name, self._rule)
        self._patterns = {key for each in contents.definitions for key in (each.pattern, each.x) if key}
        self._continued = {key: old for old, key in self.names.adopted.items()}
        if contents.has_keys_without_sources:
            self._unclaimed = {key for key in keys if not source_of(key)} - self.names.adopted.keys()

    def add_source(self, entry: SourceEntry) -> None:
        """Each rank that uses a source announces it. The lowest one's folder names a writer."""
        if entry.id not in self._ids:
            self._ids[entry.id] = WANDB if entry.id == WANDB else self._id_for_writer(entry)
        new = replace(entry, id=self._ids[entry.id])
        old = self._sources.get(new.id)
        if old:
            is_lower = new.rank < old.rank and new.id not in self._earlier_writers
            new = replace(
                new if is_lower else old,
                syncs_tensorboard=old.syncs_tensorboard and new.syncs_tensorboard,
                is_beside_own_tracker=old.is_beside_own_tracker or new.is_beside_own_tracker,
            )
        if new != old:
            self._sources[new.id] = new
            self._write(new)
            self._rule = NamingRule(self._sources)
            self._note("keys", self._namespaces["keys"].rename_all(self._rule))
            self._note("params", self._namespaces["params"].rename_all(self._rule))
            self._note("patterns", self._pattern_names(self._patterns))
            self.write_names()

    def stored_entry(self, entry: T) -> T:
        """The entry as the journal is to have it. The names that it needs are written first."""
        if isinstance(entry, FindingEntry) and entry.key and entry.what in FINDINGS_ABOUT_METRICS:
            entry = replace(entry, text=requoted(entry.text, self.name_of(entry.key), entry.key))
        stored = with_keys(entry, self._store)
        self.write_names()
        return stored

    def stored_block(self, block: Block) -> Block:
        try:
            keys = tuple(map(self._stored["keys"].__getitem__, block.keys))
        except KeyError:
            keys = tuple(self._store("keys", key) for key in block.keys)
            self.write_names()
        return block._replace(keys=keys)

    def name_of(self, metric: str) -> str:
        """The present name of a metric of this attempt."""
        stored = self._store("keys", metric)
        self.write_names()
        return self.names.name("keys", stored)

    def stored_id(self, source: str) -> str:
        return self._ids.get(source, source)

    def keys_of(self, source: str) -> tuple[str, ...]:
        """The stored keys that a source of this attempt has had so far, in any attempt."""
        stored_id = self.stored_id(source)
        found = [key for key in self._namespaces["keys"].wanted if source_of(key) == stored_id]
        found += [old for old, sent in self.names.adopted.items() if source_of(sent) == stored_id]
        prefix = self._rule.prefix(stored_id, ())
        others = ("wandb/", "tensorboard/", *sources.OWN_PREFIXES)
        for old in self._unclaimed:
            if old.startswith(prefix) if prefix else not old.startswith(others):
                found.append(old)
        return tuple(sorted(found))

    def for_ranks(self, by_stored_key: Mapping[str, T]) -> dict[str, T]:
        """The same, by the keys that the ranks send."""
        found = {key: by_stored_key[key] for key in self._unclaimed & by_stored_key.keys()}
        for key, value in by_stored_key.items():
            found[sources.sent_key(self.names.adopted.get(key, key))] = value
        return found

    def write_names(self) -> None:
        """What finds no room in the journal is written with the next call."""
        if not (self._adopted or any(self._changes.values())):
            return
        self._note("patterns", self._pattern_names(self._patterns))
        changes = self._changes
        entry = NamesEntry(
            time=time.time(),
            keys=changes["keys"],
            params=changes["params"],
            patterns=changes["patterns"],
            adopted=self._adopted,
            is_rename=self._is_rename,
        )
        if self._write(entry):
            self._changes = {space: {} for space in _SPACES}
            self._adopted = {}
            self._is_rename = False

    def _id_for_writer(self, entry: SourceEntry) -> str:
        shapes = {id: writer_folders.folder_shape(one.folder, one.host) for id, one in self._sources.items()}
        shape = writer_folders.folder_shape(entry.folder, entry.host)
        candidates = [
            id
            for id in self._earlier_writers - set(self._ids.values())
            if writer_folders.may_continue_writer(shape, shapes[id], list(shapes.values()))
        ]
        if candidates:
            return min(
                candidates, key=lambda id: (self._sources[id].folder != entry.folder, id != entry.id, id)
            )
        unused = itertools.chain([entry.id], map(sources.writer_id, itertools.count()))
        return next(id for id in unused if id not in self._sources)

    def _store(self, space: Namespace, key: str) -> str:
        stored = self._stored[space].get(key)
        if stored:
            return stored
        source = source_of(key)
        stored = self.stored_id(source) + tag_of(key)
        if space == "keys":
            stored = self._continued.get(stored) or self._continue_old_key(stored)
        self._stored[space][key] = stored
        if space == "patterns":
            self._patterns.add(stored)
            self._note(space, self._pattern_names([stored]), new=stored)
        elif stored not in (namespace := self._namespaces[space]).wanted:
            self._note(space, namespace.add(stored, self._rule), new=stored)
            # A pattern follows the key that it names, also when that key is new and keeps its tag.
            if stored in self._patterns:
                self._note("patterns", self._pattern_names([stored]))
        return stored

    def _continue_old_key(self, key: str) -> str:
        """Before format 3, keys were stored under their names. Each goes to the first source to log it."""
        source = source_of(key)
        tag = tag_of(key)
        if not source:
            self._unclaimed.discard(key)
            return stepped_aside(key) if is_own(key) and key in self.names.adopted else key
        if not self._unclaimed or key in self._namespaces["keys"].wanted:
            return key
        prefix = self._rule.prefix(source, ())
        names = [prefix + tag]
        if sources.is_of_writer(key) and source in self._sources:
            names.insert(0, f"{prefix}{self._sources[source].folder.rpartition('/')[2]}/{tag}")
        for old in filter(self._unclaimed.__contains__, names):
            self._unclaimed.remove(old)
            self.names.adopted[old] = self._adopted[old] = key
            self._continued[key] = old
            return old
        return key

    def _pattern_names(self, patterns: Iterable[str]) -> dict[str, str]:
        found = {}
        for pattern in patterns:
            source = source_of(pattern)
            if source:
                is_key = pattern in self._namespaces["keys"].wanted
                general = self._rule.prefix(source, ()) + tag_of(pattern)
                found[pattern] = self.names.name("keys", pattern) if is_key else general
        return found

    def _note(self, space: Namespace, names: Mapping[str, str], *, new: str | None = None) -> None:
        """`new` is the one key among them that nothing has been stored for."""
        for key, name in names.items():
            if name != self.names.name(space, key):
                getattr(self.names, space)[key] = self._changes[space][key] = name
                if key != new:
                    self._is_rename = True
                    self.renames += 1


# MERGED from naming: The rule by which keys get their names. It depends on what a run has had, and never on
# the order. No I/O.
# MERGED from naming: 1. The tracker's keys keep their names.
# MERGED from naming: 2. W&B's get "wandb/" in front beside a script's own tracker, and where the tracker
# has the same key.
# MERGED from naming: 3. A writer's get "tensorboard/" in the same cases, and beside a W&B run that does not
# sync TensorBoard or has
# MERGED from naming:    the same key. Where several writers have one tag, each gets the name of its folder
# too.
# MERGED from naming: 4. Of keys that would still share a name, the first in this order keeps it.
# ranktrack's own series come last.


_OF_TRACKER = frozenset(["", TRACKER])


class NamingRule:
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
        return dict(zip(writers, writer_folders.folder_labels(folders, hosts), strict=True))


class KeyNamespace:
    """Owns stored keys and their names. A new key costs work only for those that it collides with."""

    def __init__(self) -> None:
        self.wanted: dict[str, str] = {}
        """Each key's name by the `NamingRule`, which is not always its own."""
        self._users: defaultdict[str, set[str]] = defaultdict(set)  # the sources of each tag
        self._rivals: defaultdict[str, set[str]] = defaultdict(set)  # the keys that want each name

    def add(self, key: str, rule: NamingRule) -> dict[str, str]:
        """Returns the names of this key and of all that it may have changed."""
        if is_own(key):
            return self._settle({key: key})
        tag = tag_of(key)
        self._users[tag].add(source_of(key))
        return self._settle(self._wanted_for(tag, rule))

    def rename_all(self, rule: NamingRule) -> dict[str, str]:
        wanted: dict[str, str] = {}
        for tag in self._users:
            wanted |= self._wanted_for(tag, rule)
        return self._settle(wanted)

    def _wanted_for(self, tag: str, rule: NamingRule) -> dict[str, str]:
        users = self._users[tag]
        return {source + tag: rule.prefix(source, users) + tag for source in users}

    def _settle(self, wanted: Mapping[str, str]) -> dict[str, str]:
        contested = set(wanted.values())
        for key, name in wanted.items():
            old = self.wanted.get(key)
            if old:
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
