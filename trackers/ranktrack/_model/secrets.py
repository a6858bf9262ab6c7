"""Masks secrets in values, commands and text, and wherever they turn up again."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ranktrack._model.secret_names import is_secret, looks_generated

MASK = "***"
MAX_VALUE_LENGTH = 1_000_000
_SHORTEST = 8  # a shorter secret is masked under its own name only: it would match ordinary text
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
_PLAIN_NAME = re.compile(r"[A-Za-z_.]{1,19}|[A-Z_]{1,200}")


class Masker:
    """Masks secrets, and remembers them so that a later print or traceback does not leak them.

    Any thread may call it.
    """

    def __init__(self) -> None:
        self._known: tuple[str, ...] = ()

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

    def remember(self, secrets: Sequence[str]) -> None:
        for secret in secrets:
            self._remember(secret)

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

        for secret in self._known:
            text = text.replace(secret, MASK)
        if _TOO_SHORT_FOR_A_SHAPE.fullmatch(text):
            return text
        for shape in _PRIVATE_KEY, _IN_A_URL, _IN_A_QUERY, _IN_A_HEADER, _SK_KEY:
            if shape is not _IN_A_QUERY or "=" in text:
                text = shape.sub(mask, text)
        if _has_any(text, _KEY_CLUES):
            text = _OTHER_KEYS.sub(mask, text)
        if _has_any(text, _HINT_CLUES):
            text = _AFTER_A_HINT.sub(lambda match: mask(match, looks_generated(match[1])), text)
        folded = text.casefold()
        if any(clue.search(folded) for clue in _ASSIGNED_CLUES):
            text = _ASSIGNED.sub(mask_assigned, text)
        return text

    def _learn_part(self, secret: str) -> None:
        """Of a longer value. The password in postgres://postgres:postgres@host must not hide that word."""
        if not _PLAIN_NAME.fullmatch(secret):
            self._remember(secret)

    def _remember(self, secret: str) -> None:
        if _SHORTEST <= len(secret) <= _LONGEST and secret not in self._known:
            self._known = tuple(sorted((*self._known, secret), key=len, reverse=True))


process_masker = Masker()
"""The one place where this process learns of secrets."""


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
            and (len(value) >= (20 if name.lower() == "token" else _SHORTEST) or "pass" in name.lower())
            and not (value.startswith("-") or _PLAIN_NAME.fullmatch(value))
        )
    return may_be and bool(_NAME.fullmatch(name)) and is_secret(f"{path}.{name}", value)


def _assigns_a_secret(match: re.Match[str]) -> bool:
    """`api_key='value'` or `--api-key value` in a longer text; not "next token: elephant"."""
    before = match.string[max(0, match.start() - 60) : match.start("link")]
    name, value = _NAME_AT_THE_END.findall(before)[0], match[match.lastindex or 0]
    if name.startswith("--"):
        is_prose = _PLAIN_NAME.fullmatch(value.rstrip("]")) and (len(value) < _SHORTEST or value.isupper())
        return not is_prose and is_secret(name, value)  # "[--api-key KEY]" is a line of help
    if match["link"] == " ":
        return False
    shortest = 20 if name.lower() == "token" else 1 if match["quote"] else _SHORTEST
    return len(value) >= shortest and is_secret(name, value)
