"""Writes one attempt of one run.

`run_writer.py` turns what is logged into journal entries, and starts the uploaders. It has three helpers,
none of which writes to the disk itself:

- `keys.py` gives each source's keys their stored form and their names.
- `steps.py` goes on from the steps of earlier attempts, and carries out rewinds.
- `purges.py` dates the rewinds that go back within an attempt.
- `summary_values.py` follows each key's best and last value, for the backends' summaries.
"""
