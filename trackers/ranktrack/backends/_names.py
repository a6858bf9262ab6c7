"""Turns names that a vendor would refuse, cut or mistake for its own into ones that it keeps apart.

Each backend declares a `NameRule` for each kind of name, and looks names up in an `AdaptedNames`, which
caches the results and tells the user of a change.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass

from ranktrack._model.records import Image, Media

NOT_A_PATH = r"(^|/)\.*(/|$)|^\.\."
"""Matches a name that is absolute, climbs out of its folder, or is not the only spelling of its path."""

_HASH_SUFFIX = re.compile(r"--[0-9a-f]{8}(\.\w+)?$")
_UNPRINTABLE = r"[\x00-\x1f\x7f\ud800-\udfff]"


@dataclass(frozen=True)
class NameRule:
    """Describes what a vendor accepts as one kind of name. It must accept letters, digits, `_` and `-`."""

    what: str
    """What the name is called in a warning."""
    limit: int
    """The greatest length, in characters."""
    refused: str = _UNPRINTABLE
    """A pattern that matches one character that cannot be used."""
    reserved: str = r"(?!)"
    """A pattern that is found in a name that cannot be used, although its characters can."""
    file: bool = False
    """Whether it names a file. The limit then counts bytes, and the extension is kept."""

    def accepts(self, name: str) -> bool:
        """Returns whether the vendor takes the name as it is."""
        if re.search(f"{_UNPRINTABLE}|{self.refused}|{self.reserved}", name):
            return False
        return bool(name.strip()) and len(name.encode() if self.file else name) <= self.limit

    def adapt(self, name: str) -> str:
        """Returns `name` if the vendor takes it, or else a similar name that ends in its hash.

        The result depends on nothing but the name, so every uploader of a run gives the same one.
        """
        # A name that looks adapted is adapted again, or it could equal the result for another.
        if self.accepts(name) and not _HASH_SUFFIX.search(name):
            return name
        extension = re.search(r"\.[A-Za-z0-9]{1,8}\Z", name) if self.file else None
        stem = name[: extension.start()] if extension else name
        suffix = f"--{digest(name)}{name[len(stem) :]}"
        room = self.limit - len(suffix)
        similar = re.sub(f"{_UNPRINTABLE}|{self.refused}", "_", stem)[:room] + suffix
        if self.accepts(similar):
            return similar
        plain = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_") or "x"
        return plain[:room] + suffix


class AdaptedNames(dict[str, str]):
    """Maps each name to its adapted form, which is worked out at the first lookup.

    It is a `dict` so that the lookup for each point costs no Python call. Only the first change is reported,
    since there may be thousands.
    """

    def __init__(self, rule: NameRule, warn: Callable[[str], None]) -> None:
        self._rule = rule
        self._warn = warn
        self._has_warned = False

    def __missing__(self, name: str) -> str:
        adapted = self._rule.adapt(name)
        self[name] = adapted
        if adapted != name and not self._has_warned:
            self._has_warned = True
            change = f"the {self._rule.what} {shorten(name, 120)!r} is stored as {adapted!r}"
            self._warn(f"{change}; any other that does not fit is renamed in the same way")
        return adapted


def media_file(key: str, media: Image | Media) -> str:
    """Returns the relative path under which an image or other media is kept. `key` is the adapted key."""
    suffix = re.sub(r"[^a-z0-9.]", "_", media.path.suffix.lower())
    return f"{key}/step-{media.step}-{media.index}{suffix}"


def digest(text: str, length: int = 8) -> str:
    """Returns a short hash of the text that is the same in every process."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


def shorten(text: str, limit: int) -> str:
    """Returns the text, cut to `limit` characters with an ellipsis if it is longer."""
    return text if len(text) <= limit else text[: limit - 3] + "..."
