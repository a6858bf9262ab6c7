"""The rules about what the ranks see inside the training loop, which `_model/training.py` describes.

- `tables.py` lines up the ranks' optimizer steps, so that each step has every rank's values side by side.
- `rule.py` hands those tables to the checks in `nonfinite.py`, `counts.py` and `spikes.py`.
- `recent.py` lets a check look back at the latest tables.
- `curves.py` is no check. It turns the tables into the ranks' stored curves.
"""
