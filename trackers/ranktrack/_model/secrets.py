"""Recognises secrets in values, commands and text, and masks them wherever they turn up again.

`process_masker` is the one place that learns of them. Other ranks pass theirs on to rank 0, where
`_journal/masking.py` masks all that is written, `_journal/scrubber.py` what was written before, and
`_delivery/masking.py` what an uploader has read already. They are kept in memory only.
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
SHORTEST = 8  # a shorter secret is masked under its own name only: it would match ordinary text
_LONGEST = 10_000
LABELS = ("name", "Name", "key", "Key")
"""In {"name": "HF_TOKEN", "value": ...}, these say what the value is."""

# Each alternative has one group, the secret, and ends with it. A pattern that begins with fixed text is
# quick to search for. The others are tried only if the text has one of their clues.
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----((?:\s|\\n)[\w\s\\+/=]{32,})")
_IN_A_URL = re.compile(
    r"://(?:[^\s/:@]{0,256}:([^\s/]{1,512})(?=@)|([\w-]{20,512})(?=@)"
    # A password with slashes, as AWS issues them; not a port or a drive before a path with an "@".
    r"|(?:A[KS]IA\w{1,64}:|[\w.%+-]{2,256}:(?!\d+/))([\w/+=%.~!*-]{1,512})(?=@)"
    r"|(?:hooks\.(?:slack|zapier)\.com|(?:\w+\.)?discord(?:app)?\.com/api(?:/v\d+)?/webhooks"
    r"|[\w-]{1,64}\.webhook\.office\.com|outlook\.office\.com/webhook|hc-ping\.com)/([\w/@.-]{8,512})"
    r"|api\.telegram\.org/bot([\w:-]{8,512}))"
)
_IN_A_QUERY = re.compile(
    r"[?&][\w-]{0,40}(?i:token|key|secret|password|signature|sig|credential)=([^\s&#'\"]+)"
)
_IN_A_HEADER = re.compile(r"B(?<!\wB)(?:earer|asic) (?=[\w.~+/-]{0,99}[\d=])([\w.~+/=-]{16,})")
_SK_KEY = re.compile(r"(sk-(?<!\wsk-)[\w-]{32,})")  # its clue would be in "task-specific"
_OTHER_KEYS = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|xox[abeprs]-[\w-]{20,}|wandb_v1_\w{20,}"
    r"|eyJ[\w-]{8,512}\.eyJ[\w-]{8,8000}\.[\w-]{8,})"
)
_AFTER_A_HINT = re.compile(
    r"(?:/(?:web)?hooks?/|/with/key/|\blogin )([\w/-]{20,512})(?![\w.]\w)"  # a secret if it looks generated
)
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
_ASSIGNED_CLUES = (  # in lower case. The words alone are common in prose
    *(re.compile(rf"""{ending}["']? ?[=:]""") for ending in _ENDINGS),
    re.compile(rf"--(?!-)[\w.-]{{0,60}}(?:{'|'.join(_ENDINGS)}) "),
)
_TOO_SHORT_FOR_A_SHAPE = re.compile(r"[^=:-]{0,19}")
_NAME_AT_THE_END = re.compile(r"[\w.-]*\Z")
_NAME = re.compile(r"[\w.+~@/-]{1,200}")
PLAIN_NAME = re.compile(r"[A-Za-z_.]{1,19}|[A-Z_]{1,200}")
_LINE_OF_A_KEY = re.compile(r"[\w+/=]{20,}")


class KnownSecrets:
    """The secrets that were known at one moment, in every spelling. It masks these and nothing else."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = tuple(secrets)
        spellings = {spelling for secret in self.secrets for spelling in _spellings(secret)}
        # The longest comes first, since it may contain another.
        self._spellings = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))

    @functools.cached_property
    def encoded(self) -> list[bytes]:
        """As they stand in UTF-8 text, JSON or MessagePack. The longest comes first."""
        forms = {form.encode() for spelling in self._spellings for form in _in_json(spelling)}
        return sorted(forms, key=len, reverse=True)

    @functools.cached_property
    def without_words(self) -> KnownSecrets:
        """Without those, such as "postgres", that may as well be an identifier or a file's name."""
        return KnownSecrets(secret for secret in self.secrets if not PLAIN_NAME.fullmatch(secret))

    def occur_in(self, data: bytes) -> bool:
        return any(map(data.__contains__, self.encoded))

    def text(self, text: str, *, keep_size: bool = False) -> str:
        """With `keep_size`, each byte of a secret becomes a star, so that offsets into the text hold."""
        for spelling in self._spellings:
            text = text.replace(spelling, "*" * len(spelling.encode()) if keep_size else MASK)
        return text

    def data(self, value: Any) -> Any:
        """Mask every text in nested mappings and lists, the mappings' keys included."""
        return masked_texts(value, self.text)


