"""Sees inside the training loop with no call by the script, and tells rank 0 of each optimizer step.

- `hooks.py` learns from torch and DeepSpeed of backward passes and optimizer steps.
- `watch.py` notes them for one tracker, on the training thread. `gradients.py` measures a gradient for it.
- `rows.py` makes `OptimizerSteps` of those notes, on the worker's thread.
- `replicas.py` compares the ranks' weights now and then.
"""
