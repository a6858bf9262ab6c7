"""Keeps users' text from being anything but text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from ranktrack._model.records import TrackerError

MAX_KEY_LENGTH = 1024
_LONGEST_WORD = 4096
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def encodable(text: str) -> str:
    """A plain `str`, with lone surrogates spelled out, since no file or server takes them."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Spell out what a terminal would obey. Tabs and newlines stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], encodable(text))


def cut(text: str, limit: int, note: str = "") -> str:
    """At most `limit` characters, ending in a notice if any were left out."""
    if len(text) <= limit:
        return text
    notice = f"... [cut from {len(text)} characters{note}]"
    return text[: limit - len(notice)] + notice


def head(text: str, limit: int) -> str:
    """The start of a text that is masked later. Half a secret would be missed, so words stay whole."""
    kept = text[:limit]
    end = max(map(kept.rfind, " \t\n,'\"")) + 1
    return kept[:end] if len(text) > limit and end > limit - _LONGEST_WORD else kept


def words_of(name: str) -> list[str]:
    """`valGPU_loss2` has val, gpu and loss."""
    return [word.lower() for word in _WORD.findall(name)]


def matches_pattern(key: str, pattern: str) -> bool:
    """Match a key against a shell pattern. A key always matches itself, even one such as "acc[top5]"."""
    return key == pattern or fnmatchcase(key, pattern)


def checked_key(key: object, what: str) -> str:
    if not isinstance(key, str) or not key:
        raise TrackerError(f"a {what} must be a non-empty string, not {key!r}")
    if len(key) > MAX_KEY_LENGTH:
        raise TrackerError(f"the {what} {key[:40]!r}... is over {MAX_KEY_LENGTH} characters: shorten it")
    return encodable(key)


def checked_path(name: object, what: str) -> str:
    """A relative POSIX path that cannot leave the folder it is joined to."""
    text = checked_key(name, what)
    path = PurePosixPath(text)
    if path.is_absolute() or not path.parts or ".." in text.replace("\\", "/").split("/"):
        raise TrackerError(f"the {what} {text!r} must be a relative path without '..', such as 'model.pt'")
    if not text.isprintable() or any(len(part.encode()) > 255 for part in path.parts):
        raise TrackerError(f"the {what} {text!r} must be printable, with at most 255 bytes between slashes")
    return str(path)


def rank_ranges(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 1, 2, 5-9"."""
    ordered = sorted(ranks)
    parts = list[str]()
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(parts)}"
