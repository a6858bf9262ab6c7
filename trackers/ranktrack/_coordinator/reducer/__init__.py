"""Reduces the ranks' values to points. It does no I/O and reads no clock.

A *point* is one key's result at one *position*: a round, a visit and a step (see `_model/blocks.py`). It is
*open* while ranks may still add values to it, and *complete* once every rank that logs its key has passed it.
Only complete points reach the backends. Open ones are journaled as provisional, so that a kill loses nothing.

    Values -> cells -> open, in DensePoints or SparsePoints -> PointGrid -> Block, for the journal
                                     ^------ a late value ---- PointArchive

- `reducer.py` takes the messages, and gives blocks.
- `points.py` holds the open points, and adds values to them.
- `cells.py` is the layout of the arrays in which all of this works.
- `progress.py` knows how far the ranks have got, and so which points are complete.
- `archive.py` keeps complete points for a while, so that a late value can still correct one.
- `iterations.py` comes before all these for W&B rows that have no step, and gives them one.

Only the coordinator's thread calls it. With thousands of ranks or keys it has to keep up on a fraction of a
core, so it works on whole arrays, and never makes a Python call for each value.
"""
