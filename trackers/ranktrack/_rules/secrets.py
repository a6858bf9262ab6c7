"""Recognises secrets by their name or shape, and masks them wherever they turn up again."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

MASK = "***"
_SHORTEST = 8  # a shorter secret is masked under its own name only: it would match ordinary text

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(
    r"(password|passwd|passphrase|secrets?|credentials?|authorization|cookie|apikeys?|(^|_)(pwd|auth))$"
    r"|(api|access|secret|private|auth|account|license|signing|encryption|wandb|comet|openai)_?keys?(_id)?$"
    r"|(^|_)(db|smtp|user)_pass$"
)
_VOCABULARY = re.compile(
    r"(^|_)(bos|eos|eod|eot|pad|padding|unk|sep|cls|class|mask|start|end|stop|special|image|video|audio"
    r"|blank|placeholder|initializer|prefix|suffix|delimiter|first|last|next|per)_token$"
)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_SHAPES = re.compile(
    r"(?<=://)(?P<user>[^\s/:@]{0,256}:)[^\s/]{1,512}(?=@)"
    r"|(?<=://)[\w-]{20,512}(?=@)"
    r"|(?P<query>[?&][\w-]{0,40}(?i:token|key|secret|password|signature|sig|credential)=)[^\s&#'\"]+"
    r"|(?P<scheme>\bBearer )[\w.~+/=-]{16,}"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|sk-[\w-]{32,}|AKIA[A-Z0-9]{16}|wandb_v1_\w{20,})"
)


def is_secret(name: str, value: object) -> bool:
    """Whether `value` is a secret, going by its dotted name. `eos_token` and `max_tokens` are not."""
    if value is None or value == "" or isinstance(value, bool):
        return False
    parts = ["_".join(_WORD.findall(part)).lower() for part in name.split(".")]
    if parts[-1] == "pwd" and str(value).startswith("/"):  # the working directory
        return False
    if _ALWAYS.search(parts[-1]) or {"secrets", "credentials"}.intersection(parts):
        return True
    is_token = parts[-1].endswith("token") and not _VOCABULARY.search(parts[-1])
    return is_token and isinstance(value, str) and not _SPECIAL_TOKEN.fullmatch(value)


class Masker:
    """Masks secrets, and remembers them so that a later print or traceback does not leak them."""

    def __init__(self) -> None:
        self._known: tuple[str, ...] = ()

    def learn(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            if isinstance(value, Mapping):
                self.learn(value)
            elif isinstance(value, str):
                self.value(str(name), value)

    def value(self, name: str, value: object) -> object:
        if not is_secret(name, value):
            if isinstance(value, list):
                words = all(isinstance(item, str) for item in value)
                return self.command(value) if words else [self.value(name, item) for item in value]
            return self.text(value) if isinstance(value, str) else value
        if isinstance(value, str) and len(value) >= _SHORTEST and value not in self._known:
            self._known = tuple(sorted((*self._known, value), key=len, reverse=True))
        return MASK

    def text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        return _SHAPES.sub(lambda found: "".join(filter(None, found.groups())) + MASK, text)

    def command(self, words: Sequence[str]) -> list[str]:
        """Masks `--name value`, `--name=value` and `name=value`."""
        masked, flag = [], ""
        for word in words:
            name, equals, value = word.partition("=")
            if flag and not word.startswith("--") and is_secret(flag, word):
                masked.append(str(self.value(flag, word)))
            elif equals and is_secret(name, value):
                masked.append(f"{name}={self.value(name, value)}")
            else:
                masked.append(self.text(word))
            flag = word if word.startswith("-") and not equals else ""
        return masked
