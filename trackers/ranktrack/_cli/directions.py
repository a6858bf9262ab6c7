"""Whether a metric's name says that its lowest or highest value is best. A wrong guess is worse than none.

The last word says what is measured: `reward_loss` is a loss, and `loss_scale` and `losses/entropy` are not.
Words such as `val` or `mean`, which only say where or how, are passed over.
"""

from __future__ import annotations

import re

from ranktrack._model.entries import Best


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SIDES: dict[str, Best] = {
    **dict.fromkeys(
        _words(
            "loss losses error err perplexity ppl nll mse rmse mae mape wer cer fid lpips bpb bpc brier ece "
            "cross_entropy crossentropy error_rate logloss"
        ),
        "min",
    ),
    **dict.fromkeys(
        _words(
            "accuracy accuracies acc precision recall f1 auc auroc auprc ap map iou miou dice psnr ssim r2 "
            "bleu rouge rougel ndcg mrr reward rewards rew return returns explained_variance exact_match "
            "success_rate win_rate"
        ),
        "max",
    ),
}
_PASSED_OVER = _words(
    "train training val valid validation eval evaluation test dev mean avg average median total epoch step "
    "batch episode ema smoothed best final macro micro weighted class at k dataloader idx"
)
_VAGUE = _words("score top")
"""Higher is better if nothing else is said, as in `top5`, but not in `error_top5` or `fid_score`."""
_SETTINGS = _words("std weight scale coef lambda num")
"""As in `lambda_loss`."""
_A_PART_OF_THE_LOSS = re.compile(r"(^|[/_.])loss_[^/]*$")
"""As in `loss_dice`."""
_WORD = re.compile(r"(?<![a-z])(?:f1|r2)(?!\d)|[a-z]+")
_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})")
_BRACKETS = re.compile(r"\[.*?\]|\(.*?\)")
_TELLING = re.compile("|".join(word.rpartition("_")[2] for word in (*_SIDES, *_VAGUE)))


def guess(key: str) -> Best | None:
    if not _TELLING.search(key.lower()):  # a run may have 50,000 keys
        return None
    words = _WORD.findall(_HUMP.sub(" ", _BRACKETS.sub(" ", key)).lower())
    words = [word for word in words if word not in _PASSED_OVER]
    telling = [word for word in words if word not in _VAGUE]
    if not telling:
        return "max" if words else None
    if _SETTINGS.intersection(telling):
        return None
    if _A_PART_OF_THE_LOSS.search(key.lower()):
        return "min"
    return _SIDES.get("_".join(telling[-2:])) or _SIDES.get(telling[-1])
