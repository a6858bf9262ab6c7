"""Takes a value from `log_metrics` to the messages that carry it to the coordinator.

A value passes through four files, in this order:

1. `buffer.py` packs the call into bytes and appends it to a list. Only this part runs on the caller's thread.
2. `intake.py` takes many calls at once as NumPy arrays, and adds them to the totals of `all_reduce`.
3. `steps.py` decides which point each value belongs to.
4. `encoder.py` makes the messages.

`calls.py` defines the formats that they share. `visits.py` and `counters.py` have the rules that `steps.py`
needs when a script's steps go back; read `steps.py` first.
"""
