"""Where the program's threads are."""

from __future__ import annotations

import sys
import threading
import traceback
from pathlib import Path
from types import FrameType

from ranktrack._model.text import encodable

_SIGNALS = str(Path(__file__).with_name("signals.py"))
# A thread whose innermost Python frame is in one of these is inside a blocking call to the other ranks.
_WAITING_MODULES = ("torch.distributed.distributed_c10d", "ranktrack._transport.collective")


def main_stack() -> str:
    """Without the frames of our own signal handlers."""
    frames = traceback.extract_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    ours = next((index for index, frame in enumerate(frames) if frame.filename == _SIGNALS), len(frames))
    return encodable("".join(traceback.format_list(frames[:ours])))


def outermost_main_frame() -> FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back:
        frame = frame.f_back
    return frame


def is_calling_other_ranks() -> bool:
    return any(
        frame.f_globals.get("__name__") in _WAITING_MODULES for frame in sys._current_frames().values()
    )
