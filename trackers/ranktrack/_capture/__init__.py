"""Observes the process without being called: what it prints, how it ends, and what it runs on.

- `console.py` collects the output. `streams.py` intercepts it, with the helper process in `tee.py`.
- `detached.py` starts such a process.
- `signals.py` and `exits.py` notice that the process is ending, and why. `leaving.py` dates its error.
- `hardware.py` samples the node and the rank's use of it, by `usage.py`, `cgroups.py`, `disks.py`, `gpus.py`.
- `provenance.py`, `git.py` and `environment.py` read the program's origin, and its secrets.
- `stacks.py` and `liveness.py` say where a thread is, and whether a process still lives.
- `child_stacks.py` says where a child process is, by reading its memory.

Several of them patch the interpreter, and the program must behave as it would without them.
"""
