"""The jobs that die, run out of something, or are ended and restarted, under real launchers and limits.

`draws` makes their plans, and `faults` has what the injector does to them. `launching` starts a job,
`watching` asks the `ranktrack` command about it, and `scoring` judges the answers.
"""
