"""python examples/spawn_mnist.py --gpus 2

Plain mp.spawn, logging to Comet. On two nodes, run this on each, with --nr 0 and --nr 1:

python examples/spawn_mnist.py --nodes 2 --gpus 2 --nr 0 --master_addr HOST
"""

import argparse

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ranktrack import make_tracker
from ranktrack_integrations.mnist import load_data, make_model


def train(local_rank: int, args: argparse.Namespace) -> None:
    # In place of Experiment() on rank 0 and Experiment(disabled=True) on the others.
    with make_tracker("comet", project="mnist", params=args) as tracker:
        cuda = torch.cuda.device_count() >= args.gpus
        device = torch.device("cuda", local_rank) if cuda else torch.device("cpu")
        if cuda:
            torch.cuda.set_device(device)
        dist.init_process_group(
            "nccl" if cuda else "gloo",
            init_method=f"tcp://{args.master_addr}:{args.master_port}",
            rank=args.nr * args.gpus + local_rank,
            world_size=args.nodes * args.gpus,
        )
        torch.manual_seed(0)
        train_data, _ = load_data(args.data, args.data_dir)
        sampler: DistributedSampler[torch.Tensor] = DistributedSampler(train_data)
        model = DistributedDataParallel(make_model().to(device))
        optimizer = torch.optim.Adam(model.parameters(), 0.003)

        for epoch in range(1, args.epochs + 1):
            sampler.set_epoch(epoch)
            for x, y in DataLoader(train_data, 32, sampler=sampler):
                loss = cross_entropy(model(x.to(device)), y.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                tracker.log_metrics({"train/loss": loss}, weight=len(y))
            scores = tracker.all_reduce()
            if tracker.is_writer:
                print(f"epoch {epoch}: loss {scores['train/loss']:.4f} on {tracker.world_size} ranks")

        if tracker.is_writer:
            torch.save(model.module.state_dict(), "model.pt")
            tracker.log_artifact("model.pt")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=1, help="processes per node")
    parser.add_argument("--nr", type=int, default=0, help="this node's number, from 0")
    parser.add_argument("--master_addr", default="127.0.0.1", help="the address of node 0")
    parser.add_argument("--master_port", type=int, default=29500)
    args = parser.parse_args()
    if args.gpus < 1 or not 0 <= args.nr < args.nodes:
        parser.error("--gpus must be at least 1, and --nr from 0 to --nodes minus 1")
    mp.spawn(train, args=(args,), nprocs=args.gpus)


if __name__ == "__main__":
    main()
