"""Judges by its full dotted name whether a value is a secret. In doubt, the value decides.

Machine learning uses "token" and "key" for many harmless things, so the names fall into three classes:

| The name                           | Masked                                 | Kept                      |
|------------------------------------|----------------------------------------|---------------------------|
| decides alone                      | `db.password`, `wandb.key`, `hf_token` | `max_tokens`, `eos_token` |
| ends in "token"                    | `my_token`, if more than a short word  | `my_token="cls"`          |
| has "key", "auth" or the like      | `judge_key`, if it looks generated     | `sort.key`, `cache_key`   |
"""

from __future__ import annotations

import functools
import re

from ranktrack._model.text import words_of

_SERVICES = (
    "wandb|comet|comet_ml|mlflow|neptune|clearml|swanlab|hf|hub|huggingface|hugging_face|kaggle|openai|open_ai"
    "|anthropic|gemini|cohere|aws|azure|gcp|databricks|github|gitlab|git|gh|slack|discord|telegram"
)
_ACCESS = "api|access|secret|private|auth|oauth|account|license|signing|encryption|subscription|login"

# The patterns for names see lower-case words, with "_" between words and "." between levels.

# Under these names any value is a secret.
_ALWAYS = re.compile(
    r"(password|passwd|passphrase|secrets?|credentials?|authorization|cookie|(^|[._])(pwd|creds))(\.|$)"
    r"|(api|access|secret|private|auth|account|license|signing|encryption)[._]?keys?(_id)?(\.|$)"
    r"|(wandb|comet|openai|anthropic|hf|aws)_?key(\.|$)"
    r"|(^|[._])(db|database|smtp|mail|email|ftp|ssh|proxy|redis|user|auth|login)[._](pass|pw)(\.|$)"
    r"|api_tokens(\.|$)|(^|\.)(basic_)?auth$"
)
# Under these names a text or a list is a secret, and a number is not.
_IF_TEXT = re.compile(
    rf"(^|[._])({_SERVICES}|{_ACCESS})[._]?(key|tokens?|pat)(\.value)?$"
    rf"|(^|[._])(keys?|tokens?)[._]({_SERVICES})$"
    r"|(^|[._])(bearer|refresh|session|bot|jwt|sas)[._]?token$"
)
# These name a special token of a model's vocabulary.
_VOCABULARY = re.compile(
    r"(^|[._])(bos|eos|eod|eot|pad|padding|unk|sep|cls|class|mask|start|end|stop|special|image|video|audio"
    r"|blank|placeholder|initializer|prefix|suffix|delimiter|first|last|next|per|instance|pool|pooling|trigger"
    r"|concept|modifier|subject|style|prompt|task|lang|language|sentinel|think|answer|response|added_tokens)[._]token$"
)
# Under these names a text that looks generated is a secret, unless the name is also an `_IDENTIFIER`.
_MAYBE = re.compile(r"(^|[._])(keys?|tokens?|apikey|secret|password|pass|auth|pat|jwt)([._][a-z]+){0,2}$")
_IDENTIFIER = re.compile(
    r"(^|[._])(experiment|run|cache|public|object|s|sample|dataset)[._]keys?$"
    r"|[._](ids?|name|path|file|dir|hash|sha|md|checksum|commit|revision)$"
)
_WEBHOOK = re.compile(r"web_?hook|(^|[._])(slack|discord|teams)([._]hook)?([._]ur[li])?$")

# The remaining patterns see values.
_SWITCHES = ("", "true", "false", "none", "null")
_SPECIAL_TOKEN = re.compile(r"<.{0,200}>|\[.{0,200}\]")
_WORD_OF_A_TEXT = re.compile(r".{1,7}|[A-Za-z][a-z]{1,9}|[A-Z]{1,10}|(?=.{0,18}\s).{1,19}", re.DOTALL)
_PIECE_OF_A_TEXT = re.compile(
    r"[\W_]*(([A-Za-z]{1,19}|[A-Za-z][a-z]{1,30}|\d{1,4})[\W_]*)?"
    # No key has characters beyond ASCII, such as other scripts or a tokenizer's mark in "Ġthe".
    r"|(?=.*[^\x00-\x7f]).{1,32}",
    re.DOTALL,
)
_MAX_PIECE_LENGTH = 256  # No tokenizer gives a longer piece.
_KEY_CHARACTERS = re.compile(r"[\w+=:-][\w+/=.:-]{19,4096}", re.ASCII)
# This matches sixteen mixed letters and digits, or a UUID.
_RANDOM_PART = re.compile(
    r"(?=[A-Za-z]{0,64}\d)(?=\d{0,64}[A-Za-z])[A-Za-z\d]{16}|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}"
)


def is_secret(name: str, value: object) -> bool:
    """Return whether `value` is a secret under the dotted name `name`."""
    if value is None or isinstance(value, bool):
        return False
    if not _may_be_secret(name, isinstance(value, str | list)):
        return False
    path = _path(name)
    text = value if isinstance(value, str) else None
    if text is not None and text[:6].lower() in _SWITCHES:  # The slice spares lowering a long text.
        return False
    if path.endswith("pwd") and text and text.startswith("/"):  # It is the working directory.
        return False
    if _ALWAYS.search(path) or (isinstance(value, str | list) and _IF_TEXT.search(path)):
        return True
    if isinstance(value, list) and value and _MAYBE.search(path):
        return all(
            isinstance(item, str) and looks_generated(item) and is_secret(name, item) for item in value
        )
    if text is None or _SPECIAL_TOKEN.fullmatch(text):
        return False
    if _WEBHOOK.search(path) and (text.startswith(("http://", "https://")) or looks_generated(text)):
        return True
    if path.endswith("token") and not _VOCABULARY.search(path):
        # Nothing says which kind `my_token` is, and no service issues a short word.
        return path.rpartition(".")[2] == "token" or not _WORD_OF_A_TEXT.fullmatch(text)
    return bool(_MAYBE.search(path)) and not _IDENTIFIER.search(path) and looks_generated(text)


def is_piece_of_text(value: object) -> bool:
    """Return whether `value` reads like one token that a tokenizer gives."""
    return (
        isinstance(value, str) and len(value) <= _MAX_PIECE_LENGTH and bool(_PIECE_OF_A_TEXT.fullmatch(value))
    )


@functools.lru_cache(maxsize=1024)
def may_name_a_piece_of_text(name: str) -> bool:
    """Return whether a column may hold a text's tokens, as `pred_token` may and `hf_token` does not."""
    path = _path(name)
    return path.endswith("token") and not (_ALWAYS.search(path) or _IF_TEXT.search(path))


def looks_generated(text: str) -> bool:
    """Return whether `text` reads like what a service issues, rather than like words or a file's path."""
    return bool(_KEY_CHARACTERS.fullmatch(text) and _RANDOM_PART.search(text))


@functools.lru_cache(maxsize=1024)
def _may_be_secret(name: str, is_text: bool) -> bool:
    """Rule out most values by their name alone. It is cached, since a table asks again for every row."""
    path = _path(name)
    rules = (_ALWAYS, _IF_TEXT, _MAYBE, _WEBHOOK) if is_text else (_ALWAYS,)
    return path.endswith("token") or any(rule.search(path) for rule in rules)


@functools.lru_cache(maxsize=1024)
def _path(name: str) -> str:
    """Normalise a name for the patterns. `--logger.0.wandbKey` becomes `logger.wandb_key`."""
    return ".".join(filter(None, ("_".join(words_of(part)) for part in name.split("."))))
