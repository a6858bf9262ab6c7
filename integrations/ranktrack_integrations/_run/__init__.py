"""`ranktrack run`: tracks a script that was not written for ranktrack. Importing this patches nothing.

The way of a launched script:

1. The start. `launcher.prepare` puts the hooks in place, and `program` runs the script as `__main__`.
2. The first lines. `early` keeps the output until the script has loaded NumPy. `tracking` then makes the
   process's deferred tracker, whose run is still pending.
3. `import wandb`, or the import of a `SummaryWriter`, makes `taps` install that library's tap.
4. `wandb.init` reaches `tracking.start_run`, which names the run, and `wandb.log` becomes calls of the
   tracker. The package `wandb` describes both. Meanwhile `training` follows torch's process groups and steps.
5. The end. `ending` collects what children and taps still hold, and finds the run that an error belongs to.
   The tracker's own exit hook then finishes the run, as in any other program.

Imports and calls run down this list:

    launcher                    installs every hook, also in the children of `multiprocessing`
    ending, training, children  the hooks for the script's end, for torch, and for starting children
    taps                        loads and calls the taps: `wandb/`, and `tensorboard` with `writer_log`
    tracking                    owns the process's tracker
    early, trials, parent       the time before the tracker; the rule for errors; a child's calls upward
    program, patching           running the script; wrapping functions, and reporting what is not carried over

There are two exceptions, both because the caller is another thread: `early` asks for the tracker when the
first lines are over, and a tracker that is ending asks the W&B tap for the row that it holds back.
"""
