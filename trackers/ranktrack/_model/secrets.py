"""Recognises secrets in values, commands and text, and masks them wherever they turn up again.

A secret is recognised in one of three ways:

- By its *name*, as under `hub_token` or after `--api-key`. `secret_names.py` judges the names.
- By its *form*, as a URL's password, a webhook or a well-known kind of key. The patterns are here.
- By being *known*. A secret that was once recognised in a param, an option, the environment or the command
  is remembered, and is then masked anywhere, also where it is escaped or URL-encoded.

`process_masker` is the one place where a process learns secrets, and it keeps them in memory only. Other
ranks pass theirs on to rank 0. They are masked at the two exits: the journal masks what it writes and has
written, and an uploader masks each record just before its backend gets it. Both use `masked_fields`.
`secret_files.py` has the stricter rules for logged files. No rule recognises every secret.
"""

from __future__ import annotations

import dataclasses
import functools
import html
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

import msgspec

from ranktrack._model.secret_names import is_secret, looks_generated
from ranktrack._model.text import encodable, printable

_Record = TypeVar("_Record")

MASK = "***"
MAX_VALUE_LENGTH = 1_000_000
"""A param or a command is cut to this many characters, which bounds the time to search it."""
MIN_SECRET_LENGTH = 8
"""A shorter secret is masked only under its own name, since it would match ordinary text."""
MIN_TOKEN_LENGTH = 20
"""Under the bare name "token", a shorter text is taken for a word. Services issue longer ones."""
MAX_NAME_LENGTH = 200
"""Only this many characters at the end of a name are judged, which bounds the time for the patterns."""
_MAX_SECRET_LENGTH = 10_000  # A private key is shorter than this, and anything longer is not remembered.
_NAME_LOOKBACK = 60  # The name in `name=value` is looked for within this many characters before its ending.

# In {"name": "HF_TOKEN", "value": ...}, one of the label keys says what lies under the value key.
LABEL_KEYS = ("name", "Name", "key", "Key")
VALUE_KEYS = ("value", "Value")

# These patterns find a secret by its form. Each alternative has one group, which is the secret, and ends with
# it. A pattern that begins with fixed text is quick to search for. The others are tried only if the text has
# one of their clues.
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----((?:\s|\\n)[\w\s\\+/=]{32,})")
_IN_A_URL = re.compile(
    r"://(?:[^\s/:@]{0,256}:([^\s/]{1,512})(?=@)|([\w-]{20,512})(?=@)"
    # This finds a password with slashes, as AWS issues them, but no port or drive before a path with an "@".
    r"|(?:A[KS]IA\w{1,64}:|[\w.%+-]{2,256}:(?!\d+/))([\w/+=%.~!*-]{1,512})(?=@)"
    r"|(?:hooks\.(?:slack|zapier)\.com|(?:\w+\.)?discord(?:app)?\.com/api(?:/v\d+)?/webhooks"
    r"|[\w-]{1,64}\.webhook\.office\.com|outlook\.office\.com/webhook|hc-ping\.com)/([\w/@.-]{8,512})"
    r"|api\.telegram\.org/bot([\w:-]{8,512}))"
)
_IN_A_QUERY = re.compile(
    r"[?&][\w-]{0,40}(?i:token|key|secret|password|signature|sig|credential)=([^\s&#'\"]+)"
)
_IN_A_HEADER = re.compile(r"B(?<!\wB)(?:earer|asic) (?=[\w.~+/-]{0,99}[\d=])([\w.~+/=-]{16,})")
_SK_KEY = re.compile(r"(sk-(?<!\wsk-)[\w-]{32,})")  # The clue "sk-" would be in "task-specific".
_OTHER_KEYS = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|xox[abeprs]-[\w-]{20,}|wandb_v1_\w{20,}"
    r"|eyJ[\w-]{8,512}\.eyJ[\w-]{8,8000}\.[\w-]{8,})"
)
# What this finds is a secret only if it also looks generated.
_AFTER_A_HINT = re.compile(r"(?:/(?:web)?hooks?/|/with/key/|\blogin )([\w/-]{20,512})(?![\w.]\w)")
# `_ASSIGNED` finds `name=value`, `name: value` and `--name value`, where the name has one of these endings.
_ENDINGS = "token", "key", "secret", "pass(?:w(?:or)?d|phrase)?", "hook(?:[_-]url)?"
_ASSIGNED = re.compile(
    rf"(?i:{'|'.join(_ENDINGS)})"
    r"""(?P<link>["']? ?[=:] ?| (?!-))"""
    r"""(?:(?P<quote>["'])([^"'\n=]{1,4096})(?=(?P=quote))|["']?([^\s"',;&(){}]+))"""
)
_KEY_CLUES = (
    *("hf_", "github_pat_", "glpat-", "AKIA", "ASIA", "AIza", "xox", "wandb_v1_", "eyJ"),
    *(f"gh{kind}_" for kind in "pousr"),
)
_HINT_CLUES = "/hook", "/webhook", "/with/key/", "login "
_ASSIGNED_CLUES = (  # These see lower case. The words alone are too common in prose to be clues.
    *(re.compile(rf"""{ending}["']? ?[=:]""") for ending in _ENDINGS),
    re.compile(rf"--(?!-)[\w.-]{{0,60}}(?:{'|'.join(_ENDINGS)}) "),
)
_TOO_SHORT_FOR_A_PATTERN = re.compile(r"[^=:-]{0,19}")
_NAME_AT_THE_END = re.compile(r"[\w.-]*\Z")
_NAME = re.compile(r"[\w.+~@/-]{1,200}")
PLAIN_NAME = re.compile(r"[A-Za-z_.]{1,19}|[A-Z_]{1,200}")
"""This matches a word or the name of a variable, either of which may well occur in harmless text."""
_LINE_OF_A_KEY = re.compile(r"[\w+/=]{20,}")


