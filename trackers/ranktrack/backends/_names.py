"""Turns names that a vendor would refuse, cut or mistake for its own into ones that it keeps apart."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass

from ranktrack._model.records import Image, Media

NOT_A_PATH = r"(^|/)\.*(/|$)|^\.\."
"""Matches what is absolute, climbs out of its folder, or is not the only spelling of its path."""

_MARK = re.compile(r"--[0-9a-f]{8}(\.\w+)?$")
_UNPRINTABLE = r"[\x00-\x1f\x7f\ud800-\udfff]"


def digest(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


@dataclass(frozen=True)
class NameRule:
    """What a vendor accepts as one kind of name. It must accept letters, digits, `_` and `-`."""

    what: str
    limit: int
    refused: str = _UNPRINTABLE
    """Matches one character that cannot be used."""
    reserved: str = r"(?!)"
    """Is found in a name that cannot be used, although its characters can."""
    file: bool = False
    """The limit counts bytes, and the extension is kept."""

    def accepts(self, name: str) -> bool:
        if re.search(f"{_UNPRINTABLE}|{self.refused}|{self.reserved}", name):
            return False
        return bool(name.strip()) and len(name.encode() if self.file else name) <= self.limit

    def adapt(self, name: str) -> str:
        """`name` if possible, else a likeness that ends in its hash. The result depends on nothing else."""
        # A name that looks adapted is adapted again, or it could equal the result for another.
        if self.accepts(name) and not _MARK.search(name):
            return name
        extension = re.search(r"\.[A-Za-z0-9]{1,8}\Z", name) if self.file else None
        stem = name[: extension.start()] if extension else name
        end = f"--{digest(name)}{name[len(stem) :]}"
        room = self.limit - len(end)
        near = re.sub(f"{_UNPRINTABLE}|{self.refused}", "_", stem)[:room] + end
        if self.accepts(near):
            return near
        return (re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_") or "x")[:room] + end


class AdaptedNames(dict[str, str]):
    """`names[key]` is the adapted key. Only the first change is reported, since there may be thousands."""

    def __init__(self, rule: NameRule, warn: Callable[[str], None]) -> None:
        self._rule = rule
        self._warn = warn
        self._has_warned = False

    def __missing__(self, name: str) -> str:
        adapted = self[name] = self._rule.adapt(name)
        if adapted != name and not self._has_warned:
            self._has_warned = True
            change = f"the {self._rule.what} {shorten(name, 120)!r} is stored as {adapted!r}"
            self._warn(f"{change}; any other that does not fit is renamed in the same way")
        return adapted


def media_file(key: str, media: Image | Media) -> str:
    """Its path where it is kept as a file. `key` is the adapted one."""
    suffix = re.sub(r"[^a-z0-9.]", "_", media.path.suffix.lower())
    return f"{key}/step-{media.step}-{media.index}{suffix}"
