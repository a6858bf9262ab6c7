"""What a program calls: `make_tracker` and the tracker. They check arguments, and `_worker` does the work.

- `protocol.py` declares `Tracker`, and documents every member for users.
- `factory.py` makes a tracker, from the arguments and variables that `settings.py` has checked.
- `tracker.py` implements it, with `files.py` for the calls that store a file.
- `sources.py` is the way in for the launcher's taps, which intercept W&B and TensorBoard.
"""