class Masker:
    """Masks secrets, and remembers them so that a later print or traceback does not leak them.

    Any thread may call it, even in a signal handler, so it takes no lock.
    """

    def __init__(self) -> None:
        self.listeners: set[Callable[[], None]] = set()
        """Each is called when a secret is learnt, on the thread that learns it."""
        self._secrets: dict[str, None] = {}  # This is an ordered set.
        self._known = KnownSecrets()

    @property
    def known(self) -> KnownSecrets:
        """The secrets so far. It is the same object until another is learnt, so `is` detects a new one."""
        known = self._known
        if len(known.secrets) != len(self._secrets):
            known = KnownSecrets(self._secrets.copy())  # Another thread may add to the original meanwhile.
            self._known = known
        return known

    def learn(self, values: Mapping[str, object], prefix: str = "") -> None:
        """Remember the secrets in nested mappings, such as the environment or a backend's options."""
        for name, value in values.items():
            if isinstance(value, Mapping):
                self.learn(value, f"{prefix}{name}.")
            else:
                self.value(f"{prefix}{name}", value)

    def value(self, name: str, value: object) -> object:
        """Mask a value by its full dotted name and by its form, and remember the secrets in it.

        A text is also cut to `MAX_VALUE_LENGTH`.
        """
        if is_secret(name, value):
            for secret in value if isinstance(value, list) else [value]:
                if isinstance(secret, str) and not _is_word_token(name, secret):
                    self._remember(secret)
            return MASK
        if isinstance(value, list):
            return self._masked_items(name, value)
        if isinstance(value, str):
            return self._search_and_cut(value, MAX_VALUE_LENGTH, self._remember_part)
        return value

    def text(self, text: str, limit: int | None = None) -> str:
        """Mask free text, without remembering what it finds there.

        With a `limit` the text is cut as well, and what is left out is not searched.
        """
        return self._search_and_cut(text, len(text) if limit is None else limit, lambda secret: None)

    def remember(self, secrets: Iterable[object]) -> None:
        """Remember values that are secrets whatever they look like. Anything but text is ignored."""
        for secret in secrets:
            if isinstance(secret, str):
                self._remember(secret)

    def remember_parts(self, secrets: Iterable[str]) -> None:
        """Remember secrets that were found within a longer text, except for plain words."""
        for secret in secrets:
            self._remember_part(secret)

    def forget(self) -> None:
        """Forget all secrets, as each test must."""
        self._secrets = {}
        self._known = KnownSecrets()

    def command(self, words: Sequence[str]) -> list[str]:
        """Mask the words of a command line, and remember the secrets among them."""
        return self._masked_items("", words)

    def _masked_items(self, path: str, items: Sequence[Any]) -> list[Any]:
        """Mask a list, which may have `--name value`, `name value`, `--name=value` and `name=value`."""
        masked: list[Any] = []
        for before, item in zip([None, *items], items, strict=False):
            if is_pair(path, before, item):
                masked.append(self.value(f"{path}.{before}", item))
                continue
            assigned = assignment(item)
            if assigned:
                name, value = assigned
                inner = self.value(f"{path}.{name}", value)
                masked.append(f"{name}={inner}" if inner != value else self.value("", item))
            elif isinstance(item, list):
                masked.append(self._masked_items(path, item))
            else:
                masked.append(self.value("", item))
        return masked

    def _search_and_cut(self, text: str, limit: int, on_found: Callable[[str], None]) -> str:
        """Mask `text`, and cut it to `limit` characters with a notice."""
        if len(text) <= limit:
            return self._search(text, on_found)
        # Half a secret cannot be recognised, so more is searched than is kept.
        searched = self._search(text[: limit + _MAX_SECRET_LENGTH], on_found)
        if len(text) > limit + _MAX_SECRET_LENGTH:
            searched = searched[:-_MAX_SECRET_LENGTH]
        notice = f"... [cut from {len(text)} characters]"
        return searched[: limit - len(notice)] + notice

    def _search(self, text: str, on_found: Callable[[str], None]) -> str:
        """Mask known secrets, then those of a known form, then assigned ones. `on_found` gets new ones."""

        def mask(match: re.Match[str], is_confirmed: bool = True) -> str:
            secret = match[match.lastindex or 0]
            if not is_confirmed:
                return match[0]
            on_found(secret)
            return match[0].removesuffix(secret) + MASK

        def mask_assigned(match: re.Match[str]) -> str:
            if _assigns_a_secret(match):
                return mask(match)
            if match["link"] != " ":
                return match[0]
            # In "the key api_key=...", the word that follows may assign one itself.
            word, _, rest = match[0].partition(" ")
            return f"{word} {_ASSIGNED.sub(lambda inner: mask(inner, _assigns_a_secret(inner)), rest)}"

        text = self.known.text(text)
        if _TOO_SHORT_FOR_A_PATTERN.fullmatch(text):
            return text
        for pattern in patterns_to_try(text):
            text = pattern.sub(lambda match: mask(match, is_secret_match(match)), text)
        folded = text.casefold()
        if any(clue.search(folded) for clue in _ASSIGNED_CLUES):
            text = _ASSIGNED.sub(mask_assigned, text)
        return text

    def _remember_part(self, secret: str) -> None:
        """Remember a secret unless it is a word, like the password in postgres://postgres:postgres@host."""
        if not PLAIN_NAME.fullmatch(secret):
            self._remember(secret)

    def _remember(self, secret: str) -> None:
        secret = encodable(secret.strip())  # A key that was read from a file ends in a newline.
        is_masked = not secret.strip("*")
        has_usable_length = MIN_SECRET_LENGTH <= len(secret) <= _MAX_SECRET_LENGTH
        if has_usable_length and not is_masked and secret not in self._secrets:
            self._secrets[secret] = None
            for listener in self.listeners.copy():
                listener()


