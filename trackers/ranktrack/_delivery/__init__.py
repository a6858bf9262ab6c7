"""Delivers a run from its journal to the backends.

Each backend has an uploader of its own, which follows the journal and keeps a saved cursor. It needs nothing
but the run folder, so `ranktrack sync` runs the same code later. A record goes through these modules:

- `feed` reads a journal's entries as records. `rewriting`, `axes` and `roles` adjust them, and `endings` and
  `aliases` add some.
- `sender` queues one journal's by kind, and writes them. `uploader` gives each journal's sender its turns,
  and saves how far the backend has confirmed them (`cursors`). `leases` lets one uploader work at a time.
- `destination` calls the backend, with retries, a rate limit and secrets masked (`masking`).

Around that, `supervisor` starts and watches the uploaders, `process` is the main program of an uploader
process, and `reports` has what the two sides say to each other. `registry` finds a backend by its name, and
`outside_ids` decides which run gets an id from a vendor's variable.
"""
