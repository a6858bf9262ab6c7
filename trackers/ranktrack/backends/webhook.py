"""Posts alerts and the run's final status to a URL, as the JSON that Slack's incoming webhooks accept.

It posts `{"text": ...}` for each finding that alerts and for its resolution, for each `log_text` with an
`alert`, and for the end of each attempt, with the explanation of a failure or a kill. A message is cut at
3,000 characters, and cannot mention anyone. A `sync` or a resume posts only what is new, even to a new URL.

The URL comes from the option `url` or from RANKTRACK_WEBHOOK_URL. It is never stored or printed, so a later
`ranktrack sync` needs the variable.

A post is repeated after an outage or a 429, and so appears twice if its answer was lost. A message that gets
400, 413 or 422 is skipped. Any other refusal, or a redirect, is reported once.
"""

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
from ranktrack._model.records import ENDINGS, Notice, Record, RunInfo, Status, Text, TrackerError
from ranktrack.backends import _files
from ranktrack.backends._conversions import alert_id, finding_text
from ranktrack.backends._names import shorten
from ranktrack.backends._text import for_slack

__all__ = ["WebhookBackend"]

_URL_SETTINGS = 'RANKTRACK_WEBHOOK_URL or options={"webhook": {"url": ...}}'
_URL = r"(?=[!-~]+$)https?://(\[[\da-fA-F:]+\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?)(:\d{1,5})?([/?].*)?"
_REQUEST_TIMEOUT = 10.0
"""The seconds that one post may take. The uploader repeats one that takes longer."""
_DEFAULT_PAUSE = 5.0
"""The seconds to wait after a 429 that names none."""
_LONGEST_TEXT = 3000
"""The characters of a message that are posted, which keeps it within what Slack shows as one."""
_LONGEST_TITLE = 300
"""The characters of the run's name that are put before each message."""


class WebhookBackend:
    """Posts each alert, its resolution and the run's final status once. It ignores all other records.

    The URL is a secret, so no error quotes it. All URLs count as one destination: a run is not announced
    again because its URL was replaced. A webhook cannot be asked what it has, so `webhook/posted.json` in the
    run folder lists what was posted.
    """

    def open(self, info: RunInfo) -> None:
        if set(info.options) - {"url"}:
            raise TrackerError("the webhook's only option is 'url'")
        self._url = str(info.options.get("url") or os.environ.get("RANKTRACK_WEBHOOK_URL", "")).strip()
        if not self._url:
            raise TrackerError(f"the webhook has no URL: set {_URL_SETTINGS}")
        if not re.fullmatch(_URL, self._url):
            raise TrackerError(
                f"the webhook's URL must have the form https://HOST/PATH: check {_URL_SETTINGS}"
            )
        name = f"{info.name} ({info.id})" if info.name else info.id
        self._title = shorten(f"{info.project}/{name}" if info.project else name, _LONGEST_TITLE)
        self._file = info.dir / "webhook" / "posted.json"
        self._warn = info.warn
        self._posted: dict[str, Any] = {"alerts": [], "resolutions": [], "status": None, "time": 0.0}
        self._posted |= _files.load_json(self._file)
        self._latest_record_time = 0.0
        self._has_ended = False

    def open_ended(self, info: RunInfo) -> None:
        self.open(info)
        self._has_ended = True

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            self._latest_record_time = max(self._latest_record_time, record.time)
            if isinstance(record, Notice):
                self._announce(record)
            elif isinstance(record, Text) and record.name.startswith(ENDINGS):
                self._post_once("alerts", record.name, record.text, status="explained")
            elif isinstance(record, Text) and record.alert:
                text = f"{record.alert.upper()}: {record.name}\n{record.text}"
                self._post_once("alerts", alert_id(record), text)

    def flush(self) -> None:
        """Does nothing, since each `write` has posted already."""

    def close(self, status: Status) -> None:
        """Posts how the run ended, unless that was explained, or posted with nothing logged since."""
        if status != "finished" and self._posted["status"] == "explained":
            return
        has_run_again = self._latest_record_time > self._posted["time"] and not self._has_ended
        is_news = status != self._posted["status"] or has_run_again
        if status != "running" and is_news:
            try:
                self._post("The run was killed." if status == "killed" else f"The run has {status}.")
            except TrackerError as error:
                raise Incompatible(f"{error}: check {_URL_SETTINGS}") from None
            self._remember(status=status, time=self._latest_record_time)

    def _announce(self, notice: Notice) -> None:
        """Posts a finding that alerts, and the resolution of one that has alerted."""
        id = alert_id(notice)
        is_resolved = notice.finding.resolved
        if notice.alerts or (is_resolved and id in self._posted["alerts"]):
            self._post_once("resolutions" if is_resolved else "alerts", id, finding_text(notice.finding))

    def _post_once(self, kind: str, id: str, text: str, **also_posted: str) -> None:
        """Posts the text, unless the list `kind` of what was posted has this id."""
        if id not in self._posted[kind]:
            self._post(text)
            self._remember(**{kind: [*self._posted[kind], id]}, **also_posted)

    def _remember(self, **posted: object) -> None:
        self._posted |= posted
        try:
            _files.save_json(self._file, self._posted)
        except OSError as error:  # Alerts must still go out when the disk is full.
            self._warn(f"could not note what was posted, so it may be posted again: {error.strerror}")

    def _post(self, text: str) -> None:
        text = for_slack(f"{self._title}: {shorten(text, _LONGEST_TEXT)}")
        body = json.dumps({"text": text, "mrkdwn": False, "unfurl_links": False}).encode()
        headers = {"Content-Type": "application/json", "User-Agent": "ranktrack"}
        try:
            request = urllib.request.Request(self._url, body, headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_REQUEST_TIMEOUT).close()
        except urllib.error.HTTPError as error:
            with error:
                raise _error_for(error.code, error.headers.get("Retry-After", "")) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            # Only the error's type is named, because its text may quote the URL.
            cause = type(getattr(error, "reason", error)).__name__
            raise ConnectionError(f"the webhook cannot be reached ({cause}). Check the network") from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects. A redirected POST becomes a GET, which would succeed without the message."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


def _error_for(status: int, retry_after: str) -> Exception:
    """Returns the error that tells the uploader what to do about this HTTP status."""
    if status == 429:
        seconds = float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else _DEFAULT_PAUSE
        return Throttled("the webhook limits the rate of messages", seconds)
    if status == 408 or status >= 500:
        return ConnectionError(f"the webhook answered with status {status}")
    if status in (400, 413, 422):  # Other messages may well be accepted.
        return TrackerError(f"the webhook answered with status {status}")
    return Incompatible(f"the webhook answered with status {status}: check {_URL_SETTINGS}")
