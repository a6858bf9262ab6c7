"""What a key's name says about whether its values should be alike on all ranks."""

from __future__ import annotations

import re

from ranktrack._model.text import cut, words_of


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile(f"(?:{'|'.join(words.split())})s?")


_QUALITY_WORDS = "loss losses nll ppl perplexity entropy mse rmse mae bpb bpc acc accuracy"
_QUALITY = _any_of(rf"\w*loss {_QUALITY_WORDS}")
_MAYBE_QUALITY = re.compile(_QUALITY_WORDS.replace(" ", "|"))  # quick, for runs with many thousands of keys
_PER_RANK = _any_of(
    r"\w*time timer timing duration elapsed latency wait eta sec second ms us speed throughput per fps sps "
    r"tps wps mfu \w*flop perf system sys cpu gpu cuda \w*mem memory ram vram rss alloc allocated reserved "
    r"byte [kmg]i?b util utilization power temp temperature disk io net queue rank index idx id seed stage "
    r"shard count num sum size len length seen"
)
_NOT_QUALITY = _any_of(r"\w*time timer timing duration sec second ms \w*mem memory sum count num stage")


def is_quality(key: str) -> bool:
    """Whether it measures the model, as a loss does, and so should be alike from the first step on."""
    return bool(_MAYBE_QUALITY.search(key.lower())) and _has(_QUALITY, key) and not _has(_NOT_QUALITY, key)


def may_be_alike(key: str) -> bool:
    """False for timings, resources and counts."""
    return is_quality(key) or not _has(_PER_RANK, key)


def quoted(key: str) -> str:
    """On one line, and short."""
    return repr(cut(key, 100))


def _has(words: re.Pattern[str], key: str) -> bool:
    return any(map(words.fullmatch, words_of(key)))
