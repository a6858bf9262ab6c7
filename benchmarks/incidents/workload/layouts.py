"""Divides a step's work among the ranks, in each of the ways that a plan can name."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from tests.support import gpu

from .model import Model
from .process import BATCH_SIZE, LENGTH, WIDTH, Process

Phase = Callable[[str], AbstractContextManager[object]]


class Layout:
    """Owns the model and its groups. `group` has the ranks that train, or is None if all do."""

    def __init__(self, process: Process, group: dist.ProcessGroup | None) -> None:
        self.process = process
        self.plan = process.plan
        self.group = group
        self.model: nn.Module = Model(process)
        # The scale starts too high, as it does by default, and tries to grow far more often.
        self.scaler = torch.GradScaler(
            process.device.type, init_scale=2.0**26, growth_interval=30, enabled=self.plan.has_scaler
        )
        self.metrics: dict[str, torch.Tensor] = {}
        """This has what the latest step is to log beside its loss."""
        self.distribute()

    def distribute(self) -> None:
        """Makes the groups, and wraps the model."""

    def forward_and_backward(self, batch: torch.Tensor | None, phase: Phase) -> torch.Tensor | None:
        """Leaves the reduced gradients in the model. Returns this rank's own loss, if it has one."""
        total = 0
        for index, (inputs, targets) in enumerate(batch.chunk(self.plan.accumulation, dim=1)):
            with nullcontext() if self.reduces(index) else self.model.no_sync():
                with phase("forward"):
                    loss = mse_loss(self.model(inputs), targets) / self.plan.accumulation
                with phase("backward"):
                    if not self.process.injector.strikes_once("skipped_backward"):
                        self.scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def reduces(self, microbatch: int) -> bool:
        return True

    def after_update(self) -> None:
        """Is called after each optimizer step."""

    def average_gradients(self, group: dist.ProcessGroup | None) -> None:
        ranks = dist.get_world_size(group)
        if ranks > 1:
            for parameter in self.model.parameters():
                dist.all_reduce(parameter.grad, group=group)
                parameter.grad /= ranks


class Ddp(Layout):
    def distribute(self) -> None:
        self.model = DistributedDataParallel(self.model, process_group=self.group)

    def reduces(self, microbatch: int) -> bool:
        return microbatch == self.plan.accumulation - 1


class Fsdp(Layout):
    def distribute(self) -> None:
        mesh = init_device_mesh(self.process.device.type, (self.plan.ranks,))
        fully_shard(self.model.layers[-1], mesh=mesh, reshard_after_forward=False)
        fully_shard(self.model, mesh=mesh)


class Pipeline(Layout):
    """Uses torch's own schedules, whose sends and receives are batched."""

    def distribute(self) -> None:
        process = self.process
        shape = (self.plan.stages, self.plan.stage_ranks)
        self.mesh = init_device_mesh(process.device.type, shape, mesh_dim_names=("pipeline", "data"))
        group = self.mesh.get_group("pipeline")
        stage = PipelineStage(self.model, process.stage, self.plan.stages, process.device, group=group)
        # 1F1B needs a microbatch for each stage.
        schedule = Schedule1F1B if self.plan.stages <= self.plan.microbatches else ScheduleGPipe
        self.schedule = schedule(stage, self.plan.microbatches, loss_fn=mse_loss)

    def forward_and_backward(self, batch: torch.Tensor | None, phase: Phase) -> torch.Tensor | None:
        losses: list[torch.Tensor] = []
        with phase("pipeline"):
            if self.process.stage == 0:
                self.schedule.step(batch[0])
            elif self.process.is_last_stage:
                self.schedule.step(target=batch[1], losses=losses)
            else:
                self.schedule.step()
            self.average_gradients(self.mesh.get_group("data"))
        return torch.stack(losses).mean().detach() if losses else None


