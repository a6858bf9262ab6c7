"""Turns what the ranks logged into journal entries, and keeps the run's summary up to date."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace
from typing_extensions import assert_never

from ranktrack._journal.replay import Replay
from ranktrack._journal.summary import HEARTBEAT
from ranktrack._journal.writer import JournalWriter
from ranktrack._model.blocks import Block
from ranktrack._model.endings import Verdict
from ranktrack._model.entries import (
    ArtifactEntry,
    Cause,
    ConsoleEntry,
    EndEntry,
    FileEntry,
    FindingEntry,
    ImageEntry,
    Logged,
    ParamsEntry,
    ProvenanceEntry,
    StartEntry,
    Summary,
    TextEntry,
)
from ranktrack._model.params import LONG_PARAMS_ARTIFACT, is_long
from ranktrack._model.secrets import Masker
from ranktrack._model.text import printable


class Recorder:
    """Owns one attempt's verdict, summary and automatic steps. The coordinator's thread calls it."""

    def __init__(self, writer: JournalWriter, run: Summary, masker: Masker, *, keeps_staged: bool) -> None:
        self.verdict = Verdict()
        self._writer, self._run, self._masker, self._keeps_staged = writer, run, masker, keeps_staged
        self._last_step, self._world_size = run.last_step, run.world_size
        self._blocks: list[Block] = []
        """They wait for `commit`, which writes many in one line."""
        self._next_system_step = 0
        self._next_image_steps: dict[str, int] = {}
        self._long_params: dict[str, Any] = {}
        self._summary_due = time.monotonic() + HEARTBEAT
        writer.add(StartEntry(**asdict(run), time=time.time()))

    @property
    def has_points(self) -> bool:
        """Whether any wait for `commit`."""
        return bool(self._blocks)

    def resume(self, history: Replay) -> dict[str, int]:
        """Goes on from earlier attempts. Returns each key's next step."""
        next_steps = {key: step + 1 for key, (step, _) in history.metrics.last().items()}
        system_steps = (step for key, step in next_steps.items() if key.startswith("system/"))
        self._next_system_step = next_steps.get("system/nodes") or max(system_steps, default=0)
        self._next_image_steps = {
            key: (images[-1].step or 0) + 1 for key, images in history.contents.images.items()
        }
        self._long_params = {name: value for name, value in history.contents.params.items() if is_long(value)}
        self._writer.take_over(history.contents.artifacts)
        return next_steps

    def add(self, entry: Logged) -> None:
        match entry:
            case ConsoleEntry():
                self._writer.add(replace(entry, text=printable(self._masker.text(entry.text))))
            case Cause():
                entry = replace(entry, text=printable(self._masker.text(entry.text)))
                self.verdict.add(entry)
                self._writer.add(entry)
                self._summary_due = -math.inf
            case FindingEntry():
                self._writer.add(replace(entry, text=printable(self._masker.text(entry.text))))
                if entry.what == "stall":
                    self._run = replace(self._run, stalled_since=None if entry.resolved else entry.began)
                    self._summary_due = -math.inf
            case ParamsEntry():
                self._writer.add(entry)
                self._keep_long_params(entry)
            case ImageEntry():
                step = self._next_image_steps.get(entry.key, 0) if entry.step is None else entry.step
                self._next_image_steps[entry.key] = step + 1
                self._add_file(replace(entry, step=step))
            case ArtifactEntry():
                self._add_file(entry)
            case ProvenanceEntry() | TextEntry():
                self._writer.add(entry)
            case _:
                assert_never(entry)

    def add_points(self, block: Block) -> None:
        if not block.values.size:
            return
        self._blocks.append(block)
        step = int(block.steps[-1])
        is_timing = all(key.startswith("time/") for key in block.keys)  # phases count their own steps
        if not is_timing and (self._last_step is None or step > self._last_step):
            self._last_step = step

    def add_system(self, values: Mapping[str, float]) -> None:
        keys, row = tuple(f"system/{name}" for name in values), np.array([list(values.values())], float)
        steps, times = np.array([self._next_system_step], float), np.array([time.time()])
        self._blocks.append(Block(0, 0, 0, keys, steps, times, row, whole=True))
        self._next_system_step += 1

    def set_world_size(self, size: int) -> None:
        if size != self._world_size:
            self._world_size, self._summary_due = size, -math.inf

    def commit(self) -> None:
        if self._blocks:
            self._write_points()
        if time.monotonic() >= self._summary_due:
            self._summary_due = time.monotonic() + HEARTBEAT
            outcome = self.verdict.if_writer_died(time.time()).status
            self._writer.save_summary(replace(self._summary(), outcome=outcome))

    def end(self) -> None:
        status = self.verdict.status
        try:
            self._write_points()
        finally:
            self._writer.end(
                EndEntry(status, time.time()), replace(self._summary(), ended=True, outcome=status)
            )

    def _summary(self) -> Summary:
        return replace(self._run, last_step=self._last_step, world_size=self._world_size)

    def _write_points(self) -> None:
        blocks, self._blocks = self._blocks, []
        self._writer.add_points(blocks)

    def _add_file(self, entry: FileEntry) -> None:
        if entry.path.startswith("/"):
            self._writer.add_staged(entry, keep=self._keeps_staged)
        else:
            self._writer.add_file(entry)

    def _keep_long_params(self, entry: ParamsEntry) -> None:
        """Backends get long values cut short, and whole in an artifact."""
        long = {name: value for name, value in entry.values.items() if is_long(value)}
        if not long.items() <= self._long_params.items():
            self._long_params.update(long)
            text = json.dumps(self._long_params, indent=1, ensure_ascii=False)
            artifact = ArtifactEntry(LONG_PARAMS_ARTIFACT, LONG_PARAMS_ARTIFACT, entry.time)
            self._writer.add_file(artifact, lambda to: to.write_text(text, "utf-8"))
