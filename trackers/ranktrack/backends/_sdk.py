"""What the backends that wrap an SDK have in common.

`Sdk` keeps an SDK of the wrong version from passing for an outage, or for a refusal of the data.
`OpensInBackground` lets a user wait for the SDK's own object.
"""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ranktrack._model.backend import Incompatible, KindRefused, Throttled
from ranktrack._model.records import TrackerError

EXPLAINED = (TrackerError, Throttled, KindRefused, Incompatible, UnicodeEncodeError)
"""The errors that already tell the uploader what to do, and so pass through a backend unchanged."""
LONGEST_ERROR = 400
"""The characters of an SDK's error that are quoted. It may hold a server's whole page."""
_OPEN_POLL = 0.02
"""The seconds between two looks at whether a backend has opened."""


@dataclass(frozen=True)
class Sdk:
    """A vendor's package, with the oldest and the newest release that the tests run on."""

    module: str
    oldest: str
    newest: str

    @property
    def cure(self) -> str:
        """The command that installs the newest tested release."""
        return f"pip install '{self.module.replace('_', '-')}=={self.newest}.*'"

    @property
    def installed(self) -> str:
        """The package's name and its imported version, for messages."""
        return f"{self.module} {getattr(sys.modules.get(self.module), '__version__', 'as installed')}"

    def require(self) -> None:
        """Imports the SDK, and raises `Incompatible` if it is too old.

        A release newer than the tested ones is let through, since most of them work.
        """
        with self.blamed():
            version = importlib.import_module(self.module).__version__
        if _release(version) < _release(self.oldest):
            raise Incompatible(f"{self.installed} is older than {self.oldest}: {self.cure}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Wraps calls into the SDK, and raises `Incompatible` if its interface is not the one we know."""
        try:
            yield
        except (TypeError, AttributeError, ImportError) as error:
            if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith(self.module):
                # The missing module is a driver that only some stores need, such as boto3.
                raise
            cure = f"check `options`, or {self.cure}"
            raise Incompatible(f"{self.installed} raised {error!r}: {cure}") from error


COMET = Sdk("comet_ml", "3.49", "3.59")
MLFLOW = Sdk("mlflow", "2.22", "3.19")
TENSORBOARD = Sdk("tensorboard", "2.16", "2.22")
WANDB = Sdk("wandb", "0.28", "0.32")


def _release(version: str) -> list[int]:
    """Returns the major and the minor number of a version."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


class OpensInBackground:
    """Lets a user wait for a backend object, which the tracker opens on another thread.

    It polls a flag, since an object that holds an `Event` could not be pickled for a spawned rank.
    """

    _has_opened = False

    def wait_until_open(self, timeout: float = 60.0) -> None:
        """Return once the SDK's own object can be used. Call it only where `tracker.is_writer`."""
        deadline = time.monotonic() + timeout
        while not self._has_opened:
            if time.monotonic() > deadline:
                raise TrackerError(
                    f"{type(self).__name__} has not opened within {timeout:g} s. It opens only where "
                    "`tracker.is_writer`, and in online mode; there, a warning says what holds it up"
                )
            time.sleep(_OPEN_POLL)
