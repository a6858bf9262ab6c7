"""Recognises secrets by their name or shape, and masks them wherever they turn up again."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

MASK = "***"
_SHORTEST = 8  # a shorter secret is masked under its own name only: it would match ordinary text

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(
    r"(password|passwd|passphrase|secrets?|credentials?|authorization|cookie|apikeys?|(^|_)pwd|api_tokens)$"
    r"|(api|access|secret|private|auth|account|license|signing|encryption)_?keys?(_id)?$"
    r"|(wandb|comet|openai|anthropic|hf|aws)_?key$"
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
    r"|(?P<scheme>\b(?:Bearer|Basic) )(?=[\w.~+/-]{0,99}[\d=])[\w.~+/=-]{16,}"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|sk-[\w-]{32,}|AKIA[A-Z0-9]{16}|wandb_v1_\w{20,})"
)
_ASSIGNED = re.compile(r"""(?i:token|key|secret|passw(?:or)?d)(["']? ?[=:] ?["']?| )([^\s"',;&)}]{8,})""")
_NAME = re.compile(r"[\w.-]*\Z")


def is_secret(name: str, value: object) -> bool:
    """Whether `value` is a secret, going by its dotted name. `eos_token` and `max_tokens` are not."""
    if value is None or value == "" or isinstance(value, bool):
        return False
    parts = ["_".join(_WORD.findall(part)).lower() for part in name.split(".")]
    if parts[-1] == "pwd" and str(value).startswith("/"):  # the working directory
        return False
    if any(map(_ALWAYS.search, parts)) or parts[-1] in ("auth", "basic_auth"):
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
        is_word = name.lower().endswith("token") and str(value).isalpha() and len(str(value)) < 20
        if isinstance(value, str) and len(value) >= _SHORTEST and not is_word and value not in self._known:
            self._known = tuple(sorted((*self._known, value), key=len, reverse=True))
        return MASK

    def text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        text = _SHAPES.sub(lambda found: "".join(filter(None, found.groups())) + MASK, text)
        return _ASSIGNED.sub(_mask_assigned, text)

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


def _mask_assigned(found: re.Match[str]) -> str:
    """`api_key='value'` or `--api-key value` in a longer text; not "next token: elephant"."""
    before = found.string[max(0, found.start() - 40) : found.start(1)]
    name, value = _NAME.findall(before)[0], found[2]
    is_pair = found[1] != " " or name.startswith("--")
    if is_pair and is_secret(name, value) and (name.lower() != "token" or len(value) >= 20):
        return found[0].removesuffix(value) + MASK
    return found[0]