class KnownSecrets:
    """The secrets that were known at one moment, in every spelling. It masks these and nothing else.

    It never changes, so any thread may use it.
    """

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = tuple(secrets)
        spellings = {spelling for secret in self.secrets for spelling in _spellings(secret)}
        # The longest comes first, since it may contain another.
        self._spellings = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))

    @functools.cached_property
    def encoded(self) -> list[bytes]:
        """The spellings as they stand in UTF-8 text, JSON or MessagePack. The longest comes first."""
        forms = {form.encode() for spelling in self._spellings for form in _in_json(spelling)}
        return sorted(forms, key=len, reverse=True)

    @functools.cached_property
    def without_words(self) -> KnownSecrets:
        """The same secrets but for those, such as "postgres", that may be an identifier or a file's name."""
        return KnownSecrets(secret for secret in self.secrets if not PLAIN_NAME.fullmatch(secret))

    def occur_in(self, data: bytes) -> bool:
        """Return whether any secret occurs in encoded data. It is a quick test before decoding."""
        return any(map(data.__contains__, self.encoded))

    def text(self, text: str, *, keep_size: bool = False) -> str:
        """Mask the secrets in `text`. With `keep_size`, each byte becomes a star, so that offsets hold."""
        for spelling in self._spellings:
            text = text.replace(spelling, "*" * len(spelling.encode()) if keep_size else MASK)
        return text

    def data(self, value: Any) -> Any:
        """Mask every text in nested mappings and lists, the mappings' keys included."""
        return masked_texts(value, self.text)


class NewSecrets:
    """Gives the secrets that the process has learnt since the last `take`. One thread at a time calls it."""

    def __init__(self) -> None:
        self._taken = KnownSecrets()

    def take(self) -> list[str]:
        known = process_masker.known
        if known is self._taken:
            return []
        old = set(self._taken.secrets)
        self._taken = known
        return [secret for secret in known.secrets if secret not in old]


process_masker = Masker()
"""The one place where this process learns secrets."""


# Walking nested data


def masked_texts(value: Any, mask: Callable[[str], str]) -> Any:
    """Apply `mask` to every text in nested mappings, lists and tuples, the mappings' keys included.

    Keys that masking makes equal are told apart by "#2", "#3" and so on.
    """
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, list | tuple):
        return type(value)([masked_texts(item, mask) for item in value])
    if not isinstance(value, Mapping):
        return value
    masked: dict[str, Any] = {}
    for key, item in value.items():
        name = mask(key)
        unique = name
        count = 1
        while unique in masked or (unique != key and unique in value):
            count += 1
            unique = f"{name}#{count}"
        masked[unique] = masked_texts(item, mask)
    return masked