class Mesh(Layout):
    """Has pipeline, data, expert and tensor groups, and makes their calls by hand, as Megatron does."""

    def distribute(self) -> None:
        plan = self.plan
        device = self.process.device
        replicas = plan.stage_ranks // plan.tensor_ranks
        shape = (plan.stages, replicas, plan.tensor_ranks)
        self.mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pipeline", "data", "tensor"))
        self.experts = None
        if plan.expert_ranks > 1:
            # Neighbouring replicas share their experts.
            ranks = torch.arange(plan.ranks).view(shape).transpose(1, 2).reshape(-1, plan.expert_ranks)
            self.experts, _ = dist.new_subgroups_by_enumeration(ranks.tolist())
        self.tokens = torch.zeros(2, plan.expert_ranks, WIDTH, device=device)

    def forward_and_backward(self, batch: torch.Tensor | None, phase: Phase) -> torch.Tensor | None:
        with phase("forward"):
            passes = [self.forward_pass(batch, index) for index in range(self.plan.microbatches)]
        with phase("backward"):
            for inputs, outputs in passes:
                self.backward_pass(inputs, outputs)
            self.average_gradients(self.mesh.get_group("data"))
        return sum(outputs.detach() for _, outputs in passes) if self.process.is_last_stage else None

    def forward_pass(self, batch: torch.Tensor | None, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a microbatch's inputs to this stage, and its outputs or its share of the loss."""
        count = self.plan.microbatches
        if self.process.stage == 0:
            inputs = batch[0].chunk(count)[index]
        else:
            inputs = self.receive_from(-1).requires_grad_()
        outputs = self.model(inputs)
        self.exchange_within_stage()
        if self.process.is_last_stage:
            return inputs, mse_loss(outputs, batch[1].chunk(count)[index]) / count
        self.send_to(+1, outputs.detach())
        return inputs, outputs

    def backward_pass(self, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        outputs.backward(None if self.process.is_last_stage else self.receive_from(+1))
        self.exchange_within_stage()
        if self.process.stage > 0:
            self.send_to(-1, inputs.grad)

    def exchange_within_stage(self) -> None:
        if self.plan.tensor_ranks > 1:
            dist.all_reduce(self.tokens[0], group=self.mesh.get_group("tensor"))
        if self.experts:
            dist.all_to_all_single(self.tokens[1], self.tokens[0], group=self.experts)

    def send_to(self, direction: int, tensor: torch.Tensor) -> None:
        peer = self.process.rank + direction * self.plan.stage_ranks
        dist.send(tensor, peer, group=self.mesh.get_group("pipeline"))

    def receive_from(self, direction: int) -> torch.Tensor:
        peer = self.process.rank + direction * self.plan.stage_ranks
        tensor = torch.empty(BATCH_SIZE // self.plan.microbatches, LENGTH, WIDTH, device=self.process.device)
        dist.recv(tensor, peer, group=self.mesh.get_group("pipeline"))
        return tensor


class Ring(Layout):
    """Passes keys round the ranks after each block, as ring attention does, in the gradients' own group."""

    def distribute(self) -> None:
        self.keys = torch.zeros(2, WIDTH, device=self.process.device)
        for block in self.model.layers:
            block.register_forward_hook(self.pass_keys_on)

    def pass_keys_on(self, *_: object) -> None:
        send = dist.P2POp(dist.isend, self.keys[0], (self.process.rank + 1) % self.plan.ranks)
        receive = dist.P2POp(dist.irecv, self.keys[1], (self.process.rank - 1) % self.plan.ranks)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()

    def forward_and_backward(self, batch: torch.Tensor | None, phase: Phase) -> torch.Tensor | None:
        loss = super().forward_and_backward(batch, phase)
        self.average_gradients(self.group)
        return loss


class Graph(Layout):
    """Replays a CUDA graph that holds the step's kernels and its collective."""

    def distribute(self) -> None:
        self.batch = torch.zeros(2, BATCH_SIZE, LENGTH, WIDTH, device=self.process.device)
        self.weights = [parameter.detach() for parameter in self.model.parameters()]
        self.graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.graph(self.graph):
            gpu.work(0.95 * self.plan.compute_seconds)
            errors = self.batch[0] * self.weights[0] * self.weights[1] - self.batch[1]
            self.loss = errors.square().mean()
            # Both weights stay equal, so they have the same gradient.
            self.gradient = (errors * self.batch[0]).mean((0, 1)) * self.weights[0] * (2 / WIDTH)
            dist.all_reduce(self.gradient)

    def forward_and_backward(self, batch: torch.Tensor | None, phase: Phase) -> torch.Tensor | None:
        with phase("replay"):
            self.process.compute(0.05 * self.plan.compute_seconds)
            self.batch.copy_(batch)
            self.graph.replay()
        for parameter in self.model.parameters():
            parameter.grad = self.gradient / self.plan.ranks
        return self.loss.clone()


LAYOUTS = {"ddp": Ddp, "fsdp": Fsdp, "pipeline": Pipeline, "mesh": Mesh, "ring": Ring, "graph": Graph}
