"""The backends that come with ranktrack: a package for each vendor, and the webhook.

A backend knows only the records and the contract in `ranktrack._model.backend`. It imports its SDK inside
functions, so importing a backend loads no SDK. Each package's `__init__.py` has the backend's class, whose
`write` shows what each kind of record becomes. The private modules here serve several vendors:

- `_names` adapts keys and file names to a vendor's rules.
- `_text` keeps users' text from being interpreted.
- `_conversions` turns records that a vendor has no place for into points, tags and texts.
- `_tables` buffers a table's rows, and stores them in parts.
- `_files` has helpers for local files and for uploads that take many requests.
- `_sdk` checks an SDK's version.
"""
