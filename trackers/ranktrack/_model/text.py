"""Checks, escapes, shortens and matches text.

Keys, paths and messages come from users, and end up in files, on servers and on terminals. The functions here
keep such text from breaking an encoder, leaving its folder or commanding a terminal.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from ranktrack._model.records import TrackerError

MAX_KEY_LENGTH = 1024
"""A longer key, name or tag is an error, since it is repeated in many entries and messages."""
_MAX_FILE_NAME_BYTES = 255  # Common file systems take no longer name.
_LONGEST_WORD = 4096  # `head` gives up no more characters than this to keep a word in one piece.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# These are the control characters, and the marks that change the direction of writing.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def encodable(text: str) -> str:
    """Return a plain `str` with lone surrogates escaped, since no file or server takes them."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey. Tabs and newlines stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], encodable(text))


def cut(text: str, limit: int, note: str = "") -> str:
    """Shorten `text` to at most `limit` characters, which end in a notice if any were left out."""
    if len(text) <= limit:
        return text
    notice = f"... [cut from {len(text)} characters{note}]"
    return text[: limit - len(notice)] + notice


def head(text: str, limit: int) -> str:
    """Return the start of a text that will be masked later.

    It ends between two words where it can, since half a secret would not be recognised.
    """
    kept = text[:limit]
    end = max(map(kept.rfind, " \t\n,'\"")) + 1
    return kept[:end] if len(text) > limit and end > limit - _LONGEST_WORD else kept


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words. `valGPU_loss2` gives val, gpu and loss."""
    return [word.lower() for word in _WORD.findall(name)]


def matches_pattern(key: str, pattern: str) -> bool:
    """Match a key against a shell pattern. A key always matches itself, even one such as "acc[top5]"."""
    return key == pattern or fnmatchcase(key, pattern)


def checked_key(key: object, what: str) -> str:
    """Return `key` fit for storing, or raise a `TrackerError` that calls it a `what`."""
    if not isinstance(key, str) or not key:
        raise TrackerError(f"a {what} must be a non-empty string, not {key!r}")
    if len(key) > MAX_KEY_LENGTH:
        raise TrackerError(f"the {what} {key[:40]!r}... is over {MAX_KEY_LENGTH} characters: shorten it")
    return encodable(key)


def checked_path(name: object, what: str) -> str:
    """Return `name` as a relative POSIX path that cannot leave the folder it is joined to, or raise."""
    text = checked_key(name, what)
    path = PurePosixPath(text)
    if path.is_absolute() or not path.parts or ".." in text.replace("\\", "/").split("/"):
        raise TrackerError(f"the {what} {text!r} must be a relative path without '..', such as 'model.pt'")
    if not text.isprintable() or any(len(part.encode()) > _MAX_FILE_NAME_BYTES for part in path.parts):
        raise TrackerError(f"the {what} {text!r} must be printable, with at most 255 bytes between slashes")
    return str(path)


def rank_ranges(ranks: Iterable[int]) -> str:
    """Name ranks briefly, as in "rank 3" or "ranks 1, 2, 5-9"."""
    ordered = sorted(ranks)
    parts = list[str]()
    # Consecutive ranks all differ from their index by the same amount.
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        consecutive = [rank for _, rank in pairs]
        if len(consecutive) > 2:
            parts.append(f"{consecutive[0]}-{consecutive[-1]}")
        else:
            parts += map(str, consecutive)
    noun = "ranks" if len(ordered) > 1 else "rank"
    return f"{noun} {', '.join(parts)}"
