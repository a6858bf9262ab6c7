"""What several stages share. Nothing here does I/O or reads a clock.

- What travels: `messages` and `evidence` go between the ranks and rank 0, `blocks` from the reducer to the
  journal, `entries` into the journal, and `records` to a `backend`.
- Numbers: `aggregations` reduces values, `buckets` counts histograms, and `arrays` has helpers for both.
- A run: `run_config` is what the user asks of it, `history` its attempts and rewinds, `code` what it ran,
  and `earlier` what a resumed W&B script gets back. `launchers` reads the rank from a launcher's variables.
- Endings: `causes` reads one rank's, `outcome` compares all, and `explanation` puts that into words.
- Machines: `hosts` says where the ranks ran, `resources` what they used, and `growth` when that runs out.
- Keys: `sources` marks who logged one, `names` gives what readers see, and `iterations` pairs W&B's rows.
- Users' data: `params`, `cells` and `text` make it fit for storing.
- Secrets: `secrets` learns and masks them, with the rules in `secret_names` and `secret_files`.
"""
