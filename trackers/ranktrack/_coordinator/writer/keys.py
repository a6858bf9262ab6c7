"""Gives each source's keys their stored form and their names, over all attempts of a run.

A *tag* is what the script called a key, such as "loss". A *stored key* is the tag after its source's id, such
as "<1>/loss" (see `_model/sources.py`), and never changes. A *name* is what readers and backends show, such
as "wandb/loss". It may change when another source turns up, so the journal records names apart from the data.

The rule for names depends on what a run has had, and never on the order in which that came:

1. The tracker's keys keep their tags.
2. W&B's get "wandb/" in front beside a script's own tracker, and where the tracker has the same tag.
3. A writer's get "tensorboard/" in the same cases, and beside a W&B run that does not sync TensorBoard or has
   the same tag. Where several writers have one tag, each gets the name of its folder too.
4. Of keys that would still share a name, the first in this order keeps it. ranktrack's own series come last.

`NamingRule` is parts 1 to 3, and `KeyNamespace` part 4. `RunKeys` applies both, and journals the result. A
*writer* is a TensorBoard `SummaryWriter` in this module.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from ranktrack._journal.read.replay import Replay
from ranktrack._model.blocks import Block
from ranktrack._model.entries import FindingEntry, NamesEntry, SourceEntry
from ranktrack._model.names import FINDINGS_ABOUT_METRICS, KeyNames, Namespace, requoted, with_keys
from ranktrack._model.sources import (
    OWN_PREFIXES,
    TRACKER,
    WANDB,
    folder_labels,
    folder_shape,
    is_of_writer,
    is_own,
    may_continue_writer,
    sent_key,
    source_of,
    tag_of,
    writer_id,
)

T = TypeVar("T")

_NAMESPACES: tuple[Namespace, ...] = ("keys", "params", "patterns")
_OF_TRACKER = frozenset(["", TRACKER])
"""The tracker's keys have no id, unless they begin as ranktrack's own series do."""


class RunKeys:
    """Finds the stored key for each key of this attempt, and journals the sources and the names.

    A key is stored as it came, with two exceptions. A writer that continues one of an earlier attempt takes
    that one's id. And in a run that began before format 3, when keys had no ids, a key continues the old key
    that had its name.

    Only the coordinator's thread calls it. `write` adds an entry to the journal, and returns whether there
    was room for it.
    """

    def __init__(self, write: Callable[[SourceEntry | NamesEntry], bool]) -> None:
        self.names = KeyNames()
        self.renames = 0
        """How often a key that was in use has got another name."""
        self._write = write
        self._sources: dict[str, SourceEntry] = {}
        self._rule = NamingRule({})
        self._earlier_writers: set[str] = set()
        self._stored_ids: dict[str, str] = {}
        """For each source of this attempt, the id under which it is stored."""
        self._namespaces = {"keys": KeyNamespace(), "params": KeyNamespace()}
        self._patterns: set[str] = set()
        """The patterns and x axes of `define_metric`, which are renamed with the keys that they refer to."""
        self._stored_keys: dict[Namespace, dict[str, str]] = {space: {} for space in _NAMESPACES}

        # These two are for a run that began before format 3.
        self._old_key_of: dict[str, str] = {}
        """The inverse of `names.adopted`."""
        self._unclaimed_old_keys: set[str] = set()
        """The old keys that no source has continued yet."""

        # These three make up the next `NamesEntry`.
        self._new_names: dict[Namespace, dict[str, str]] = {space: {} for space in _NAMESPACES}
        self._newly_adopted: dict[str, str] = {}
        self._is_rename = False

    def resume(self, history: Replay) -> None:
        """Takes over the sources and keys of earlier attempts. `history` must show the stored keys."""
        contents = history.contents
        copies = {field: dict(getattr(contents.names, field)) for field in KeyNames.__struct_fields__}
        self.names = KeyNames(**copies)
        self._sources = dict(contents.sources)
        self._rule = NamingRule(self._sources)
        self._earlier_writers = self._sources.keys() - {WANDB}
        keys = [*history.metrics.keys, *(key for key in contents.record_keys() if not is_own(key))]
        for key in [*keys, *self.names.keys]:
            self._namespaces["keys"].add(key, self._rule)
        for name in contents.params:
            self._namespaces["params"].add(name, self._rule)
        self._patterns = {key for each in contents.definitions for key in (each.pattern, each.x) if key}
        self._old_key_of = {key: old for old, key in self.names.adopted.items()}
        if contents.has_keys_without_sources:
            self._unclaimed_old_keys = {key for key in keys if not source_of(key)} - self.names.adopted.keys()

    def add_source(self, entry: SourceEntry) -> None:
        """Journals a source, and renames the keys that it affects.

        Each rank that uses a source announces it. The lowest rank's folder names a writer.
        """
        if entry.id not in self._stored_ids:
            self._stored_ids[entry.id] = WANDB if entry.id == WANDB else self._id_for_writer(entry)
        new = replace(entry, id=self._stored_ids[entry.id])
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
            self._set_names("keys", self._namespaces["keys"].rename_all(self._rule))
            self._set_names("params", self._namespaces["params"].rename_all(self._rule))
            self._set_names("patterns", self._pattern_names(self._patterns))
            self.write_names()

    def stored_entry(self, entry: T) -> T:
        """Returns the entry with its stored keys. Their names are journaled first."""
        if isinstance(entry, FindingEntry) and entry.key and entry.what in FINDINGS_ABOUT_METRICS:
            # The stored text quotes the key, which readers replace by whatever its name is by then.
            entry = replace(entry, text=requoted(entry.text, self.name_of(entry.key), entry.key))
        stored = with_keys(entry, self._stored_key)
        self.write_names()
        return stored

    def stored_block(self, block: Block) -> Block:
        """Returns the block with its stored keys. If none is new, that takes no Python call per key."""
        try:
            keys = tuple(map(self._stored_keys["keys"].__getitem__, block.keys))
        except KeyError:
            keys = tuple(self._stored_key("keys", key) for key in block.keys)
            self.write_names()
        return block._replace(keys=keys)

    def name_of(self, metric: str) -> str:
        """Returns the present name of a metric of this attempt."""
        stored = self._stored_key("keys", metric)
        self.write_names()
        return self.names.name("keys", stored)

    def stored_id(self, source: str) -> str:
        return self._stored_ids.get(source, source)

    def keys_of(self, source: str) -> tuple[str, ...]:
        """Returns the stored keys that a source of this attempt has had so far, in any attempt."""
        stored_id = self.stored_id(source)
        found = [key for key in self._namespaces["keys"].wanted if source_of(key) == stored_id]
        found += [old for old, sent in self.names.adopted.items() if source_of(sent) == stored_id]
        # An old key does not say its source, so it counts if it has the prefix that this source would give.
        prefix = self._rule.prefix(stored_id, ())
        if prefix:
            found += [old for old in self._unclaimed_old_keys if old.startswith(prefix)]
        else:
            other_prefixes = ("wandb/", "tensorboard/", *OWN_PREFIXES)
            found += [old for old in self._unclaimed_old_keys if not old.startswith(other_prefixes)]
        return tuple(sorted(found))

    def for_ranks(self, by_stored_key: Mapping[str, T]) -> dict[str, T]:
        """Returns the mapping with the keys that the ranks send in place of the stored ones."""
        found = {key: by_stored_key[key] for key in self._unclaimed_old_keys & by_stored_key.keys()}
        for key, value in by_stored_key.items():
            found[sent_key(self.names.adopted.get(key, key))] = value
        return found

    def write_names(self) -> None:
        """Journals the names that have changed. What finds no room is written by the next call."""
        if not (self._newly_adopted or any(self._new_names.values())):
            return
        self._set_names("patterns", self._pattern_names(self._patterns))
        entry = NamesEntry(
            time=time.time(),
            keys=self._new_names["keys"],
            params=self._new_names["params"],
            patterns=self._new_names["patterns"],
            adopted=self._newly_adopted,
            is_rename=self._is_rename,
        )
        if self._write(entry):
            self._new_names = {space: {} for space in _NAMESPACES}
            self._newly_adopted = {}
            self._is_rename = False

    def _id_for_writer(self, entry: SourceEntry) -> str:
        """Returns the id of the earlier attempt's writer that this one continues, or else an unused id."""
        shapes = {id: folder_shape(source.folder, source.host) for id, source in self._sources.items()}
        shape = folder_shape(entry.folder, entry.host)
        candidates = [
            id
            for id in self._earlier_writers - set(self._stored_ids.values())
            if may_continue_writer(shape, shapes[id], list(shapes.values()))
        ]
        if candidates:
            # The very same folder is the best sign, and after that the same place in the order of creation.
            return min(
                candidates, key=lambda id: (self._sources[id].folder != entry.folder, id != entry.id, id)
            )
        ids = itertools.chain([entry.id], map(writer_id, itertools.count()))
        return next(id for id in ids if id not in self._sources)

    def _stored_key(self, space: Namespace, key: str) -> str:
        """Returns the stored key for one that a rank has sent. A new one gets its name."""
        stored = self._stored_keys[space].get(key)
        if stored:
            return stored
        stored = self.stored_id(source_of(key)) + tag_of(key)
        if space == "keys":
            stored = self._old_key_of.get(stored) or self._continue_old_key(stored)
        self._stored_keys[space][key] = stored
        if space == "patterns":
            self._patterns.add(stored)
            self._set_names(space, self._pattern_names([stored]), new_key=stored)
        elif stored not in self._namespaces[space].wanted:
            self._set_names(space, self._namespaces[space].add(stored, self._rule), new_key=stored)
            # A pattern follows the key that it names, also when that key is new and keeps its tag.
            if stored in self._patterns:
                self._set_names("patterns", self._pattern_names([stored]))
        return stored

    def _continue_old_key(self, key: str) -> str:
        """Returns the key from before format 3 that `key` continues, or else `key`.

        Such keys were stored under their names. Each goes to the first source that logs it.
        """
        source = source_of(key)
        if not source:
            self._unclaimed_old_keys.discard(key)
            return name_of_displaced_series(key) if is_own(key) and key in self.names.adopted else key
        if not self._unclaimed_old_keys or key in self._namespaces["keys"].wanted:
            return key
        prefix = self._rule.prefix(source, ())
        old_names = [prefix + tag_of(key)]
        if is_of_writer(key) and source in self._sources:
            folder_name = self._sources[source].folder.rpartition("/")[2]
            old_names.insert(0, f"{prefix}{folder_name}/{tag_of(key)}")
        for old in old_names:
            if old in self._unclaimed_old_keys:
                self._unclaimed_old_keys.remove(old)
                self.names.adopted[old] = key
                self._newly_adopted[old] = key
                self._old_key_of[key] = old
                return old
        return key

    def _pattern_names(self, patterns: Iterable[str]) -> dict[str, str]:
        """Returns the names of the taps' patterns. One that is a key has that key's name."""
        found = {}
        for pattern in patterns:
            source = source_of(pattern)
            if not source:
                continue
            if pattern in self._namespaces["keys"].wanted:
                found[pattern] = self.names.name("keys", pattern)
            else:
                found[pattern] = self._rule.prefix(source, ()) + tag_of(pattern)
        return found

    def _set_names(self, space: Namespace, names: Mapping[str, str], *, new_key: str | None = None) -> None:
        """Applies names, and notes them for `write_names`. For all but `new_key`, a change is a rename."""
        for key, name in names.items():
            if name != self.names.name(space, key):
                getattr(self.names, space)[key] = name
                self._new_names[space][key] = name
                if key != new_key:
                    self._is_rename = True
                    self.renames += 1


