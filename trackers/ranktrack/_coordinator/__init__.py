"""Rank 0's part: it reduces what all ranks send, stores it, and decides how the run ended.

All of it runs on one thread, the coordinator's. In the order in which data passes through:

- `coordinator.py` is that thread, and what rank 0's worker sees of it.
- `mailbox.py` holds the batches that have arrived from the ranks, and the requests to them.
- `dispatcher.py` hands each message to the part that deals with its kind.
- `reducer/` turns the ranks' values into points, and `mergers.py` combines what else several ranks log.
- `diagnosis.py` shows the ranks' evidence to the rules in `_diagnosis`, and stores their findings.
- `runs/` decides which run a rank logs into.
- `writer/` turns what is logged into one run's journal entries, and starts its uploaders.
- `shutdown.py` ends it all, and asks `membership.py` how long to wait for the other ranks.
- `reopening.py` marks a closed run as failed if rank 0 then leaves the other ranks waiting.
"""
