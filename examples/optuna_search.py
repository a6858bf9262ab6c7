"""An Optuna search with a run for each trial, which then loads the best checkpoint.

torchrun --nproc-per-node 2 examples/optuna_search.py
"""

import argparse
import time

import optuna
import torch

from ranktrack import make_tracker, read_run
from ranktrack_integrations import Hook, State, default_hooks, fit, process_group
from ranktrack_integrations.mnist import load_data, make_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=6)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
parser.add_argument("--data-dir", default="data")
args = parser.parse_args()
train_data, val_data = load_data(args.data, args.data_dir)
group = time.strftime("search-%Y%m%d-%H%M%S")
folders = {}


class KeepScores(Hook):
    def __init__(self) -> None:
        self.accuracies: list[float] = []

    def on_epoch_end(self, state: State) -> None:
        self.accuracies.append(state.scores["val/accuracy"])


def objective(trial: optuna.Trial) -> float:
    lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    batch_size = trial.suggest_categorical("batch_size", [32, 64, 128])
    with make_tracker(project="mnist", group=group, name=f"trial-{trial.number}", params=args) as tracker:
        folders[trial.number] = tracker.run_dir
        torch.manual_seed(0)
        model = make_model().to(device)
        scores = KeepScores()
        optimizer = torch.optim.Adam(model.parameters(), lr)
        hooks = [*default_hooks(tracker), scores]
        fit(model, optimizer, train_data, val_data, epochs=args.epochs, batch_size=batch_size, hooks=hooks)
    return max(scores.accuracies)


with process_group() as device:
    # Each rank has its own study. With one seed and the same scores, they all suggest the same trials.
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=args.trials)

folder = folders[study.best_trial.number]
if folder:  # Only rank 0 has the folder.
    run = read_run(folder)
    model = make_model().eval()
    model.load_state_dict(torch.load(run.artifacts["model.pt"], map_location="cpu")["model"])
    images, labels = val_data.tensors
    accuracy = (model(images).argmax(1) == labels).double().mean()
    print(f"{run.name} is the best, with {study.best_params}: its checkpoint scores {accuracy:.4f}")
    print(f"All trials: ranktrack ls --where group={group} --sort=-val/accuracy.best")
