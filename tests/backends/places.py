"""A place that a backend delivers to, and records to send there."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil
import pytest

from ranktrack._model.records import Console, Point, RunInfo
from ranktrack.backends.comet import CometBackend
from ranktrack.backends.mlflow import MlflowBackend
from ranktrack.backends.tensorboard import TensorBoardBackend
from ranktrack.backends.wandb import WandbBackend

BACKENDS = {
    "comet": CometBackend,
    "mlflow": MlflowBackend,
    "tensorboard": TensorBoardBackend,
    "wandb": WandbBackend,
}
ONLINE = ["comet-online", "mlflow-online", "wandb-online"]
LOCAL = ["comet-offline", "mlflow-sqlite", "tensorboard", "wandb-offline"]
NOW = float(int(time.time()))


def at(*places):
    return pytest.mark.parametrize("place", places, indirect=True)


def points(key, steps):
    return [Point(key=key, step=step, value=float(step), time=NOW + step / 1000) for step in steps]


def line(text, offset=0):
    return Console(text=text, stream="stdout", offset=offset, time=NOW)


def wandb_helpers():
    children = psutil.Process().children()
    return [child for child in children if child.name() == "wandb-core" and child.status() != "zombie"]


@dataclass
class Place:
    name: str
    read: Callable
    folder: object
    server: object = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    warnings: list = field(default_factory=list)

    def make(self):
        return BACKENDS[self.name]()

    def info(self, **fields):
        usual = {"id": self.id, "name": None, "project": "project", "tags": (), "time": NOW, "options": {}}
        return RunInfo(**usual | fields, dir=self.folder, warn=self.warnings.append)

    def open(self, **fields):
        backend = self.make()
        backend.open(self.info(**fields))
        return backend

    def deliver(self, *batches, status="finished", **fields):
        backend = self.open(**fields)
        for batch in batches:
            backend.write(batch)
        backend.close(status)
        return backend

    @property
    def run(self):
        (run,) = self.read()
        return run
