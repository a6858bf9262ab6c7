"""python examples/ddpw_mnist.py

One rank per GPU, or a single one on the CPU. It runs on ddpw 5 and 6.
"""

import argparse
from functools import partial
from typing import Any

import torch
from ddpw import Platform, Wrapper
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ranktrack import Tracker
from ranktrack_integrations.ddpw import tracked
from ranktrack_integrations.mnist import load_data, make_model


def task(args: argparse.Namespace, *v5: Any, tracker: Tracker, **v6: Any) -> None:
    local_rank = v5[1] if v5 else v6["local_rank"]
    device = torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")
    with torch.device("cpu"):  # ddpw 6 makes the GPU the default, where samplers cannot shuffle.
        train_data, _ = load_data(args.data, args.data_dir)
        sampler: DistributedSampler[Any] = DistributedSampler(train_data, tracker.world_size, tracker.rank)
        model = make_model().to(device)
        parallel = DistributedDataParallel(model) if tracker.world_size > 1 else model
        optimizer = torch.optim.Adam(model.parameters(), 0.003)

        for epoch in range(1, args.epochs + 1):
            sampler.set_epoch(epoch)
            for x, y in DataLoader(train_data, 32, sampler=sampler):
                loss = cross_entropy(parallel(x.to(device)), y.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                # The step is the epoch, so all batches of all ranks make one point: their true mean.
                tracker.log_metrics({"train/loss": loss}, epoch, weight=len(y))
            scores = tracker.all_reduce()
            if tracker.is_writer:
                print(f"epoch {epoch}: loss {scores['train/loss']:.4f}")

    if tracker.is_writer:
        torch.save(model.state_dict(), "model.pt")
        tracker.log_artifact("model.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
    parser.add_argument("--data-dir", default="data")
    args = parser.parse_args()

    gpus = torch.cuda.device_count()
    count = "n_gpus" if hasattr(Platform, "n_gpus") else "n_gpus_per_node"  # ddpw 6 has renamed it.
    platform = Platform(device="gpu" if gpus else "cpu", spawn_method="spawn", **{count: max(gpus, 1)})
    Wrapper(platform).start(tracked(partial(task, args), project="mnist", params=args))


if __name__ == "__main__":
    main()
