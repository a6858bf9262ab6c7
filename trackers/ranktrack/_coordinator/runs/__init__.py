"""Run naming: which run a tracker's data goes into, and when that is decided.

**Which run** follows from the user's `RunConfig` and from the runs that are stored already. `choice.py` is
the rule: a run is continued if its id is given, or if a restarted job plainly repeats its trial. Otherwise
the run is new. The `Planner` in `plan.py` applies the rule, and gives a `RunPlan`: the id, the labels and the
backends.

**When** is usually at once, in `make_tracker`. In two cases the plan cannot be made yet:

- The tracker is deferred, and `start_run` will name the run later. `ranktrack run` works this way, since a
  script prints and logs before it calls `wandb.init`.
- The process has no group yet, and may turn out not to be rank 0.

The run is then *pending*. It is stored in a new folder like any other run, so that a kill loses nothing, but
it opens no backend, since a backend could not take a name back.

To *commit* a pending run is to make its plan and carry it out. `runs.py` decides when. That is as soon as one
of the following holds, provided that the process knows that it is rank 0 or alone:

- The tracker is not deferred, or rank 0 has called `start_run`.
- The training began a moment ago, and rank 0 has not named the run. The lowest rank that has called
  `start_run` names it, if any has. The training begins when a key reaches its second step or needs an
  automatic one, at a `flush`, or at the first result in a run that another rank has named.
- The run has been pending for a long time, or it ends.

`pending.py` carries it out. Usually the run stays where it is: its journal gets the labels, its folder may be
renamed, and its backends open. If the plan continues or forks another run, what was logged is copied into
that run, and the pending run is removed. It is also removed if the process turns out not to be rank 0.

A run that was committed without a name is committed once more if `start_run` comes after all. It takes the
labels in any case. It can change its id, or be copied, only while no backend has it. After that, another
id starts a second run, and the user is told.

A tracker that *attaches* goes the same way, but into a folder inside another run: see `attaching.py`.
"""
