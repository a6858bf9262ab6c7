"""Does the work between steps, which makes healthy ranks wait for each other."""

from __future__ import annotations

import random
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.incidents.injector import COLLECT_EVERY, holding_the_gil
from benchmarks.incidents.plans import Pause

from .process import WIDTH, Process
from .tools import Tool

_CHECKPOINTS = Path("checkpoints")
_LAST_CHECKPOINT = _CHECKPOINTS / "last"
_BATCH_SECONDS = 0.25
"""An evaluation or a generation waits for its device this often."""


class Chores:
    """Is one rank's share of that work. `group` has the ranks that train, or is None if all do."""

    def __init__(self, process: Process, tool: Tool, group: dist.ProcessGroup | None) -> None:
        self.process = process
        self.plan = process.plan
        self.tool = tool
        self.group = group
        self.weights = torch.zeros(WIDTH, device=process.device)
        self.shared_random = random.Random(self.plan.seed)
        self.longest_rank = -1
        _CHECKPOINTS.mkdir(exist_ok=True)

    def after_step(self, step: int) -> None:
        plan = self.plan
        if plan.pause and (step + 1) % plan.pause.every == 0:
            self.pause_on_rank_0(step)
        if plan.generate_every and (step + 1) % plan.generate_every == 0:
            self.roll_out()
        if plan.evaluate_every and (step + 1) % plan.evaluate_every == 0:
            self.hand_to_evaluator(step)
        own_turn = self.process.rank * COLLECT_EVERY // plan.trainers
        if plan.collection_seconds and step % COLLECT_EVERY == own_turn:
            holding_the_gil("gc", plan.collection_seconds)()

    def after_training(self) -> None:
        if self.process.rank == 0:
            self.save_checkpoint(self.plan.last_checkpoint_seconds)
            _LAST_CHECKPOINT.touch()

    def pause_on_rank_0(self, step: int) -> None:
        pause = self.plan.pause
        if self.process.rank == 0 and pause.is_busy:
            self.work_alone(pause)
        elif self.process.rank == 0 and pause.work == "evaluate":
            self.evaluate(pause.seconds, step)
        elif self.process.rank == 0:
            self.save_checkpoint(pause.seconds)
        if pause.has_barrier:
            dist.barrier(self.group)

    def work_alone(self, pause: Pause) -> None:
        model = torch.nn.Linear(WIDTH, 1).to(self.process.device)
        with self.process.planned_pause(), torch.no_grad():
            for shard in range(round(pause.seconds / _BATCH_SECONDS)):
                self.run_batches(_BATCH_SECONDS)
                if pause.work == "evaluate":
                    model(self.weights).item()
                else:
                    torch.save(torch.ones(1 << 16), _CHECKPOINTS / f"shard{shard % 8}")

    def evaluate(self, seconds: float, step: int) -> None:
        with self.process.planned_pause():
            self.run_batches(seconds)
        if self.tool.is_logger:
            self.tool.log({"val/loss": random.uniform(0.3, 0.4)}, step)

    def save_checkpoint(self, seconds: float) -> None:
        with self.process.planned_pause():
            time.sleep(seconds)

    def run_batches(self, seconds: float) -> None:
        for _ in range(round(seconds / _BATCH_SECONDS)):
            self.process.compute(_BATCH_SECONDS)
            self.process.synchronize()

    # Reinforcement learning

    def roll_out(self) -> None:
        """Generates completions and shares their rewards. Each time, another rank has the longest."""
        others = [rank for rank in range(self.plan.trainers) if rank != self.longest_rank]
        self.longest_rank = self.shared_random.choice(others)
        share = 1.0 if self.process.rank == self.longest_rank else random.uniform(0.15, 0.6)
        self.generate(share * self.plan.longest_completion_seconds)
        rewards = torch.empty(self.plan.trainers * WIDTH, device=self.process.device)
        dist.all_gather_into_tensor(rewards, self.weights, group=self.group)

    def generate(self, seconds: float) -> None:
        with self.process.planned_pause():
            self.run_batches(seconds)

    # A rank that only evaluates

    def hand_to_evaluator(self, step: int) -> None:
        if self.plan.evaluator == "waited_for":
            dist.broadcast(self.weights, 0)
        elif self.process.rank == 0:
            (_CHECKPOINTS / str(step)).touch()

    def serve_as_evaluator(self) -> None:
        """An idle evaluator returns at once, and waits in the job's last barrier."""
        if self.plan.evaluator == "polling":
            self.evaluate_checkpoints()
        elif self.plan.evaluator == "waited_for":
            self.evaluate_broadcast_weights()

    def evaluate_checkpoints(self) -> None:
        step = self.plan.evaluate_every - 1
        while not _LAST_CHECKPOINT.exists():
            if (_CHECKPOINTS / str(step)).exists():
                # This is no planned pause, since nobody waits for it.
                self.run_batches(random.uniform(0.3, 0.7) * self.plan.evaluate_every * self.plan.step_seconds)
                if self.tool.is_logger:
                    self.tool.log({"val/loss": random.uniform(0.3, 0.4)}, step)
                step += self.plan.evaluate_every
            else:
                time.sleep(1)

    def evaluate_broadcast_weights(self) -> None:
        """Only the second evaluation takes longer than the training between two of them."""
        plan = self.plan
        interval = plan.evaluate_every * plan.step_seconds
        for turn, step in enumerate(range(plan.evaluate_every - 1, plan.steps, plan.evaluate_every)):
            dist.broadcast(self.weights, 0)
            self.process.synchronize()
            self.evaluate(interval + plan.evaluator_delay_seconds if turn == 1 else interval / 2, step)
