"""Posts alerts and the run's final status to a URL, in the JSON that Slack accepts."""

from __future__ import annotations

import http.client
import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Sequence
from typing import Any

from ranktrack._model.backend import Incompatible, Throttled
from ranktrack._model.records import Notice, Record, RunInfo, Status, Text, TrackerError
from ranktrack.backends import _files
from ranktrack.backends._conversions import alert_id, finding_text
from ranktrack.backends._names import shorten
from ranktrack.backends._text import for_slack

__all__ = ["WebhookBackend"]

_WHERE = 'RANKTRACK_WEBHOOK_URL or options={"webhook": {"url": ...}}'
_URL = r"(?=[!-~]+$)https?://(\[[\da-fA-F:]+\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?)(:\d{1,5})?([/?].*)?"
_TIMEOUT = 10.0
_PAUSE = 5.0
_LONGEST_TEXT = 3000


class WebhookBackend:
    """The URL is a secret, so no error quotes it.

    All URLs count as one destination: a run is not announced again because its URL was replaced.
    A webhook cannot be asked what it has, so `webhook/posted.json` in the run folder says that.
    """

    def open(self, info: RunInfo) -> None:
        if set(info.options) - {"url"}:
            raise TrackerError("the webhook's only option is 'url'")
        self._url = str(info.options.get("url") or os.environ.get("RANKTRACK_WEBHOOK_URL", "")).strip()
        if not self._url:
            raise TrackerError(f"the webhook has no URL: set {_WHERE}")
        if not re.fullmatch(_URL, self._url):
            raise TrackerError(f"the webhook's URL must have the form https://HOST/PATH: check {_WHERE}")
        name = f"{info.name} ({info.id})" if info.name else info.id
        self._title = shorten(f"{info.project}/{name}" if info.project else name, 300)
        self._file, self._warn = info.dir / "webhook" / "posted.json", info.warn
        self._posted: dict[str, Any] = {"alerts": [], "resolutions": [], "status": None, "time": 0.0}
        self._posted |= _files.load_json(self._file)
        self._latest = 0.0

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            self._latest = max(self._latest, record.time)
            if isinstance(record, Notice):
                self._announce(record)
            elif isinstance(record, Text) and record.alert:
                text = f"{record.alert.upper()}: {record.name}\n{record.text}"
                self._post_once("alerts", alert_id(record), text)

    def flush(self) -> None:
        """Each `write` has posted already."""

    def close(self, status: Status) -> None:
        is_news = status != self._posted["status"] or self._latest > self._posted["time"]
        if status != "running" and is_news:
            try:
                self._post("The run was killed." if status == "killed" else f"The run has {status}.")
            except TrackerError as error:
                raise Incompatible(f"{error}: check {_WHERE}") from None
            self._remember(status=status, time=self._latest)

    def _announce(self, notice: Notice) -> None:
        id = alert_id(notice)
        is_resolved = notice.finding.resolved
        if notice.alerts or (is_resolved and id in self._posted["alerts"]):
            self._post_once("resolutions" if is_resolved else "alerts", id, finding_text(notice.finding))

    def _post_once(self, kind: str, id: str, text: str) -> None:
        if id not in self._posted[kind]:
            self._post(text)
            self._remember(**{kind: [*self._posted[kind], id]})

    def _remember(self, **posted: object) -> None:
        self._posted |= posted
        try:
            _files.save_json(self._file, self._posted)
        except OSError as error:  # a full disk is when alerts matter
            self._warn(f"could not note what was posted, so it may be posted again: {error.strerror}")

    def _post(self, text: str) -> None:
        text = for_slack(f"{self._title}: {shorten(text, _LONGEST_TEXT)}")
        body = json.dumps({"text": text, "mrkdwn": False, "unfurl_links": False}).encode()
        headers = {"Content-Type": "application/json", "User-Agent": "ranktrack"}
        try:
            request = urllib.request.Request(self._url, body, headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT).close()
        except urllib.error.HTTPError as error:
            with error:
                raise _meaning(error.code, error.headers.get("Retry-After", "")) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = type(getattr(error, "reason", error)).__name__  # its text may quote the URL
            raise ConnectionError(f"the webhook cannot be reached ({cause}). Check the network") from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST becomes a GET, which would succeed without the message."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


def _meaning(status: int, retry_after: str) -> Exception:
    if status == 429:
        seconds = float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else _PAUSE
        return Throttled("the webhook limits the rate of messages", seconds)
    if status == 408 or status >= 500:
        return ConnectionError(f"the webhook answered with status {status}")
    if status in (400, 413, 422):  # Other messages may well be accepted.
        return TrackerError(f"the webhook answered with status {status}")
    return Incompatible(f"the webhook answered with status {status}: check {_WHERE}")