class NamingRule:
    """Parts 1 to 3 of the rule, for one set of sources."""

    def __init__(self, sources: Mapping[str, SourceEntry]) -> None:
        self._sources = dict(sources)
        self._is_beside_tracker = any(source.is_beside_own_tracker for source in sources.values())
        self._is_beside_wandb = WANDB in sources and not sources[WANDB].syncs_tensorboard
        self._labels = functools.cache(self._find_labels)

    def prefix(self, source: str, sharing: Collection[str]) -> str:
        """Returns what stands before a tag of `source`. `sharing` are all the sources that have this tag."""
        if source in _OF_TRACKER:
            return ""
        is_beside_tracker = self._is_beside_tracker or not _OF_TRACKER.isdisjoint(sharing)
        if source == WANDB:
            return "wandb/" if is_beside_tracker else ""
        prefix = "tensorboard/" if is_beside_tracker or self._is_beside_wandb or WANDB in sharing else ""
        writers = tuple(sorted(set(sharing) - _OF_TRACKER - {WANDB}))
        return f"{prefix}{self._labels(writers)[source]}/" if len(writers) > 1 else prefix

    def _find_labels(self, writers: tuple[str, ...]) -> dict[str, str]:
        """Returns a short label for each of these writers that tells it from the others."""
        known = [self._sources.get(writer) for writer in writers]
        folders = [source.folder if source else "writer" for source in known]
        hosts = [source.host if source else "" for source in known]
        return dict(zip(writers, folder_labels(folders, hosts), strict=True))


