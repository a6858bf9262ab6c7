"""The rules that turn evidence into findings. They do no I/O, and read no clock: they are told the time.

| File           | Finds                                                                 |
|----------------|-----------------------------------------------------------------------|
| stalls.py      | `stall`: a job that makes no progress. Its words are in stall_text.py |
| waits.py       | The ranks that a stalled job waits for                                |
| departures.py  | `stall`: a rank that left the job early. It is looked for at the end  |
| stragglers/    | `straggler`: a rank that makes the step longer                        |
| slowdowns.py   | `slowdown`: a job whose step times, kept by paces.py, have risen      |
| resources.py   | `resource`: memory or a disk that will run out, and faults of GPUs    |
| training/      | NaNs, spikes and skipped steps in the ranks' own losses and gradients |
| consistency.py | `mismatch`: in `check_same` and in DDP's replicas                     |
| settings.py    | `mismatch`: in versions, commits and params                           |
| nonfinite.py   | `nonfinite`: a key's first NaN or infinity                            |
| outliers.py    | `outlier`: a rank whose values stay apart, by the test in gaps.py     |
| spikes.py      | `spike` and `divergence`, by the test in levels.py and rises.py       |

`base.py` has what all rules share, and `wording.py` their phrases. The last three rules read logged values:
`values.py` runs them, on the arrays that `batches.py` describes and `lineup.py` sorts by step and rank.

To add a rule, write a class like this one in a file of its own here. `rank_ranges` is in `_model/text.py`.
Then add one line to `Diagnoser._rules` in `../diagnoser.py`:

    class SlowStepRule(Rule):
        def __init__(self) -> None:
            self._reported: tuple[int, ...] = ()

        def check(self, job: JobState) -> Iterator[Finding]:
            seconds = {state.rank: state.heartbeat.step_seconds for state in job.states if state.heartbeat}
            slow = tuple(rank for rank in seconds if (seconds[rank] or 0) > 60)
            if slow and slow != self._reported:
                self._reported = slow
                text = f"a step takes over a minute on {rank_ranges(slow)}"
                yield Finding(kind="straggler", ranks=slow, text=text, time=job.wall_time)

Its findings are then printed, stored, delivered, and shown by `ranktrack why`. A finding replaces the earlier
one with its `kind` and `key`, so give one that names all of its ranks. Try it on a job of 5 s or more: a
healthy job's states are checked every 2.5 s, and not at its end.

A new `kind` also goes into `FindingKind` in `_model/records.py`, the table above, docs/diagnosis.md, and
`_cli/render/watched.py`. A rule about logged values is a `ValueRule` (`batches.py`)
instead, and its line goes into `VALUE_RULES` in `values.py`.
"""