class Masker:
    """Masks secrets, and remembers them so that a later print or traceback does not leak them.

    Any thread may call it, even in a signal handler, so it takes no lock.
    """

    def __init__(self) -> None:
        self.listeners: set[Callable[[], None]] = set()
        """Each is called when a secret is learnt, on the thread that learns it."""
        self._secrets: dict[str, None] = {}
        self._known = KnownSecrets()

    @property
    def known(self) -> KnownSecrets:
        """The same object until another secret is learnt."""
        known = self._known
        if len(known.secrets) != len(self._secrets):
            known = self._known = KnownSecrets(self._secrets.copy())
        return known

    def learn(self, values: Mapping[str, object], prefix: str = "") -> None:
        for name, value in values.items():
            if isinstance(value, Mapping):
                self.learn(value, f"{prefix}{name}.")
            else:
                self.value(f"{prefix}{name}", value)

    def value(self, name: str, value: object) -> object:
        """`name` is the whole dotted name. A string is also cut to `MAX_VALUE_LENGTH`."""
        if is_secret(name, value):
            for secret in value if isinstance(value, list) else [value]:
                is_word = name.lower().endswith("token") and str(secret).isalpha() and len(str(secret)) < 20
                if isinstance(secret, str) and not is_word:
                    self._remember(secret)
            return MASK
        if isinstance(value, list):
            return self._items(name, value)
        return self._cut(value, MAX_VALUE_LENGTH, self._learn_part) if isinstance(value, str) else value

    def text(self, text: str, limit: int | None = None) -> str:
        """With a `limit`, it is cut as well, and what is left out is not searched."""
        return self._cut(text, len(text) if limit is None else limit, lambda secret: None)

    def remember(self, secrets: Iterable[object]) -> None:
        """For what is a secret whatever it looks like. Anything but text is ignored."""
        for secret in secrets:
            if isinstance(secret, str):
                self._remember(secret)

    def remember_parts(self, secrets: Iterable[str]) -> None:
        """For those that were found within a text. A plain word among them is masked only there."""
        for secret in secrets:
            self._learn_part(secret)

    def forget(self) -> None:
        self._secrets = {}
        self._known = KnownSecrets()

    def command(self, words: Sequence[str]) -> list[str]:
        return self._items("", words)

    def _items(self, path: str, items: Sequence[Any]) -> list[Any]:
        """Masks `--name value`, `name value`, `--name=value` and `name=value`."""
        masked: list[Any] = []
        for before, item in zip([None, *items], items, strict=False):
            if is_pair(path, before, item):
                masked.append(self.value(f"{path}.{before}", item))
            elif assigned := assignment(item):
                name, value = assigned
                inner = self.value(f"{path}.{name}", value)
                masked.append(f"{name}={inner}" if inner != value else self.value("", item))
            else:
                masked.append(self._items(path, item) if isinstance(item, list) else self.value("", item))
        return masked

    def _cut(self, text: str, limit: int, found: Callable[[str], None]) -> str:
        if len(text) <= limit:
            return self._search(text, found)
        # Half a secret cannot be recognised, so more is searched than is kept.
        searched = self._search(text[: limit + _LONGEST], found)
        if len(text) > limit + _LONGEST:
            searched = searched[:-_LONGEST]
        notice = f"... [cut from {len(text)} characters]"
        return searched[: limit - len(notice)] + notice

    def _search(self, text: str, found: Callable[[str], None]) -> str:
        def mask(match: re.Match[str], is_one: bool = True) -> str:
            secret = match[match.lastindex or 0]
            if not is_one:
                return match[0]
            found(secret)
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
        if _TOO_SHORT_FOR_A_SHAPE.fullmatch(text):
            return text
        for shape in shapes_to_try(text):
            text = shape.sub(lambda match: mask(match, has_shape(match)), text)
        folded = text.casefold()
        if any(clue.search(folded) for clue in _ASSIGNED_CLUES):
            text = _ASSIGNED.sub(mask_assigned, text)
        return text

    def _learn_part(self, secret: str) -> None:
        """Of a longer value. The password in postgres://postgres:postgres@host must not hide that word."""
        if not PLAIN_NAME.fullmatch(secret):
            self._remember(secret)

    def _remember(self, secret: str) -> None:
        secret = encodable(secret.strip())  # a key that was read from a file ends in a newline
        is_masked = not secret.strip("*")
        if SHORTEST <= len(secret) <= _LONGEST and not is_masked and secret not in self._secrets:
            self._secrets[secret] = None
            for listener in self.listeners.copy():
                listener()


