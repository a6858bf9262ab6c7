"""Finds the secrets in the text of a logged file. The journal applies this to the run's copy of the file.

A file must still work afterwards, so these rules ask for more than those of `secrets.py` do. Beside known
secrets and those of a well-known form, what is masked depends on the `FileKind`:

| Kind   | Masked                                   | Kept                                           |
|--------|------------------------------------------|------------------------------------------------|
| config | any value under a secret's name          | `${oc.env:API_KEY}`, `$API_KEY`, `<your key>`  |
| source | `api_key = "9f8e7d6c5b"`                 | `api_key = args.api_key`, `token = encode(x)`  |
| data   | `password=9f8e7d6c5b`                    | words, and a hash under "key"                  |
"""

from __future__ import annotations

import codecs
import enum
import re
from collections.abc import Iterator
from pathlib import PurePath

from ranktrack._model.secret_names import is_secret, looks_generated
from ranktrack._model.secrets import (
    MASK,
    MIN_SECRET_LENGTH,
    MIN_TOKEN_LENGTH,
    PLAIN_NAME,
    KnownSecrets,
    is_secret_match,
    patterns_to_try,
)

HEAD_BYTES = 1024
"""This much of a file shows whether it is text."""

_NEVER_ALTERED = re.compile(
    r".*\.(pt|pth|ckpt|distcp|safetensors|bin|pkl|pickle|joblib|np[yz]|msgpack|pb|onnx|gguf|model|tiktoken|pdf"
    r"|png|gif)|(.*[._-])?(vocab|merges)\.(json|txt|bpe)|tokenizer\.json"
)
_CONFIG = re.compile(
    r".*\.(ya?ml|toml|ini|cfg|conf|properties|env|gin|(ba|z)?sh|sbatch|slurm)|\.env\..*|\.\w+rc|credentials"
    r"|.*(config|settings|args|params|secret|credential).*\.json"
)
_SOURCE = re.compile(r".*\.(py[ix]?|ipynb|[cm]?[jt]sx?|cu?h?|cc|[ch]pp|h|rs|go|java|scala|jl|r|lua|rb)")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # This is first, since it begins with the mark of UTF-16.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_BINARY_HEAD = re.compile(rb"\A[\x80-\xbf]|[\x00-\x06\x0e-\x1a\x1c-\x1f]")

# An assignment is found by a word of its name, which is quick. `_AFTER_A_CLUE` then matches the rest of it.
_CLUES = "token", "key", "secret", "pass", "pwd", "hook", "auth", "cred", "cookie"
_AFTER_A_CLUE = re.compile(
    r"""(?P<rest>[\w-]{0,30})(?P<link>["']?\]?(?:: str)?[ \t]*[=:][ \t]*| (?!-))"""
    r"""(?:(?P<quote>["'])(?P<quoted>[^\r\n]{0,4096}?)(?<!\\)(?P=quote)|(?P<bare>[^\s"']{1,4096}))"""
)
_NAME_LOOKBACK = 80  # The start of the name is looked for within this many characters before the clue.
_NAME_AT_THE_END = re.compile(r"[\w.-]*\Z")
_START_OF_A_LINE = re.compile(r"(.*\n)?[ \t]*(export )?", re.DOTALL)
_END_OF_AN_ITEM = re.compile(r"[,;&)}\]<\\]")
# This matches variables, YAML anchors and tags, templates and format strings.
_PLACEHOLDER = re.compile(r"\A(\$[A-Z_]+|[*&!][A-Za-z_.]+|[A-Z_]+|\W*)\Z|\A[{<\[`]|\$[{(]|\{[^{}]*\}|%[(s]")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=@!#%-]+|(?=.*[a-z])(?=.*[A-Z])[A-Za-z]{20,}")
_PATH_OR_TYPE = re.compile(r"[a-z_./?]+|\w+(\.\w+){2,}|[\w.]+\[.*\]")


class FileKind(enum.Enum):
    """What a text file is, judged by its name."""

    CONFIG = enum.auto()
    """Its values are judged as params are."""
    SOURCE = enum.auto()
    """Only what stands in quotes can be a secret's value."""
    DATA = enum.auto()
    """Any other text, such as a log, a page or a data set."""


def kind_of(path: PurePath) -> FileKind | None:
    """Return a file's kind, or None if it is never altered, like weights, pictures and vocabularies."""
    name = path.name.lower()
    if _NEVER_ALTERED.fullmatch(name):
        return None
    if _CONFIG.fullmatch(name):
        return FileKind.CONFIG
    return FileKind.SOURCE if _SOURCE.fullmatch(name) else FileKind.DATA


