"""What each rank gathers about itself, on a thread that goes on while the training hangs.

- `observer.py` is that thread. It sends heartbeats, and answers rank 0's requests.
- `sampling.py` samples the training thread and tracks its progress, which makes a heartbeat.
- `locations.py` tells from a stack which of the user's lines runs, and whether it waits for other ranks.
- `collectives.py` reads what torch privately records about this rank's collectives.
- `watchdog.py` looks into a rank that is frozen, and lets rank 1 report a frozen rank 0.
"""
