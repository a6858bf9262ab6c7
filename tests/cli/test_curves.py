import pytest

from ranktrack._model.best import guess_best

NAMES = {
    "min": "loss val/Loss Loss/train valLoss top1_error error_top5 eval_ppl reward_loss accuracy/loss "
    "losses/value_loss val_loss/dataloader_idx_0 train_loss_epoch fid_score word_error_rate "
    "val/cross_entropy loss_bbox train/loss_dice",
    "max": "val_acc val/acc1 mAP mIoU metrics/mAP50-95(B) recall@5 recall[cat] top5 val/score f1_macro "
    "losses/explained_variance charts/episodic_return rollout/ep_rew_mean reward/mean rewards/accuracies "
    "eval/rougeL success_rate r2_score",
    None: "lr loss_scale grad_accum power losses/entropy losses/approx_kl "
    "losses/clipfrac reward/std reward_std std_reward reward/min rewards/rejected lambda_loss loss_weight "
    "z_score num_errors grad_norm epoch val accuracy_threshold glossary 损失",
}


@pytest.mark.parametrize("side", NAMES)
def test_the_name_tells_which_way_is_better_or_there_is_no_guess(side):
    assert {key: guess_best(key) for key in NAMES[side].split()} == dict.fromkeys(NAMES[side].split(), side)
