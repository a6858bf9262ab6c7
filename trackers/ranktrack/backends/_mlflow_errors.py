"""What MLflow's errors mean for the uploader. The SDK often keeps only the text of an answer."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ranktrack._model.records import TrackerError
from ranktrack._model.refusals import KindRefused, Throttled
from ranktrack.backends._names import shorten
from ranktrack.backends._sdk import EXPLAINED, MLFLOW

_TOO_FAST = r"too many 429|429 Client Error|error code 429|REQUEST_LIMIT_EXCEEDED"
_BAD_DATA = r"error code 413|413 Client Error|INVALID_PARAMETER_VALUE"
_QUOTA = r"BAD_REQUEST|QUOTA_EXCEEDED|RESOURCE_(LIMIT_EXCEEDED|EXHAUSTED)|(?i:\bquota (of|exceeded|limit))"
_EXISTS = r"(?i)already.exists|resource conflict|409 Client Error|error code 409"
_PAUSE = 2.0
"""Seconds after a 429 that names none."""


def _response(error: Exception) -> Any:
    """Private API: the SDK drops the status and the headers, but the frame that raised still has them."""
    frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
    return frame.f_locals.get("response")


def is_throttled(error: Exception) -> bool:
    return getattr(_response(error), "status_code", None) == 429 or bool(re.search(_TOO_FAST, str(error)))


def is_overwrite_refused(error: Exception) -> bool:
    return bool(re.search(_EXISTS, str(error)))


@contextlib.contextmanager
def explained(uri: str, ask_server: Callable[[], object] | None = None) -> Iterator[None]:
    """Calls to the artifact store pass `ask_server`: if the server answers it, only that store has failed."""
    try:
        with MLFLOW.blamed():
            yield
    except EXPLAINED:
        raise
    except Exception as error:
        text, whole = shorten(str(error), 400), f"{getattr(error, 'error_code', '')} {error}"
        if "must be in the 'active' state" in whole:
            raise RuntimeError(f"{text} Restore it in MLflow, or use another project.") from error
        if is_throttled(error):
            told = getattr(_response(error), "headers", {}).get("Retry-After", "")
            seconds = float(told) if told.isdigit() else _PAUSE
            raise Throttled(f"MLflow at {uri} limits the rate of requests", seconds) from error
        if re.search(_QUOTA, whole):
            raise KindRefused(f"MLflow takes no more of them: {text}") from error
        if re.search(_BAD_DATA, whole):
            raise TrackerError(f"MLflow refused it: {text}") from error
        if ask_server:
            with explained(uri):
                ask_server()
            cure = "Check that the experiment's artifact location can be written"
            raise KindRefused(f"MLflow's artifact store failed: {text}. {cure}.") from error
        cure = "Check MLFLOW_TRACKING_URI, the credentials, and that the server is running"
        raise ConnectionError(f"MLflow at {uri} failed: {text}. {cure}.") from error
