from ranktrack import list_runs


def the_run(folder="runs"):
    (run,) = list_runs(folder)
    return run