class KeyNamespace:
    """Gives stored keys distinct names. A new key costs work only for those that it collides with."""

    def __init__(self) -> None:
        self.wanted: dict[str, str] = {}
        """Each key's name by the `NamingRule`, which it gets unless a rival takes precedence."""
        self._sources_of_tag: defaultdict[str, set[str]] = defaultdict(set)
        self._rivals: defaultdict[str, set[str]] = defaultdict(set)
        """The keys that want each name."""

    def add(self, key: str, rule: NamingRule) -> dict[str, str]:
        """Adds a key. Returns its name, and those of all keys whose names it may have changed."""
        if is_own(key):
            return self._assign({key: key})
        tag = tag_of(key)
        self._sources_of_tag[tag].add(source_of(key))
        return self._assign(self._wanted_for(tag, rule))

    def rename_all(self, rule: NamingRule) -> dict[str, str]:
        """Returns the keys' names under a new rule."""
        wanted: dict[str, str] = {}
        for tag in self._sources_of_tag:
            wanted |= self._wanted_for(tag, rule)
        return self._assign(wanted)

    def _wanted_for(self, tag: str, rule: NamingRule) -> dict[str, str]:
        sharing = self._sources_of_tag[tag]
        return {source + tag: rule.prefix(source, sharing) + tag for source in sharing}

    def _assign(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """Notes what these keys want. Returns the names of the keys and of their old and new rivals."""
        contested = set(wanted.values())
        for key, name in wanted.items():
            old = self.wanted.get(key)
            if old:
                self._rivals[old].remove(key)
                contested.add(old)
            self._rivals[name].add(key)
        self.wanted.update(wanted)
        return {
            key: _name_among_rivals(key, name, index)
            for name in contested
            for index, key in enumerate(sorted(self._rivals[name], key=_precedence))
        }


def name_of_displaced_series(own: str) -> str:
    """Returns the name of a system metric or phase whose usual name the script has taken."""
    return own.replace("/", "/ranktrack/", 1)


def _name_among_rivals(key: str, wanted: str, index: int) -> str:
    if index == 0:
        return wanted
    return name_of_displaced_series(wanted) if is_own(key) else f"{wanted}#{index + 1}"


def _precedence(key: str) -> tuple[bool, int, int, str]:
    """Orders rivals. A writer whose own tag is the name comes before one that got it by its folder."""
    order_of_source = {"": 0, TRACKER: 0, WANDB: 1}.get(source_of(key), 2)
    return is_own(key), order_of_source, -len(tag_of(key)), key
