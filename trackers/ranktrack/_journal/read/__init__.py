"""Reads run folders, whether they are live or ended. Start with `replay`.

A `Replay` adds a journal up: points go into a `point_store`, which sorts them into `segments`, and all else
into `contents`. The `index` is a saved replay, so that a long run opens as quickly as a short one.

`series` (points), `scanning` (rows and histograms), `attempts` (how each ended), `wall_time` (where the time
went) and `earlier` (a resumed W&B script) answer questions from a replay. `parts` joins the replays of a run
and of the trackers attached to it, and `run` is the public `read_run`. Lists of runs need no replay: `search`
reads the two small files of `summary`, adds up the parts' `results`, and applies the conditions of `query`.
"""
