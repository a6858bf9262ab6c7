"""The script that the fault campaign runs under `ranktrack run`. It makes no tracker.

torchrun --nproc-per-node 2 -m ranktrack run launched.py STYLE FIRST_STEP
"""

import os
import sys

import torch.distributed as dist

from benchmarks.faults import WANDB_WITH_STEP, WRITER, run_steps

style = sys.argv[1]
first_step = int(sys.argv[2])
dist.init_process_group("gloo")
steps = run_steps(dist.get_rank(), int(os.environ["MASTER_PORT"]), first_step)
if style == WRITER:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter("events")
    for step, loss in steps:
        writer.add_scalar("loss", loss, step)
    writer.close()
else:
    import wandb

    wandb.init()
    for step, loss in steps:
        wandb.log({"loss": loss}, step=step if style == WANDB_WITH_STEP else None)
    wandb.finish()
dist.destroy_process_group()
