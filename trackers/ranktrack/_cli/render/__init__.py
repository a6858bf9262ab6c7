"""Turns what is known of a run into text for the terminal.

- `terminal.py` writes single values, for people and as CSV or JSON. All users' text passes through it.
- `grid.py` fits columns into the terminal's width.
- `charts.py` draws curves.
- `findings.py` describes findings and the ranks' states.
- `sections.py` has the parts of `show`: its metrics, histograms, tables and findings.
- `live.py` is the live view of `show --follow`.
"""
