"""A DDP loop that logs to W&B from the rank that its first argument names. With a second, rank 1 hangs."""

import sys
import time

import torch
import torch.distributed as dist
import wandb

dist.init_process_group("gloo")
rank = dist.get_rank()
logger = int(sys.argv[1])
hangs = len(sys.argv) > 2
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def read_batch(step):
    time.sleep(1000 if hangs and (rank, step) == (1, 35) else 0.05 * hangs)
    return torch.randn(8, 4)


if rank == logger:
    wandb.init(project="plain", name="loop", config={"lr": 0.1})
for step in range(40):
    loss = model(read_batch(step)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == logger:
        wandb.log({"train/loss": loss}, step=step)
        if step % 10 == 9:
            wandb.log({"val": {"norm": model.module.weight.norm().item()}}, step=step)
print(f"rank {rank} is done")
if rank == logger:
    wandb.finish()
dist.barrier()
dist.destroy_process_group()
