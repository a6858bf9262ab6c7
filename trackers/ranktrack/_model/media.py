"""The files that `log_media` takes, by their suffix."""

from __future__ import annotations

from typing import Literal

KINDS: dict[str, Literal["video", "audio", "html"]] = {
    **dict.fromkeys((".mp4", ".webm", ".mov", ".gif"), "video"),
    **dict.fromkeys((".wav", ".mp3", ".ogg", ".flac", ".m4a"), "audio"),
    **dict.fromkeys((".html", ".htm"), "html"),
}
