"""Add a hook of your own to the reference trainer.

python examples/custom_hook.py
torchrun --nproc-per-node 2 examples/custom_hook.py
"""

import argparse

import torch

from ranktrack import Tracker, make_tracker
from ranktrack_integrations import Batch, Hook, State, default_hooks, fit, process_group
from ranktrack_integrations.mnist import load_data, make_model


class WatchTraining(Hook):
    """Logs the gradient's norm, and the highest loss that any rank had, at every step."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker

    def on_train_batch(self, state: State, batch: Batch) -> None:
        norm = torch.nn.utils.get_total_norm([p.grad for p in state.model.parameters() if p.grad is not None])
        self.tracker.log_metrics({"train/grad_norm": norm}, state.step)
        self.tracker.log_metrics({"train/worst_loss": batch.loss}, state.step, reduce="max")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
parser.add_argument("--data-dir", default="data")
args = parser.parse_args()
train_data, val_data = load_data(args.data, args.data_dir)

with process_group() as device, make_tracker(project="mnist", params=args) as tracker:
    torch.manual_seed(0)
    model = make_model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    hooks = [WatchTraining(tracker), *default_hooks(tracker)]
    fit(model, optimizer, train_data, val_data, epochs=args.epochs, batch_size=32, hooks=hooks)
