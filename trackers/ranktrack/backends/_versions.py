"""Keeps a change in a vendor's SDK from passing for a refusal of the data, which would be skipped."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def version_blamed(tested: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, ImportError) as error:
        raise RuntimeError(f"this version of the SDK raised {error!r}: pip install '{tested}'") from error
