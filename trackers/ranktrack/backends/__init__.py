"""The backends that come with ranktrack: a package for each vendor, and the webhook.

Each backend's docstring says what it makes of each kind of record. These rules hold for all four vendors:

- `project` and `name` override the vendor's own settings, and `tags` add to theirs. New labels are passed on.
- Repeated steps, and steps that go back, are kept. A fork is a new run, with all of its inherited history.
- A rewind deletes nothing, but an uploader skips what was already abandoned when it started. Each key with
  abandoned points gets `KEY.last`. That and `KEY.best` ignore those points, and are NaN if no others are
  left. Where they are metrics they are at step 0, so that a list of runs shows the latest.
- A finding is a text under `findings/`, which begins with "Resolved" once it is. The run has a tag such as
  `finding:stall` while a finding of that kind is unresolved.
- The metric `KEY/histogram.nonfinite` counts a histogram's NaN and infinite values, if it has any.
- A table is sent in parts of at most 10,000 rows or about 8 MB. Rows wait up to 30 s for their part to fill,
  and meanwhile nothing after them is confirmed. NaN and infinite cells become text. In a CSV file, a text
  that could be a formula gets a leading apostrophe. If a part is refused, the other records are delivered,
  and `ranktrack sync` sends everything from those rows on again.
- Only W&B keeps an artifact's versions. The others keep the latest, and each alias's as `NAME@ALIAS`, and
  note which those are under `artifact.NAME.ALIAS`. All note a version that the run has used under `input.*`.
- A name that a vendor would refuse, cut or mistake for its own gets a similar one that ends in a hash. So
  does one with control characters, and a path with `..`, `//` or a leading `/`. Two names never merge.
- If an SDK is too old or too new to work, a message names the version to install. The run waits in its folder
  for `ranktrack sync`.

Comet, MLflow and TensorBoard have no x axes. There, an axis from `define_metric` becomes the step of the
points, rows, histograms and media that it matches, if its first two distinct values are whole numbers. The
step is the axis's value at the same logged step, or else its latest one, or else 0, rounded down. A key keeps
its logged steps if it was logged before the axis was declared, or over 40 s before the axis has a value.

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
