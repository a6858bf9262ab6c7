"""Writes a run folder, on rank 0. A full, frozen, moved or deleted folder never stops the training.

The coordinator hands entries to a `JournalWriter` (`writer`), which encodes and queues them. The `DiskThread`
(`disk`) appends them to the `RunFolder`, which a `FolderGuard` repairs (both in `folder`). Between its
writes, that thread lets the `scrubber` mask secrets that became known late. `background_sync` calls fsync and
updates the caches, on two more threads.

`forking` fills a new folder with another run's history, before a writer opens it.
"""
