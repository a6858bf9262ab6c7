"""What each rank gathers about itself, on a thread that goes on while the training hangs.

- `observer.py` is that thread. It sends heartbeats, and answers rank 0's requests.
- `sampling.py` samples the training thread and tracks its progress, which makes a heartbeat.
- `progress.py` learns the rank's pace, and `profiles.py` where its time goes: `moments.py` tells work from
  waiting for other ranks, and `surveys.py` answers a request for a closer look.
- `spending.py` says where the last few seconds went, so that rank 0 can tell which part of a step has grown.
- `locations.py` makes a location of a stack: `origins.py` says whose code a frame runs, `activities.py`
  whether the thread works or waits, and `helpers.py` which loader's worker or other thread does the work.
- `motion.py` tells an idle rank that is at work from one that hangs, for `abort_on`.
- `collectives.py` reads what torch privately records about this rank's collectives.
- `beacons.py` looks into a rank that is frozen, and `watchdog.py` reports stalls while rank 0 is.
"""
