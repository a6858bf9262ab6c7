"""Defines a tiny model that really learns, and that takes as long as the plan says."""

from __future__ import annotations

from functools import partial

import torch
from torch import nn

from benchmarks.incidents.injector import LAYERS

from .process import LENGTH, WIDTH, Process

_FORWARD_SHARE = 0.35


class Block(nn.Module):
    def __init__(self, process: Process, index: int) -> None:
        super().__init__()
        self.process = process
        self.index = index
        self.weight = nn.Parameter(torch.full((WIDTH,), 0.4))
        self.seconds = process.plan.microbatch_seconds(process.rank) / LAYERS

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        seconds = self.seconds * inputs.shape[1] / LENGTH
        for call in self.process.injector.calls("forward"):
            call()
        self.process.compute(_FORWARD_SHARE * seconds)
        outputs = inputs * self.weight
        if self.process.plan.has_scaler:
            outputs = outputs.half().float()
        if self.process.injector.strikes_once(f"root_in_block_{self.index}"):
            outputs[0, 0, 0] += (outputs[0, 0, 0] * 0).sqrt()  # The root of zero has no finite slope.
        if outputs.requires_grad:
            outputs.register_hook(partial(self.scale_gradient, (1 - _FORWARD_SHARE) * seconds))
        return outputs

    def scale_gradient(self, seconds: float, gradient: torch.Tensor) -> None:
        """Is a backward hook, which also stands for the backward pass's kernels."""
        for call in self.process.injector.calls("scale_gradient"):
            call()
        self.process.compute(seconds)


class Model(nn.Module):
    def __init__(self, process: Process) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(Block(process, index) for index in range(LAYERS)))
        if process.plan.has_buffers:
            self.register_buffer("running_mean", torch.zeros(WIDTH))
        self.to(process.device)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.layers(inputs)
