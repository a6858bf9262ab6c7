"""mpirun -n 2 python examples/ppe_mnist.py"""

import argparse

import pytorch_pfn_extras as ppe
import torch
from pytorch_pfn_extras.training import extensions, triggers
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ranktrack import make_tracker
from ranktrack_integrations import process_group
from ranktrack_integrations.mnist import load_data, make_model
from ranktrack_integrations.ppe import RanktrackExtension


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
    parser.add_argument("--data-dir", default="data")
    args = parser.parse_args()
    train_data, val_data = load_data(args.data, args.data_dir)

    with process_group() as device, make_tracker(project="mnist", params=args) as tracker:
        torch.manual_seed(0)
        model = make_model().to(device)
        parallel = DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters(), 0.003)
        sampler: DistributedSampler[torch.Tensor] = DistributedSampler(train_data)
        train_loader = DataLoader(train_data, 32, sampler=sampler)
        val_loader = DataLoader(val_data, 100, sampler=DistributedSampler(val_data, shuffle=False))

        def validate(x: torch.Tensor, y: torch.Tensor) -> None:
            ppe.reporting.report({"val/loss": cross_entropy(model(x.to(device)), y.to(device))})

        manager = ppe.training.ExtensionsManager(
            model, optimizer, args.epochs, iters_per_epoch=len(train_loader), out_dir="checkpoints"
        )
        manager.extend(extensions.Evaluator(val_loader, model, eval_func=validate))
        # Each rank validates its own shard. Without `sync` they could disagree about the best epoch.
        manager.extend(RanktrackExtension(tracker, sync=["val/loss"]))
        manager.extend(
            extensions.snapshot(filename="snapshot_best", saver_rank=0),
            trigger=triggers.MinValueTrigger("val/loss"),
        )
        if tracker.is_writer:
            manager.extend(extensions.LogReport())
            manager.extend(extensions.PrintReport(["epoch", "train/loss", "val/loss"]))

        while not manager.stop_trigger:
            sampler.set_epoch(manager.epoch)
            for x, y in train_loader:
                with manager.run_iteration(step_optimizers=["main"]):
                    loss = cross_entropy(parallel(x.to(device)), y.to(device))
                    ppe.reporting.report({"train/loss": loss})
                    loss.backward()


if __name__ == "__main__":
    main()
