"""Explains the deaths that Python does not see: a crash in C code, a kill for lack of memory, or SIGKILL.

Each process that diagnoses has one *sentinel*, a small detached process that outlives it by a moment.

- `link.py` is the rank's side. It starts the sentinel, and keeps its orders up to date.
- `process.py` is the sentinel. It waits for the rank to die or, with `abort_on`, to freeze.
- `report.py` makes a cause of what the sentinel saw, and gets it to the run folder and to rank 0.

The rank never waits for its sentinel, and goes on unharmed without it.
"""
