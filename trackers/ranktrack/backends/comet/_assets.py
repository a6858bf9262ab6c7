"""What Comet keeps as an experiment's assets: files, media, texts, histograms and tables."""

from __future__ import annotations

import bisect
import html
import itertools
import json
import posixpath
from collections.abc import Callable

from ranktrack._model.records import Artifact, Distribution, Histogram, Image, Media, Reference, Text
from ranktrack.backends._files import UploadProgress, files_in, temporary_file
from ranktrack.backends._names import NOT_A_PATH, AdaptedNames, NameRule, media_file
from ranktrack.backends._tables import RowSpan, TablePart, spans_in
from ranktrack.backends.comet._private_api import CometArchive, CometServer, LimitReached

FILE = NameRule("artifact", 250, reserved=f"{NOT_A_PATH}|^~", file=True)
FOLDER = NameRule("key", 150, reserved=NOT_A_PATH, file=True)
_TEXT_SAMPLES = 500
"""The number of texts that Comet keeps in one experiment, as it documents."""
_VIDEOS = (".mp4", ".mov", ".wmv", ".gif")
"""The kinds of video that Comet plays."""


class CometAssets:
    """Uploads an experiment's assets, and is the `TableStore` of its tables.

    Comet limits how many images, videos and texts an experiment has. Those beyond a limit become plain
    assets.
    """

    def __init__(
        self, sink: Callable[[], CometServer | CometArchive], keys: AdaptedNames, warn: Callable[[str], None]
    ) -> None:
        """Takes `sink`, which returns the server, or the archive that is open at that moment."""
        self._sink = sink
        self._keys = keys
        self._warn = warn
        self._files = AdaptedNames(FILE, warn)
        self._folders = AdaptedNames(FOLDER, warn)
        self._progress = UploadProgress()
        self._text_count: int | None = None
        self._full_types: set[str] = set()
        """The types of asset of which Comet takes no more."""

    def add_artifact(self, record: Artifact) -> None:
        for file in self._progress.remaining(record, files_in(record.path)):
            self._sink().file(file, self._files[str(record.name / file.relative_to(record.path))])

    def add_reference(self, record: Reference) -> None:
        self._sink().link(record.uri, self._files[record.name])

    def add_image(self, record: Image) -> None:
        sink = self._sink()
        metadata = _metadata(record)
        name = self._keys[record.key]
        if not self._upload_within_limit("image", sink.image, record.path, name, record.step, metadata):
            sink.file(record.path, self._media_name(record), None, record.step, metadata)

    def add_media(self, record: Media) -> None:
        def upload(kind: str | None) -> None:
            self._sink().file(record.path, self._media_name(record), kind, record.step, _metadata(record))

        is_played = record.kind == "audio" or record.path.suffix.lower() in _VIDEOS
        if not (is_played and self._upload_within_limit(record.kind, upload, record.kind)):
            upload(None)
        # Comet's HTML tab is one page, so each record gets a frame that it cannot reach out of.
        if record.kind == "html":
            title = html.escape(f"{record.key}, step {record.step}. {record.caption or ''}")
            page = html.escape(record.path.read_text("utf-8", "replace"))
            frame = f'<iframe sandbox="allow-scripts" width="100%" height="500" srcdoc="{page}"></iframe>'
            self._sink().html(f"<h3>{title}</h3>{frame}")

    def add_histogram(self, record: Distribution) -> None:
        if record.histogram.count:
            with temporary_file(_in_comets_buckets(record.histogram)) as file:
                self._sink().file(file, self._keys[record.key], "histogram3d", record.step, overwrite=False)

    def add_text(self, record: Text) -> None:
        sink = self._sink()
        if self._text_count is None:
            self._text_count = sink.count_texts()
        has_room = self._text_count < _TEXT_SAMPLES
        if has_room and self._upload_within_limit("text", sink.text, record.text, self._keys[record.name]):
            self._text_count += 1
            return
        self._warn(f"Comet keeps {_TEXT_SAMPLES} texts, so later ones are assets in ranktrack-texts/")
        with temporary_file(record.text.encode()) as file:
            sink.file(file, self._files[f"ranktrack-texts/{record.name}.txt"])

    def spans(self, key: str) -> list[RowSpan]:
        folder = f"ranktrack-tables/{self._folders[key]}"
        return spans_in(name for name in self._sink().file_names() if posixpath.dirname(name) == folder)

    def put(self, part: TablePart) -> None:
        """Stores a part as a CSV asset, as Comet's own `log_table` does."""
        with temporary_file(part.csv()) as file:
            self._sink().file(file, f"ranktrack-tables/{self._folders[part.key]}/{part.span.name}.csv")

    def _media_name(self, record: Image | Media) -> str:
        return f"ranktrack-media/{media_file(self._folders[record.key], record)}"

    def _upload_within_limit(self, kind: str, upload: Callable[..., None], *arguments: object) -> bool:
        """Uploads an asset, or returns False if the experiment can have no more of its kind."""
        if kind in self._full_types:
            return False
        try:
            upload(*arguments)
        except LimitReached:
            self._full_types.add(kind)
            self._warn(f"Comet takes no more {kind}s in this experiment, so later ones are plain assets")
            return False
        return True


def _metadata(record: Image | Media) -> dict[str, object]:
    return {"index": record.index} | ({"caption": record.caption} if record.caption else {})


def _in_comets_buckets(histogram: Histogram) -> bytes:
    """Returns the JSON of the histogram in Comet's buckets, each of which is a tenth wider than the last.

    The counts are placed by hand, since the SDK's `add` misplaces values below 1e-12 and drops those above
    1e20.
    """
    import comet_ml

    theirs = comet_ml.Histogram()  # type: ignore[attr-defined,no-untyped-call,unused-ignore]
    for (low, high), count in zip(itertools.pairwise(histogram.edges), histogram.counts, strict=True):
        theirs.counts[bisect.bisect_right(theirs.values, low / 2 + high / 2) - 1] += count
    return json.dumps(theirs.to_json()).encode()  # type: ignore[no-untyped-call,unused-ignore]
