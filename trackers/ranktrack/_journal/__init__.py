"""Stores runs in run folders, and reads them back. docs/run-folder.md specifies the format.

A run's *journal* is an append-only file with one checksummed entry a line. It is the only source of truth:
run.json, the synopsis and the index can all be made again from it.

The modules here define the format, which both sides share:

- `layout` names the files in a run folder, and tells ranktrack's from the script's.
- `lines` encodes and decodes the journal's lines, and `packing` the points in them.
- `files` keeps the copies of logged files, and `diagnosis_files` those that diagnosis adds, among
  them the `rank_curves`. `causes` has the causes that are left by others than the writer.
- `masking` removes secrets from all of these, and `locks` keeps a second writer out.

`read` turns a folder into answers. `write` is rank 0's side. It imports `read`, to keep the caches fresh
and to copy a fork's history, and `read` never imports `write`.
"""
