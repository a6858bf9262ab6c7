"""The training script of every job. Sleeps stand for storage and for a GPU.

A fault can strike wherever a function loops over `injector.calls`.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from ranktrack import make_tracker

from .injector import Injector
from .plans import Plan

WIDTH = 16
EPOCH_STEPS = 30
MICROBATCHES = 2


class Shard(Dataset):
    """One replica's batches of a noisy linear problem."""

    def __init__(self, plan: Plan, replica: int, injector: Injector) -> None:
        self.injector, self.jitter = injector, plan.jitter
        self.rng = random.Random(f"{plan.seed} {replica}")
        self.generator = torch.Generator().manual_seed(self.rng.getrandbits(32))
        self.truth = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / WIDTH**0.5
        self.batch_size = self.rng.choice((8, 12, 16, 24)) if plan.uneven else 16
        self.batches = EPOCH_STEPS - (self.rng.randint(0, 4) if plan.join and replica else 0)
        self.seconds = plan.step_seconds * plan.loading_share
        if plan.uneven:
            self.seconds *= self.rng.uniform(0.95, 1.05)

    def __len__(self) -> int:
        return self.batches

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, targets = self.read_shard()
        return self.augment(inputs), targets

    def build_index(self) -> None:
        time.sleep(self.rng.uniform(0.5, 1.5))
        for call in self.injector.calls("build_index"):
            call()

    def read_shard(self) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(0.7 * self.seconds * self.rng.uniform(1 - self.jitter, 1 + self.jitter))
        for call in self.injector.calls("read_shard"):
            call()
        inputs, noise = torch.randn(2, self.batch_size, WIDTH, generator=self.generator)
        targets = inputs @ self.truth + 0.5 * noise
        if factor := self.injector.strikes("outlier"):
            targets += noise * (1.25 * factor) ** 0.5  # the loss begins at about 1.25
        for value in ("nan", "inf"):
            if self.injector.strikes("nonfinite", value, once=True):
                targets[0, 0] = float(value)
        return inputs, targets

    def augment(self, inputs: torch.Tensor) -> torch.Tensor:
        time.sleep(0.3 * self.seconds * self.rng.uniform(1 - self.jitter, 1 + self.jitter))
        for call in self.injector.calls("augment"):
            call()
        return inputs + 0.01 * torch.randn(inputs.shape, generator=self.generator)

    def collate(self, batch: tuple[torch.Tensor, torch.Tensor]) -> list[torch.Tensor]:
        for call in self.injector.calls("collate"):
            call()
        return [part.contiguous() for part in batch]


class Block(nn.Module):
    def __init__(self, seconds: float, calls_per_step: int, jitter: float, injector: Injector) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.seconds, self.calls_per_step = seconds, calls_per_step
        self.jitter, self.injector = jitter, injector

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        time.sleep(0.4 * self.seconds * random.uniform(1 - self.jitter, 1 + self.jitter))
        for call in self.injector.calls("forward", self.calls_per_step):
            call()
        hidden = self.linear(inputs)
        if hidden.requires_grad:
            hidden.register_hook(self.backward_kernels)
        return inputs + 0.5 * hidden.tanh()

    def backward_kernels(self, gradient: torch.Tensor) -> None:
        time.sleep(0.6 * self.seconds * random.uniform(1 - self.jitter, 1 + self.jitter))


