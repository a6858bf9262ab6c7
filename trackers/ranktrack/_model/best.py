"""Guesses from a metric's name whether its lowest or its highest value is best."""

from __future__ import annotations

import functools
import re

from ranktrack._model.entries import Best


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOWER_IS_BETTER = _words(
    "loss losses error err perplexity ppl nll mse rmse mae mape wer cer fid lpips bpb bpc brier ece "
    "cross_entropy crossentropy error_rate logloss"
)
_HIGHER_IS_BETTER = _words(
    "accuracy accuracies acc precision recall f1 auc auroc auprc ap map iou miou dice psnr ssim r2 "
    "bleu rouge rougel ndcg mrr reward rewards rew return returns explained_variance exact_match "
    "success_rate win_rate"
)
_QUALIFIERS = _words(
    "train training val valid validation eval evaluation test dev mean avg average median total epoch step "
    "batch episode ema smoothed best final macro micro weighted class at k dataloader idx"
)
"""These words only say where or how something was measured, and are skipped."""
_VAGUE = _words("score top")
"""With these, higher is better if nothing else is said, as in `top5` but not in `error_top5`."""
_SETTINGS = _words("std weight scale coef lambda num")
"""These words make a key no measure of quality, as in `lambda_loss`."""
_PART_OF_THE_LOSS = re.compile(r"(^|[/_.])loss_[^/]*$")
"""This matches keys such as `loss_dice`, whose last word would mislead."""
_WORD = re.compile(r"(?<![a-z])(?:f1|r2)(?!\d)|[a-z]+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})")
_BRACKETS = re.compile(r"\[.*?\]|\(.*?\)")
_ANY_KNOWN_WORD = re.compile(
    "|".join(word.rpartition("_")[2] for word in _LOWER_IS_BETTER | _HIGHER_IS_BETTER | _VAGUE)
)


@functools.lru_cache(1 << 16)
def guess_best(key: str) -> Best | None:
    """Guesses whether a metric's lowest or highest value is best. A wrong guess is worse than none.

    The last word says what is measured: `reward_loss` is a loss, but `loss_scale` and `losses/entropy` not.
    """
    if not _ANY_KNOWN_WORD.search(key.lower()):  # This quick test matters, since a run may have 50,000 keys.
        return None
    words = _WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", _BRACKETS.sub(" ", key)).lower())
    words = [word for word in words if word not in _QUALIFIERS]
    precise = [word for word in words if word not in _VAGUE]
    if not precise:
        return "max" if words else None
    if _SETTINGS.intersection(precise):
        return None
    if _PART_OF_THE_LOSS.search(key.lower()):
        return "min"
    for ending in ("_".join(precise[-2:]), precise[-1]):
        if ending in _LOWER_IS_BETTER:
            return "min"
        if ending in _HIGHER_IS_BETTER:
            return "max"
    return None
