"""Every rank's part: from a call of the tracker to the messages for rank 0.

- `session.py` holds what a tracker has in every mode: `metrics/` with the hot path, `phases.py`,
  `consistency.py` and `all_reduce/`.
- `worker.py` is the background thread. It takes the metrics, the records in `record_queue.py` (whose inputs
  `records/` has copied) and what `collectors.py` has captured, such as the code (`code.py`).
- `training/` hooks backward passes and optimizer steps, as evidence for diagnosis.
- `connection.py` decides where they go, and `channel.py` keeps them in order on the way to one coordinator.
- `shutdown.py` ends it all, in one function. `aborting.py` ends the process too, under `abort_on`.
- `causes.py` works out why the rank ends, and `sentinel/` tells of a death that leaves no time for that.

They share `settings.py`, the checks of numbers and steps in `checks.py`, `device.py` for copying from a GPU,
and `compiling.py`, which keeps `torch.compile` out of the calls.
"""
