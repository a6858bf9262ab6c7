"""Runs one rank's training, from the start of its process group to the end."""

from __future__ import annotations

import itertools
import math
import os
import random
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import nn
from torch.nn.functional import mse_loss

from benchmarks.incidents.outcome import STEPS_FILE, Step, append_line
from benchmarks.incidents.plans import PLAN_FILE, Plan

from .chores import Chores
from .data import Shard
from .layouts import LAYOUTS
from .methods import METHODS
from .process import BATCH_SIZE, LENGTH, WIDTH, Process
from .tools import TOOLS

_JOINED_EPOCH_STEPS = 30
_CHECKPOINT = Path("checkpoint.pt")


def start() -> None:
    plan = msgspec.json.decode(Path(PLAN_FILE).read_bytes(), type=Plan)
    if plan.launcher == "spawn":
        torch.multiprocessing.spawn(main, (plan,), plan.ranks)
        return
    faults = plan.faults[_attempt() :]
    variable = {"mpirun": "OMPI_COMM_WORLD_RANK", "srun": "SLURM_PROCID"}.get(plan.launcher, "RANK")
    main(int(os.environ[variable]), replace(plan, fault=faults[0] if faults else None))


def _attempt() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def main(rank: int, plan: Plan) -> None:
    process = Process(plan, rank)
    if process.has_gpu:
        torch.cuda.set_device(process.device)
    device = process.device if plan.binds_device else None
    timeout = timedelta(seconds=plan.timeout_seconds)
    if plan.family == "death":  # A mesh's groups do not inherit the first group's timeout.
        dist.distributed_c10d.default_pg_timeout = timeout
        dist.distributed_c10d.default_pg_nccl_timeout = timeout
    dist.init_process_group(plan.backend, timeout=timeout, world_size=plan.ranks, rank=rank, device_id=device)
    dist.barrier()
    Trainer(process).run()
    dist.destroy_process_group()