def may_be_text(head: bytes) -> bool:
    """Judge by a file's first `HEAD_BYTES` whether it is worth reading the rest."""
    return head.startswith(tuple(_BYTE_ORDER_MARKS)) or not _BINARY_HEAD.search(head)


def decoded(data: bytes) -> tuple[str, str] | None:
    """Return the text and an encoding that gives the same bytes again, or None if `data` is no text."""
    marked = [encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8", "latin-1"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        return None if "\0" in text else (text, encoding)
    return None


def without_known(text: str, kind: FileKind, known: KnownSecrets) -> str:
    """Mask the known secrets. In source code, one such as "postgres" is more likely an identifier."""
    return (known.without_words if kind is FileKind.SOURCE else known).text(text)


def without_recognised(text: str, kind: FileKind) -> tuple[str, list[str]]:
    """Mask what is a secret by its form or by its name. Returns the text and those secrets."""
    parts: list[str] = []
    secrets = []
    done = 0
    for start, end in sorted([*_by_form(text, kind), *_by_name(text, kind)]):
        if start >= done:
            parts += [text[done:start], MASK]
            secrets.append(text[start:end])
        done = max(done, end)
    return "".join([*parts, text[done:]]), secrets


def _by_form(text: str, kind: FileKind) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each secret that has a well-known form."""
    for pattern in patterns_to_try(text):
        for match in filter(is_secret_match, pattern.finditer(text)):
            found = match[match.lastindex or 0]
            secret = found.strip()  # The line ends around a private key stay.
            is_issued = (
                len(secret) >= MIN_TOKEN_LENGTH
                and secret != secret.lower()
                and " " not in secret[:MIN_TOKEN_LENGTH]
            )
            is_password = match[0].startswith("://") and (kind is FileKind.CONFIG or not _is_plain(secret))
            if _is_literal(secret) and (is_issued or is_password or _RANDOM.fullmatch(secret)):
                start = match.start(match.lastindex or 0) + found.index(secret)
                yield start, start + len(secret)


def _by_name(text: str, kind: FileKind) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each value that is assigned to a secret's name."""
    folded = text.encode("ascii", "replace").lower()  # Unlike `str.lower`, this moves no character.
    for clue in _CLUES:
        for word in re.finditer(clue.encode(), folded):
            match = _AFTER_A_CLUE.match(text, word.end())
            span = _assigned_secret(match, kind) if match else None
            if span:
                yield span


def _assigned_secret(match: re.Match[str], kind: FileKind) -> tuple[int, int] | None:
    """Return where the value in a match of `_AFTER_A_CLUE` lies, if it is a secret."""
    group = "quoted" if match["quote"] else "bare"
    value = match[group]
    if len(value) < MIN_SECRET_LENGTH:
        return None
    before = match.string[max(0, match.start() - _NAME_LOOKBACK) : match.end("rest")]
    name = _NAME_AT_THE_END.findall(before)[0]
    if match["link"] == " " and not name.startswith("--"):
        return None
    if group == "bare":
        is_json = match["link"].startswith('":')
        if kind is FileKind.SOURCE or is_json:
            return None
        if not _START_OF_A_LINE.fullmatch(before.removesuffix(name)):
            value = _END_OF_AN_ITEM.split(value)[0]
        if kind is FileKind.DATA and not (_RANDOM.fullmatch(value) and re.search(r"\d", value)):
            return None
    if _is_literal(value) and is_secret(name, value) and _is_certain(name.lower(), value, kind):
        return match.start(group), match.start(group) + len(value)
    return None


def _is_certain(name: str, value: str, kind: FileKind) -> bool:
    """Return whether a value under a secret's name is sure enough to alter the file.

    Code has `auth="oauth-m2m"` and `api_key="your-key-here"`, and a data set has a hash under "key".
    """
    if name == "token" and len(value) < MIN_TOKEN_LENGTH:
        return False
    if kind is FileKind.CONFIG:
        return True
    if _is_plain(value) or name.strip("_") == "key":
        return False
    if name.endswith(("password", "passwd", "passphrase")):
        return True
    # Asking about a harmless value shows whether the name alone makes a secret.
    is_name_enough = name.endswith(("key", "secret", "_token")) and is_secret(name, "word")
    return looks_generated(value) or (is_name_enough and bool(_RANDOM.fullmatch(value)))


def _is_literal(value: str) -> bool:
    """Return whether `value` is a value itself, and no placeholder that says where to find one."""
    return len(value) >= MIN_SECRET_LENGTH and MASK not in value and not _PLACEHOLDER.search(value)


def _is_plain(value: str) -> bool:
    """Return whether `value` reads like a sentence, a name or a path."""
    is_name = PLAIN_NAME.fullmatch(value) or (_PATH_OR_TYPE.fullmatch(value) and not looks_generated(value))
    return " " in value or bool(is_name)
