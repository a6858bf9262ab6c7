"""Makes the ranks' evidence about optimizer steps, and plays it to the training rule."""

import numpy as np

from ranktrack._diagnosis.rules.base import JobState
from ranktrack._model import training


def message(steps, **fields):
    """Returns a rank's message for these steps. A field, such as `loss=`, is one value or one for each."""
    steps = np.asarray(steps)
    usual = {
        "step": steps,
        "time": 1000 + steps / 10,
        "seconds": 0.1,
        "logged_step": np.nan,
        "backwards": 1,
        "has_loss": 1,
        "loss": 1.0,
        "has_gradient": 1,
        "gradient": 1.0,
        "collectives": np.nan,
        "learning_rate": 0.1,
    }
    rows = np.zeros((len(steps), len(training.FIELDS)))
    for name, values in (usual | fields).items():
        rows[:, getattr(training, name.upper())] = values
    return training.OptimizerSteps(rows.tobytes())


def job_at(now, world_size, **facts):
    hosts = {rank: f"node{rank // 2}" for rank in range(world_size)}
    return JobState(world_size=world_size, hosts=hosts, now=now, wall_time=1000 + now, **facts)