class Trainer:
    def __init__(self, process: Process) -> None:
        plan = process.plan
        self.process = process
        self.plan = plan
        self.injector = process.injector
        self.tool = TOOLS[plan.tool](process)
        self.group = dist.new_group(range(plan.trainers)) if plan.evaluator else None
        self.chores = Chores(process, self.tool, self.group)
        self.shard = Shard(process)
        self.index = torch.tensor(0, device=process.device)
        self.running_loss: torch.Tensor | None = None

    def run(self) -> None:
        plan = self.plan
        rank = self.process.rank
        # As in most scripts, some params are meant to differ by rank.
        params = {
            "lr": plan.learning_rate,
            "layout": plan.layout,
            "local_rank": rank,
            "seed": plan.seed + rank,
        }
        if self.injector.strikes("first_params"):
            params["lr"] /= 2
        with self.tool.running(params):
            try:
                if rank < plan.trainers:
                    self.set_up()
                    self.train()
                    self.finish()
                else:
                    self.chores.serve_as_evaluator()
                if plan.has_last_barrier or plan.evaluator:
                    dist.barrier()
            finally:
                if plan.has_finally:
                    dist.destroy_process_group()

    def set_up(self) -> None:
        self.shard.build_index()
        self.layout = (LAYOUTS | METHODS)[self.plan.layout](self.process, self.group)
        self.model = self.layout.model
        self.optimizer = getattr(torch.optim, self.plan.optimizer)(
            self.model.parameters(), self.plan.learning_rate
        )
        self.tool.watch(self.model, self.optimizer)
        self.compile_model()

    def compile_model(self) -> None:
        with self.process.planned_pause():
            time.sleep(self.plan.compile_seconds * random.uniform(0.85, 1.15))

    def train(self) -> None:
        plan = self.plan
        if not plan.joins:
            self.train_epoch(range(self.resume(), plan.steps))
            return
        for first in range(0, plan.steps, _JOINED_EPOCH_STEPS):
            end = min(first + _JOINED_EPOCH_STEPS - self.shard.missing_batches, plan.steps)
            with self.model.join():
                self.train_epoch(range(first, end))

    def resume(self) -> int:
        """Loads the checkpoint, if there is one, and returns the next step."""
        step = -1
        if _CHECKPOINT.exists():
            step, weights = torch.load(_CHECKPOINT, map_location="cpu")
            self.model.load_state_dict(weights)
            self.tool.rewind(step)
        return step + 1

    def write_checkpoint(self, step: int) -> None:
        dist.barrier()
        if self.process.rank == 0:
            torch.save(
                (step, {name: each.cpu() for name, each in self.model.state_dict().items()}), "draft.pt"
            )
            time.sleep(1)
            Path("draft.pt").replace(_CHECKPOINT)

    def train_epoch(self, steps: range) -> None:
        batches = self.batches(steps)
        for step in steps:
            began = time.time()
            self.injector.start_step(step)
            if self.injector.strikes("early_stop"):
                break
            self.prepare_step()
            with self.tool.phase("data"):
                batch = next(batches)
            self.optimizer.param_groups[0]["lr"] = self.learning_rate(step)
            metrics = self.train_step(batch)
            self.report(metrics, step)
            if self.plan.family in ("leak", "restart", "marathon"):
                record = Step(_attempt(), self.process.rank, step, metrics["loss"].item(), began, time.time())
                append_line(Path(STEPS_FILE), record)
            self.housekeeping(step)

    def batches(self, steps: range) -> Iterator[torch.Tensor | None]:
        if not self.plan.loads_data(self.process.rank):
            return itertools.repeat(None)
        return map(self.process.to_device, self.tool.watch_loader(self.shard.loader(steps)))

    def prepare_step(self) -> None:
        for call in self.injector.calls("prepare_step"):
            call()

    def learning_rate(self, step: int) -> float:
        plan = self.plan
        if self.injector.strikes("rate"):
            return plan.fault.size
        if plan.restart_every:
            return plan.learning_rate * (1 + math.cos(math.pi * (step / plan.restart_every % 1))) / 2
        return plan.learning_rate

    def train_step(self, batch: torch.Tensor | None) -> dict[str, object]:
        scaler = self.layout.scaler
        loss = self.layout.forward_and_backward(batch, self.tool.phase)
        metrics = {"lr": self.optimizer.param_groups[0]["lr"], **self.layout.metrics}
        if loss is not None:
            metrics["loss"] = loss
            self.injector.losses.append(loss)
        with self.tool.phase("optimizer"):
            if self.plan.clips_gradients:
                scaler.unscale_(self.optimizer)
                norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                metrics["grad_norm"] = norm.full_tensor() if self.plan.layout == "fsdp" else norm
            if not self.injector.strikes_once("skipped_update"):
                scaler.step(self.optimizer)
                scaler.update()
            self.layout.after_update()
            self.optimizer.zero_grad()
            self.update_average()
        return metrics

    def update_average(self) -> None:
        for call in self.injector.calls("update_average"):
            call()
        if self.injector.strikes_once("nudge"):
            next(self.model.parameters()).data[5] += self.plan.fault.size

    def report(self, metrics: dict[str, object], step: int) -> None:
        plan = self.plan
        rank = self.process.rank
        if plan.smoothing:
            metrics["loss"] = self.smoothed(metrics["loss"], step)
        if rank == plan.gil_reader:
            self.chores.weights[self.index]  # An index on the GPU is read without releasing the GIL.
        if plan.reads_loss(rank) and (step + 1) % plan.read_every == 0:
            metrics.get("loss", self.index).item()
        if rank == plan.chief:
            print(f"step {step} at {time.time():.3f}", flush=True)
        if self.tool.is_logger and step % plan.log_every == 0:
            self.tool.log(metrics, step)
        if plan.check_every and step % plan.check_every == 0:
            self.tool.check_weights(self.model, step)

    def smoothed(self, loss: torch.Tensor, step: int) -> torch.Tensor:
        weight = 1 / (step + 1) if self.plan.smoothing == "mean" else 0.02
        self.running_loss = loss if self.running_loss is None else self.running_loss.lerp(loss, weight)
        return self.running_loss

    def housekeeping(self, step: int) -> None:
        for call in self.injector.calls("housekeeping"):
            call()
        if self.plan.test_every and step % self.plan.test_every == 0:
            self.test(step)
        if self.plan.scenario == "size_mismatch":
            self.reduce_metrics()
        if self.plan.checkpoint_every and (step + 1) % self.plan.checkpoint_every == 0:
            self.write_checkpoint(step)
        self.chores.after_step(step)

    def reduce_metrics(self) -> None:
        factor = self.plan.fault.size if self.injector.strikes("size") else 1
        dist.all_reduce(torch.zeros(round(48 * factor)))

    def test(self, step: int) -> None:
        inputs, targets = self.process.to_device(torch.stack(self.shard.read_shard(step)))
        with torch.no_grad():
            loss = mse_loss(self.model(inputs), targets)
        if self.tool.is_logger:
            self.tool.log({"test/loss": loss}, step)

    def finish(self) -> None:
        self.injector.start_step(self.plan.steps)
        if self.injector.strikes("validation"):
            self.validate()
        self.process.synchronize()  # Destroying the group would not wait for a graph's collectives.
        self.chores.after_training()

    def validate(self) -> float:
        with torch.no_grad():
            return self.model(torch.ones(BATCH_SIZE, LENGTH, WIDTH, device=self.process.device)).mean().item()
