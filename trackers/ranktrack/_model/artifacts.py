"""Defines the versions of an artifact, and which of them each alias means.

Copies and references of one name share one series of versions. An entry says which aliases its call gave.
Where an alias is now is never stored: it is on the newest version that was given it and is not abandoned.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

import msgspec

from ranktrack._model.entries import ArtifactEntry, ReferenceEntry
from ranktrack._model.records import TrackerError
from ranktrack._model.text import checked_key

LATEST = "latest"
"""Every version is given this alias."""
BEST = "best"

_LABEL = re.compile(r"v[0-9]+")
_MOST_DESCRIBED = 3


class Version(msgspec.Struct):
    """One call of `log_artifact`. The index saves these fields."""

    entry: ArtifactEntry | ReferenceEntry
    number: int
    end: int
    """The offset at which the entry ends in the journal."""
    is_abandoned: bool = False

    @property
    def label(self) -> str:
        return f"v{self.number}"

    @property
    def title(self) -> str:
        return self.label if self.entry.step is None else f"{self.label} at step {self.entry.step}"


def next_number(versions: Sequence[Version]) -> int:
    return versions[-1].number + 1 if versions else 0


def aliases_of(versions: Iterable[Version]) -> dict[str, Version]:
    """Returns the version that each alias means, including `LATEST`. The oldest version comes first."""
    return {
        alias: version
        for version in versions
        if not version.is_abandoned
        for alias in (LATEST, *version.entry.aliases)
    }


def checked_aliases(given: object) -> tuple[str, ...]:
    """Returns the distinct aliases in a text or a collection of texts, without the implied `LATEST`."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        aliases = list(given)
    else:
        aliases = [] if given is None else [given]
    for alias in aliases:
        if not (isinstance(alias, str) and alias):
            raise TrackerError(f"the alias {alias!r} must be a non-empty string, such as 'best' or 'epoch-3'")
        if _LABEL.fullmatch(alias):
            raise TrackerError(f"the alias {alias!r} would hide a version: choose another, such as 'best'")
    return tuple(dict.fromkeys(checked_key(alias, "alias") for alias in aliases if alias != LATEST))


def describe(versions: Sequence[Version], is_gone: Callable[[Version], bool] = lambda _: False) -> str:
    """Returns a line such as "v29 at step 2900 (latest), v12 at step 1200 (best), 30 in all"."""
    aliases = aliases_of(versions)
    named: dict[str, list[str]] = {}
    # With an alias for each epoch, these two must not be crowded out.
    for alias in dict.fromkeys([LATEST, BEST, *reversed(aliases)]):
        if alias in aliases:
            named.setdefault(aliases[alias].title, []).append(alias)
    parts = [
        f"{title} ({', '.join(names)}{'; its copy is gone' if is_gone(aliases[names[0]]) else ''})"
        for title, names in list(named.items())[:_MOST_DESCRIBED]
    ]
    abandoned = sum(version.is_abandoned for version in versions)
    if len(versions) > len(parts):
        parts.append(f"{len(versions)} in all")
    if abandoned:
        parts.append(f"{abandoned} abandoned")
    return ", ".join(parts)