class Trainer:
    def __init__(self, plan: Plan, rank: int) -> None:
        self.plan, self.rank, self.stage = plan, rank, plan.stage_of(rank)
        self.is_last_stage = self.stage == plan.stages - 1
        self.injector = Injector(plan, rank)

    def run(self) -> None:
        plan = self.plan
        dist.init_process_group("gloo")
        # As in most scripts, some params are meant to differ by rank.
        params = {"lr": 0.05, "layout": plan.layout, "local_rank": self.rank, "seed": plan.seed + self.rank}
        data = {"path": "corpus-v2", "shuffle": True}
        if self.injector.strikes("param", "make_tracker"):
            params["lr"] = 0.02
        with make_tracker("local", params=params, dir="runs", run_id="job") as self.tracker:
            if self.injector.strikes("param", "log_params"):
                data["path"] = "corpus-v1"
            self.tracker.log_params({"data": data})
            self.shard = Shard(plan, self.rank % plan.replicas, self.injector)
            self.shard.build_index()
            self.build_model()
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=params["lr"])
            self.compile_model()
            self.train()
            if self.rank == 0 and plan.last_checkpoint_seconds:
                self.save_checkpoint(plan.last_checkpoint_seconds)
        dist.destroy_process_group()

    def build_model(self) -> None:
        plan = self.plan
        torch.manual_seed(self.stage)
        seconds = plan.step_seconds * (1 - plan.loading_share)
        if plan.layout != "pipeline":
            block = Block(seconds, 1, plan.jitter / 3, self.injector)
            self.model = nn.Sequential(block, nn.Linear(WIDTH, WIDTH))
            if plan.layout == "ddp":
                self.model = DistributedDataParallel(self.model)
            else:
                mesh = init_device_mesh("cpu", (plan.ranks,))
                fully_shard(block, mesh=mesh, reshard_after_forward=False)
                fully_shard(self.model, mesh=mesh)
            return
        self.mesh = init_device_mesh("cpu", (plan.stages, plan.replicas), mesh_dim_names=("pp", "dp"))
        seconds *= plan.stage_costs[self.stage] / statistics.mean(plan.stage_costs) if plan.stage_costs else 1
        seconds /= plan.stages + MICROBATCHES - 1
        self.model = Block(seconds, MICROBATCHES, plan.jitter / 3, self.injector)
        group = self.mesh.get_group("pp")
        stage = PipelineStage(self.model, self.stage, plan.stages, torch.device("cpu"), group=group)
        self.schedule = ScheduleGPipe(stage, MICROBATCHES, loss_fn=mse_loss)

    def compile_model(self) -> None:
        time.sleep(self.plan.compile_seconds * random.uniform(0.85, 1.15))

    def phase(self, name: str) -> contextlib.AbstractContextManager[object]:
        return self.tracker.phase(name) if self.plan.phases else contextlib.nullcontext()

    def train(self) -> None:
        plan = self.plan
        steps = int(plan.seconds / plan.step_seconds) + 1 if plan.seconds else 10**9
        loader = DataLoader(self.shard, batch_size=None, collate_fn=self.shard.collate)
        for first in range(0, steps, EPOCH_STEPS):
            batches = (
                iter(loader) if self.stage == 0 or self.is_last_stage else itertools.repeat((None, None))
            )
            with self.model.join() if plan.join else contextlib.nullcontext():
                for step in range(first, min(first + len(loader), steps)):
                    self.injector.start_step()
                    with self.phase("data"):
                        inputs, targets = next(batches)
                    metrics = self.train_step(inputs, targets)
                    self.housekeeping(step, metrics)

    def train_step(self, inputs: torch.Tensor, targets: torch.Tensor) -> dict[str, object]:
        metrics = {"lr": self.optimizer.param_groups[0]["lr"]}
        if self.plan.layout == "pipeline":
            with self.phase("pipeline"):
                metrics |= self.pipeline_step(inputs, targets)
        else:
            with self.phase("forward"):
                loss = mse_loss(self.model(inputs), targets)
            with self.phase("backward"):
                loss.backward()
            metrics["loss"] = loss.detach()
        with self.phase("optimizer"):
            if self.plan.grad_norm:
                norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                metrics["grad_norm"] = norm.full_tensor() if self.plan.layout == "fsdp" else norm
            if not self.injector.strikes("weights", "skipped_update", once=True):
                self.optimizer.step()
            self.optimizer.zero_grad()
            self.update_average()
        return metrics

    def pipeline_step(self, inputs: torch.Tensor, targets: torch.Tensor) -> dict[str, object]:
        losses = []
        if self.stage == 0:
            self.schedule.step(inputs)
        elif self.is_last_stage:
            self.schedule.step(target=targets, losses=losses)
        else:
            self.schedule.step()
        if self.plan.replicas > 1:
            for parameter in self.model.parameters():
                dist.all_reduce(parameter.grad, group=self.mesh.get_group("dp"))
                parameter.grad /= self.plan.replicas
        return {"loss": torch.stack(losses).mean().detach()} if losses else {}

    def update_average(self) -> None:
        for call in self.injector.calls("update_average"):
            call()
        if change := self.injector.strikes("weights", "nudge", once=True):
            next(self.model.parameters()).data[3, 5] += change

    def housekeeping(self, step: int, metrics: dict[str, object]) -> None:
        plan = self.plan
        if step % plan.log_every == 0 and (self.is_last_stage or not plan.quiet_stages):
            self.tracker.log_metrics(metrics, step)
        if plan.check_every and step % plan.check_every == 0:
            self.tracker.check_same("weights", self.model, step)
        for call in self.injector.calls("housekeeping"):
            call()
        if plan.pause and (step + 1) % plan.pause_every == 0:
            if self.rank == 0 and plan.pause == "evaluate":
                self.tracker.log_metrics({"val/loss": self.evaluate()}, step)
            elif self.rank == 0:
                self.save_checkpoint(plan.pause_seconds)
            if plan.pause_barrier:
                dist.barrier()

    def evaluate(self) -> float:
        for _ in range(10):
            time.sleep(self.plan.pause_seconds / 10)
        return random.uniform(0.3, 0.4)

    def save_checkpoint(self, seconds: float) -> None:
        time.sleep(seconds)
