"""Plays a job's optimizer steps to a real diagnoser, which stores them in a folder."""

import time

import numpy as np

from ranktrack._diagnosis.diagnoser import Diagnoser, RunStatus
from ranktrack._diagnosis.rules.base import FindingUpdate
from ranktrack._diagnosis.rules.values import ValueWatch
from ranktrack._runtime.warnings import Warnings
from tests.diagnosis.rules.training.steps import message
from tests.support.jobs import until


class Training:
    def __init__(self, folder, world_size):
        self.folder = folder
        self.diagnoser = Diagnoser(ValueWatch([], [], str), Warnings())
        self.now = time.monotonic()
        self._hosts = {rank: f"node{rank // 8}" for rank in range(world_size)}
        self._steps = 0

    def add(self, rank, evidence):
        self.diagnoser.add(rank, evidence, self.now)

    def train(self, loss, seconds=0.1, **fields):
        """Makes further steps, and has them checked. The losses and seconds are indexed by step and rank."""
        loss, seconds = np.broadcast_arrays(loss, seconds)
        steps = self._steps + 1 + np.arange(len(loss))
        self._steps += len(loss)
        for rank in self._hosts:
            self.add(rank, message(steps, loss=loss[:, rank], seconds=seconds[:, rank], **fields))
        self.check()

    def report(self, finding):
        self.diagnoser._enter(FindingUpdate(finding, finding.kind, finding.kind, alerts=False, began=0))

    def check(self, after=6, final=False):
        self.now += after
        heard = dict.fromkeys(self._hosts, self.now)
        run = RunStatus(len(self._hosts), self.folder, self._hosts, heard, set(), has_failed=False)
        self.diagnoser.tick(run.world_size, run.folder, self.now)
        self.diagnoser.check(run, self.now, final=final)

    def end(self):
        """Makes the last check, and waits for its files however busy the machine is."""
        self.check(final=True)
        until(lambda: self.diagnoser._files._loop.has_ended)
