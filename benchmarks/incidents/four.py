"""Four incidents in a plain DDP script, to compare what ranktrack and other tools say about each.

torchrun --nproc-per-node 4 four.py INCIDENT                   then: ranktrack why INCIDENT
torchrun --nproc-per-node 4 four.py INCIDENT --tool debug      then: http://localhost:25999
traceml run four.py --nproc-per-node 4 --args INCIDENT --tool traceml
"""

import argparse
import contextlib
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

FAULTY_RANK = {"slow": 2, "hang": 1, "nan": 3, "weights": 2}
FAULTY_STEP = 40


class Batches(Dataset):
    def __init__(self, steps, incident):
        self.steps, self.incident = steps, incident

    def __len__(self):
        return self.steps

    def __getitem__(self, step):
        inputs = self.read_shard(step)
        return inputs, inputs.flip(1)

    def read_shard(self, step):
        time.sleep(0.1 if self.incident == "slow" else 0.02)
        if self.incident == "hang" and step == FAULTY_STEP:
            threading.Event().wait()
        inputs = torch.randn(32, 16)
        if self.incident == "nan" and step == FAULTY_STEP:
            inputs[0, 0] = torch.nan
        return inputs


class Model(nn.Linear):
    def forward(self, inputs):
        time.sleep(0.1)  # stands for a GPU
        return super().forward(inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("incident", choices=FAULTY_RANK)
    parser.add_argument("--tool", choices=("ranktrack", "traceml", "debug"), default="ranktrack")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--timeout", type=int, default=40, help="of a collective, in seconds")
    arguments = parser.parse_args()
    dist.init_process_group("gloo", timeout=timedelta(seconds=arguments.timeout))
    incident = arguments.incident if dist.get_rank() == FAULTY_RANK[arguments.incident] else None
    torch.manual_seed(dist.get_rank())

    tracker, trace_step = None, contextlib.nullcontext
    if arguments.tool == "ranktrack":
        from ranktrack import make_tracker

        tracker = make_tracker(name=arguments.incident)
    elif arguments.tool == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        trace_step = traceml_ai.trace_step
    else:
        from torch.distributed.debug import start_debug_server

        start_debug_server()

    model = nn.parallel.DistributedDataParallel(Model(16, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, (inputs, targets) in enumerate(DataLoader(Batches(arguments.steps, incident), batch_size=None)):
        with trace_step(model):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            if not (incident == "weights" and step == FAULTY_STEP):  # one rank skips one update
                optimizer.step()
        if tracker:
            tracker.log_metrics({"loss": loss}, step)
            if step % 20 == 0:
                tracker.check_same("weights", model, step)
    if tracker:
        tracker.finish()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
