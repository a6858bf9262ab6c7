"""Finds out which rank hangs, lags or diverges, and where.

    every rank                     rank 0
    evidence/  --- messages --->   diagnoser.py --> rules/ --> findings.py --> the journal and the terminal
               <--- requests ---

- `evidence/` runs on every rank. It samples the training thread and sends a heartbeat each second.
- `diagnoser.py` runs on the coordinator's thread. It keeps each rank's state, and runs the rules.
- `rules/` turns evidence into findings, with no I/O and no clock. Its docstring says how to add a rule.
- `findings.py` gives findings their ids, decides which are printed, and ranks them for `ranktrack why`.
- `aborts.py` decides when a finding ends the job, under `abort_on`.
- `timeline.py` draws the picture of ranks against time that is stored with the first finding.

The messages are in `_model/evidence.py`. The user's own calls that give evidence, `phase` and `check_same`,
need the buffer and the GPU, and so are in `_worker/phases.py` and `_worker/consistency.py`. So
are the hooks in the training loop, in `_worker/training/`.
"""
