"""Carries each rank's messages to rank 0, and rank 0's requests back, through torch's key-value store.

A collective from a background thread could pair with one of the user's, so the transport makes none.

- `placement.py` finds out which rank this process is, and where the store is.
- `rendezvous.py` finds that store while `init_process_group` still waits for a rank.
- `outbox.py` queues one rank's messages until rank 0 has them.
- `wire.py` defines what lies in the store, and explains why nothing is lost or taken twice.
- `sender.py` is the end on every rank but 0, and `receiver.py` is the end on rank 0.
- `cards.py` makes a rank known before its first message has arrived.
- `obituaries.py` carries the cause of a rank that has died without a word.
- `store.py` gives both ends a thread, and a connection to the store that is replaced when it fails.
"""