def masked_fields(record: _Record, names: Iterable[str], mask: Callable[[str], str]) -> _Record:
    """Apply `masked_texts` to those of the fields `names` that a struct or a dataclass has.

    It returns `record` itself if nothing changes. Tags that masking makes equal are kept once.
    """
    changes = {}
    for name in names:
        value = getattr(record, name, None)
        masked = masked_texts(value, mask)
        if name == "tags" and masked:
            masked = type(masked)(dict.fromkeys(masked))
        if masked != value:
            changes[name] = masked
    if not changes:
        return record
    replace: Any = msgspec.structs.replace if isinstance(record, msgspec.Struct) else dataclasses.replace
    changed: _Record = replace(record, **changes)
    return changed


# Recognising secrets in text and in lists


def patterns_to_try(text: str) -> list[re.Pattern[str]]:
    """Return the patterns that may find a secret in `text`. A match's last group is the secret."""
    patterns = [_PRIVATE_KEY, _IN_A_URL]
    if "=" in text:
        patterns.append(_IN_A_QUERY)
    patterns += [_IN_A_HEADER, _SK_KEY]
    if _has_any(text, _KEY_CLUES):
        patterns.append(_OTHER_KEYS)
    if _has_any(text, _HINT_CLUES):
        patterns.append(_AFTER_A_HINT)
    return patterns


def is_secret_match(match: re.Match[str]) -> bool:
    """Return whether a match of one of `patterns_to_try` really is a secret."""
    return match.re is not _AFTER_A_HINT or looks_generated(match[1])


def _has_any(text: str, clues: Sequence[str]) -> bool:
    return any(map(text.__contains__, clues))


def _assigns_a_secret(match: re.Match[str]) -> bool:
    """Judge a match of `_ASSIGNED`. `api_key='value'` is a secret, and "next token: elephant" does not."""
    before = match.string[max(0, match.start() - _NAME_LOOKBACK) : match.start("link")]
    name = _NAME_AT_THE_END.findall(before)[0]
    value = match[match.lastindex or 0]
    if name.startswith("--"):
        is_prose = PLAIN_NAME.fullmatch(value.rstrip("]")) and (
            len(value) < MIN_SECRET_LENGTH or value.isupper()
        )
        return not is_prose and is_secret(name, value)  # "[--api-key KEY]" is a line of help.
    if match["link"] == " ":
        return False
    if name.lower() == "token":
        shortest = MIN_TOKEN_LENGTH
    elif match["quote"]:
        shortest = 1
    else:
        shortest = MIN_SECRET_LENGTH
    return len(value) >= shortest and is_secret(name, value)


def assignment(item: object) -> tuple[str, str] | None:
    """Return the two sides of an item such as `--name=value`, or None for any other item."""
    if not isinstance(item, str):
        return None
    name, equals, value = item.partition("=")
    return (name, value) if equals and _NAME.fullmatch(name) else None


def is_pair(path: str, name: object, value: object) -> bool:
    """Return whether neighbours in a list are a secret's name and value. ["token", "label"] are not."""
    if not isinstance(name, str):
        return False
    if name.startswith("-"):
        may_be = not (isinstance(value, str) and value.startswith("--"))
    else:
        shortest = MIN_TOKEN_LENGTH if name.lower() == "token" else MIN_SECRET_LENGTH
        may_be = (
            isinstance(value, str)
            and (len(value) >= shortest or "pass" in name.lower())
            and not (value.startswith("-") or PLAIN_NAME.fullmatch(value))
        )
    return may_be and bool(_NAME.fullmatch(name)) and is_secret(f"{path}.{name}", value)


def _is_word_token(name: str, secret: str) -> bool:
    """Return whether a "token" may be a word of a vocabulary, which must not be masked everywhere."""
    return name.lower().endswith("token") and secret.isalpha() and len(secret) < MIN_TOKEN_LENGTH


@functools.cache
def _spellings(secret: str) -> set[str]:
    """Return a secret as it would stand in JSON, a traceback, a URL, a page or a shell command.

    Each long line of it counts too, since the console stores a private key line by line.
    """
    escaped = repr(secret)[1:-1], printable(secret), html.escape(secret), secret.replace("'", "'\"'\"'")
    in_urls = quote(secret), quote(secret, safe=""), quote_plus(secret)
    lines = filter(_LINE_OF_A_KEY.fullmatch, secret.splitlines())
    return {*_in_json(secret), *escaped, *in_urls, *lines}


def _in_json(text: str) -> set[str]:
    return {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}
