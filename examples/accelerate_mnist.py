"""torchrun --nproc-per-node 2 examples/accelerate_mnist.py"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from ranktrack import make_tracker
from ranktrack_integrations.accelerate import RanktrackTracker
from ranktrack_integrations.mnist import load_data, make_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
    parser.add_argument("--data-dir", default="data")
    args = parser.parse_args()
    train_data, val_data = load_data(args.data, args.data_dir)

    with make_tracker(project="mnist") as tracker:
        accelerator = Accelerator(cpu=not torch.cuda.is_available(), log_with=RanktrackTracker(tracker))
        accelerator.init_trackers("mnist", config=vars(args))
        set_seed(0)
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.003)
        model, optimizer, train_loader, val_loader = accelerator.prepare(
            model, optimizer, DataLoader(train_data, 32, shuffle=True), DataLoader(val_data, 100)
        )

        step = 0
        for epoch in range(1, args.epochs + 1):
            model.train()
            for x, y in train_loader:
                loss = cross_entropy(model(x), y)
                optimizer.zero_grad()
                accelerator.backward(loss)
                optimizer.step()
                step += 1
                # accelerator.log would keep rank 0's loss alone. This is the mean over all ranks.
                tracker.log_metrics({"train/loss": loss}, step, weight=len(y))

            model.eval()
            with torch.no_grad():
                right = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in val_loader]
            accuracy = torch.cat(right).double().mean()
            accelerator.log({"val/accuracy": accuracy}, step)
            accelerator.print(f"epoch {epoch}: accuracy {accuracy:.3f}")

        accelerator.save_state("checkpoints/accelerate")
        accelerator.wait_for_everyone()
        tracker.log_artifact("checkpoints/accelerate", "checkpoint")
        accelerator.end_training()


if __name__ == "__main__":
    main()
