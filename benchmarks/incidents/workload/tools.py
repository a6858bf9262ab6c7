"""Calls the tool that the script was written for. Only one of them is ranktrack."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.incidents.outcome import OTHER_TOOLS_FILE, Version, append_line

from .process import Process


class Tool:
    """Does nothing. Each tool overrides what it offers."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.plan = process.plan
        self.is_logger = self.plan.logs(process.rank)

    @contextlib.contextmanager
    def running(self, params: dict[str, object]) -> Iterator[None]:
        yield

    def watch(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        pass

    def watch_loader(self, loader: Iterable[torch.Tensor]) -> Iterable[torch.Tensor]:
        return loader

    def phase(self, name: str) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def log(self, metrics: dict[str, Any], step: int) -> None:
        pass

    def check_weights(self, model: nn.Module, step: int) -> None:
        pass

    def rewind(self, step: int) -> None:
        pass


class Tracker(Tool):
    @contextlib.contextmanager
    def running(self, params: dict[str, object]) -> Iterator[None]:
        from ranktrack import make_tracker

        with make_tracker(self.plan.destination, params=params) as self.tracker:
            corpus = "corpus-v1" if self.process.injector.strikes("later_params") else "corpus-v2"
            self.tracker.log_params({"data": {"path": corpus, "shuffle": True}})
            yield

    def phase(self, name: str) -> contextlib.AbstractContextManager[object]:
        return self.tracker.phase(name) if self.plan.has_phases else contextlib.nullcontext()

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self.tracker.log_metrics(metrics, step)

    def check_weights(self, model: nn.Module, step: int) -> None:
        self.tracker.check_same("weights", model, step)

    def rewind(self, step: int) -> None:
        self.tracker.rewind(step)


class TensorBoard(Tool):
    @contextlib.contextmanager
    def running(self, params: dict[str, object]) -> Iterator[None]:
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter("events") if self.is_logger else contextlib.nullcontext() as self.writer:
            yield

    def log(self, metrics: dict[str, Any], step: int) -> None:
        for key, value in metrics.items():
            self.writer.add_scalar(key, float(value), step)


class Wandb(Tool):
    @contextlib.contextmanager
    def running(self, params: dict[str, object]) -> Iterator[None]:
        import wandb

        if self.is_logger:
            self.run = wandb.init(project="incidents", config=params)
        yield
        if self.is_logger:
            self.run.finish()

    def log(self, metrics: dict[str, Any], step: int) -> None:
        numbers = {key: value.item() if torch.is_tensor(value) else value for key, value in metrics.items()}
        self.run.log(numbers, step=step)


class LmResiliency(Tool):
    """Runs lm-resiliency's detection in place of ranktrack, and stores its reports as findings."""

    def watch(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        from lm_resiliency import ReplayHarnessConfig, enable_resiliency
        from lm_resiliency.detection.reports import dispatch_replay_faults

        replay = ReplayHarnessConfig(
            # Its defaults are 30 s and 5 s. These give it ranktrack's patience, and show it our slow loaders.
            hang_stall_threshold_s=10.0,
            dataloader_latency_threshold_s=0.05,
            # The model has neither of these layers.
            embedding_check_interval=0,
            output_check_interval=0,
            hang_state_dir="lm-resiliency",
        )
        groups = {}
        if not self.process.has_gpu:
            # Its replays call CUDA, and it would make an NCCL group. It still watches for hangs and loaders.
            replay = dataclasses.replace(replay, hidden_check_interval=0, optimizer_check_interval=0)
            groups = {"group": dist.new_group(), "nccl_group": dist.new_group()}
        self.handle = enable_resiliency(
            model,
            optimizer,
            enable_checkpoint=False,
            replay=replay,
            device=self.process.device,
            fault_callback=lambda result: dispatch_replay_faults(result, self.store),
            oob_fault_callback=self.store,
            **groups,
        )

    def watch_loader(self, loader: Iterable[torch.Tensor]) -> Iterable[torch.Tensor]:
        return self.handle.instrument_dataloader(loader)

    def store(self, report: dict[str, Any]) -> None:
        """Stores a report as the kind of finding that it stands for. One about a whole group names nobody."""
        kinds = {"hang": "stall", "sdc": "mismatch"}
        if self.plan.fault and self.plan.fault.kind in ("stall", "straggler"):
            kinds["data_stall"] = self.plan.fault.kind  # It has one word for a slow loader and a hung one.
        kind = kinds.get(report["kind"], report["kind"])
        ranks = () if report["scope"] == "peer_group" else tuple(report["failed_ranks"])
        now = time.time()
        version = Version(id=kind, what=kind, ranks=ranks, text=str(report), alerts=True, found=now, time=now)
        append_line(Path(OTHER_TOOLS_FILE), version)


TOOLS = {"make_tracker": Tracker, "tensorboard": TensorBoard, "wandb": Wandb, "lm-resiliency": LmResiliency}
