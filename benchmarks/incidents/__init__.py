"""The incident campaign: seeded jobs, with a fault or without, scored by what ranktrack says about them.

- `plans` describes a job. `ordinary`, `healthy`, `faulty` and `unanswerable` draw plans from seeds.
  So do `silent` and `benign`, for what goes on inside the training loop of an unedited script.
- `workload/` is the user's training code, and `injector` brings a plan's fault about inside it.
- `server` forks a process for each job, in which `watching` starts the `job` and records an `outcome`.
- `scoring` judges one outcome, and `report` makes the tables.
- `endings/` does the same for jobs that die, run out of something, or are restarted.
- `four` is a script of its own, for tools whose answers a person has to read.
"""