process_masker = Masker()
"""The one place where this process learns of secrets."""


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


class NewSecrets:
    """Tells one thread at a time which secrets the process has learnt of since it last asked."""

    def __init__(self) -> None:
        self._taken = KnownSecrets()

    def take(self) -> list[str]:
        known = process_masker.known
        if known is self._taken:
            return []
        old = set(self._taken.secrets)
        self._taken = known
        return [secret for secret in known.secrets if secret not in old]


def shapes_to_try(text: str) -> list[re.Pattern[str]]:
    """The patterns that may find a secret in `text` by its form. A match's last group is the secret."""
    shapes = [_PRIVATE_KEY, _IN_A_URL]
    if "=" in text:
        shapes.append(_IN_A_QUERY)
    shapes += [_IN_A_HEADER, _SK_KEY]
    if _has_any(text, _KEY_CLUES):
        shapes.append(_OTHER_KEYS)
    if _has_any(text, _HINT_CLUES):
        shapes.append(_AFTER_A_HINT)
    return shapes


def has_shape(match: re.Match[str]) -> bool:
    return match.re is not _AFTER_A_HINT or looks_generated(match[1])


@functools.cache
def _spellings(secret: str) -> set[str]:
    """As it stands in a traceback, a URL, a page or a command. The console has each line by itself."""
    escaped = repr(secret)[1:-1], printable(secret), html.escape(secret), secret.replace("'", "'\"'\"'")
    in_urls = quote(secret), quote(secret, safe=""), quote_plus(secret)
    lines = filter(_LINE_OF_A_KEY.fullmatch, secret.splitlines())
    return {*_in_json(secret), *escaped, *in_urls, *lines}


def _in_json(text: str) -> set[str]:
    return {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}


def _has_any(text: str, clues: Sequence[str]) -> bool:
    return any(map(text.__contains__, clues))


def assignment(item: object) -> tuple[str, str] | None:
    """The two sides of an item of a list such as `--name=value`."""
    name, equals, value = item.partition("=") if isinstance(item, str) else ("", "", "")
    return (name, value) if equals and _NAME.fullmatch(name) else None


def is_pair(path: str, name: object, value: object) -> bool:
    """Whether two neighbours in a list are a secret's name and value; ["token", "label"] are two names."""
    if not isinstance(name, str):
        return False
    if name.startswith("-"):
        may_be = not (isinstance(value, str) and value.startswith("--"))
    else:
        may_be = (
            isinstance(value, str)
            and (len(value) >= (20 if name.lower() == "token" else SHORTEST) or "pass" in name.lower())
            and not (value.startswith("-") or PLAIN_NAME.fullmatch(value))
        )
    return may_be and bool(_NAME.fullmatch(name)) and is_secret(f"{path}.{name}", value)


def _assigns_a_secret(match: re.Match[str]) -> bool:
    """`api_key='value'` or `--api-key value` in a longer text; not "next token: elephant"."""
    before = match.string[max(0, match.start() - 60) : match.start("link")]
    name = _NAME_AT_THE_END.findall(before)[0]
    value = match[match.lastindex or 0]
    if name.startswith("--"):
        is_prose = PLAIN_NAME.fullmatch(value.rstrip("]")) and (len(value) < SHORTEST or value.isupper())
        return not is_prose and is_secret(name, value)  # "[--api-key KEY]" is a line of help
    if match["link"] == " ":
        return False
    shortest = 20 if name.lower() == "token" else 1 if match["quote"] else SHORTEST
    return len(value) >= shortest and is_secret(name, value)
