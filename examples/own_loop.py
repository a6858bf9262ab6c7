"""Track a loop of your own.

python examples/own_loop.py
torchrun --nproc-per-node 2 examples/own_loop.py
"""

import argparse

import torch
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ranktrack import make_tracker
from ranktrack_integrations import process_group
from ranktrack_integrations.mnist import load_data, make_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
parser.add_argument("--data-dir", default="data")
args = parser.parse_args()
train_data, val_data = load_data(args.data, args.data_dir)

with process_group() as device, make_tracker(project="mnist", params=args) as tracker:
    torch.manual_seed(0)
    model = DistributedDataParallel(make_model().to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    sampler: DistributedSampler[torch.Tensor] = DistributedSampler(train_data)
    shard = range(tracker.rank, len(val_data), tracker.world_size)  # No sample is repeated as padding.
    step = 0
    best = 0.0

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for x, y in DataLoader(train_data, 32, sampler=sampler):
            loss = cross_entropy(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            tracker.log_metrics({"train/loss": loss}, step, weight=len(y))

        model.eval()
        with torch.no_grad():
            for x, y in DataLoader(val_data, 256, sampler=shard):
                # This bypasses DDP, whose forward can be a collective, since the shards are uneven.
                right = model.module(x.to(device)).argmax(1) == y.to(device)
                tracker.log_metrics({"val/accuracy": right.double().mean()}, step, weight=len(y))

        scores = tracker.all_reduce()  # Every rank gets the same numbers.
        if tracker.is_writer and scores["val/accuracy"] > best:
            best = scores["val/accuracy"]
            print(f"epoch {epoch + 1}: accuracy {best:.3f}")
            torch.save(model.module.state_dict(), "model.pt")
            tracker.log_artifact("model.pt")
